//! The rule that the controller's launch deadline must keep.
//!
//! A launch may fail for the deadline only if it was first in line on a worker that long ago. It
//! must have failed if it has been first in line on one worker for a heartbeat more than that. With
//! recovery it may wait for others, but not for a worker that says that it is running it.

use std::collections::VecDeque;
use std::time::Instant;

use byway_protocol::{OpId, Phase, Report, WorkerId};

use crate::model::Model;
use crate::process::Process;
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
    /// Since when it has said that it runs the first, in a cluster that could spare a worker.
    running_since: Option<Instant>,
    /// The launches and tasks that it has said it is running.
    has_run: Vec<OpId>,
    /// How many questions about its progress it has not answered.
    pub questions: u32,
}

impl LaunchQueue {
    fn update_first(&mut self, model: &mut Model, now: Instant) {
        if self.ops.front() != self.first.as_ref().map(|(op, _)| op) {
            self.running_since = None;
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
            Report::Progress(all) => {
                let queue =
                    &mut self.slots[from.index()].as_mut().expect("it has reported").launches;
                queue.has_run =
                    all.iter().filter(|p| p.phase == Phase::Running).map(|p| p.op).collect();
                let runs = queue.first.is_some_and(|(op, _)| queue.has_run.contains(&op));
                queue.running_since = runs.then(|| queue.running_since.unwrap_or(self.server.now));
                queue.questions -= 1;
                return;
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
            record.has_waited = now - *record.waits_since.get_or_insert(now) >= deadline;
            record.is_overdue = record.first_in_line.is_some_and(|since| now - since >= deadline);
        }
    }

    pub fn check_deadlines(&mut self) {
        let Some(deadline) = self.config.launch_deadline else { return };
        let (now, model) = (self.server.now, &mut self.server.model);
        let is_whole = self.outages.is_refilled();
        let queues = self.slots.iter_mut().flatten().map(|process| &mut process.launches);
        for queue in queues.filter(|queue| !queue.has_had_secondary_error) {
            let Some((op, since)) = queue.first else { continue };
            queue.running_since.take_if(|_| !is_whole);
            // A recovery withholds the error, or the client has had an earlier attempt's outcome.
            let is_in_time = match self.fabric.recovers {
                // Another worker may come to be blamed, whose time begins later.
                true => {
                    model.cancelled.contains(&op)
                        || queue
                            .running_since
                            .is_none_or(|at| now - at < 2 * deadline + 4 * HEARTBEAT_INTERVAL)
                }
                false => {
                    matches!(model.record(op).outcome, Some(Err(_)))
                        || now - since < deadline + HEARTBEAT_INTERVAL
                }
            };
            assert!(
                is_in_time,
                "a missed deadline: op {op} has been first in line for {:?}",
                now - since
            );
        }
    }

    /// Checks that a worker which is replaced for being stuck has held up an op for long enough.
    pub fn check_stuck(&mut self, process: &Process) {
        let deadline = self.config.launch_deadline.filter(|_| self.fabric.recovers);
        let deadline = deadline.expect("an early loss: a worker was replaced without a deadline");
        let (queue, model) = (&process.launches, &self.server.model);
        // Of several workers, the one that is stuck longest decides.
        let is_old = |op: &OpId| self.server.now - model.sent[op] >= deadline / 2;
        let is_blamed = queue.questions > 0 || !queue.has_run.is_empty();
        let has_old = process.unanswered.iter().any(is_old) || queue.has_had_secondary_error;
        assert!(is_blamed && has_old, "an early loss: worker {} was not stuck", process.id.worker);
        self.fabric.counters.count("stuck worker replaced");
    }
}
