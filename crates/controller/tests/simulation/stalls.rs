//! The rule that the controller's launch deadline must keep.
//!
//! A launch may fail for the deadline only if it was first in line on a worker that long ago. It
//! must have failed if it has been first in line on one worker for a heartbeat more than that.

use std::collections::VecDeque;
use std::time::Instant;

use byway_protocol::{OpId, Report, WorkerId};

use crate::model::Model;
use crate::scenario::HEARTBEAT_INTERVAL;
use crate::world::World;

/// The launches that one worker has been sent, and whose answers the server has not read.
#[derive(Default)]
pub struct LaunchQueue {
    ops: VecDeque<OpId>,
    /// The first of them, and since when it has been.
    first: Option<(OpId, Instant)>,
    /// The controller holds a secondary error back, and so may take an earlier launch for the first.
    has_had_secondary_error: bool,
}

impl LaunchQueue {
    fn update_first(&mut self, model: &mut Model, now: Instant) {
        if self.ops.front() != self.first.as_ref().map(|(op, _)| op) {
            self.first = self.ops.front().map(|&op| (op, now));
            if let Some((op, _)) = self.first {
                model.record(op).first_in_line.get_or_insert(now);
            }
        }
    }
}

impl World {
    pub fn note_launch(&mut self, workers: &[WorkerId], op: OpId) {
        for worker in workers {
            if let Some(process) = &mut self.slots[worker.index()] {
                process.launches.ops.push_back(op);
                process.launches.update_first(&mut self.server.model, self.server.now);
            }
        }
    }

    pub fn note_answers(&mut self, from: WorkerId, report: &Report) {
        let (op, members, is_secondary) = match report {
            Report::Done { op, .. } => (op, 1, false),
            Report::Failed(op, error) => (op, 1, error.secondary),
            Report::Gathered { op, members, .. } => {
                self.fabric.counters.count("fan-out: launch reported by a leader");
                (op, *members, false)
            }
            _ => return,
        };
        for (position, slot) in self.slots[from.index()..].iter_mut().enumerate() {
            if let Some(process) = slot.as_mut().filter(|_| members >> position & 1 == 1) {
                process.unanswered.retain(|other| other != op);
                process.launches.ops.retain(|other| other != op);
                process.launches.has_had_secondary_error |= is_secondary;
                process.launches.update_first(&mut self.server.model, self.server.now);
            }
        }
    }

    /// Marks the launches that the controller may fail from now on.
    pub fn allow_deadlines(&mut self) {
        let Some(deadline) = self.config.launch_deadline else { return };
        let now = self.server.now;
        for record in self.server.model.records.iter_mut().filter(|r| r.outcome.is_none()) {
            record.is_overdue = record.first_in_line.is_some_and(|since| now - since >= deadline);
        }
    }

    pub fn check_deadlines(&mut self) {
        let Some(deadline) = self.config.launch_deadline else { return };
        let queues = self.slots.iter().flatten().map(|process| &process.launches);
        for (op, since) in queues.filter(|q| !q.has_had_secondary_error).filter_map(|q| q.first) {
            let waited = self.server.now - since;
            // A recovery withholds the error, or the client has had an earlier attempt's outcome.
            let has_failed = match self.fabric.recovers {
                true => self.server.model.cancelled.contains(&op),
                false => matches!(self.server.model.record(op).outcome, Some(Err(_))),
            };
            assert!(
                has_failed || waited < deadline + HEARTBEAT_INTERVAL,
                "a missed deadline: op {op} has been first in line for {waited:?}"
            );
        }
    }
}
