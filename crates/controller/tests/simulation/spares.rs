//! Processes that wait for a slot, and workers that have notice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use byway_controller::{Event, RequestId};
use byway_protocol::{Report, WorkerId};

use crate::process::{Health, Process};
use crate::scenario::HEARTBEAT_INTERVAL;
use crate::world::World;

#[derive(Default)]
pub struct Spares {
    /// The joins that the controller has left unanswered.
    pub waiting: BTreeSet<RequestId>,
    /// The slots that have gone to a spare from which nothing has been read since.
    pub called: BTreeSet<WorkerId>,
    /// The workers whose notice the controller has read, each with the time.
    noticed: BTreeMap<WorkerId, Instant>,
}

impl World {
    /// Signals a worker, for which a spare is mostly at hand.
    pub fn give_notice(&mut self, slot: WorkerId) {
        let Some(process) = self.slots[slot.index()].as_mut().filter(|p| p.is_up) else { return };
        process.report(Report::Notice);
        if self.fabric.rng.u8(..4) > 0 {
            self.start_for(slot);
        }
    }

    pub fn note_read(&mut self, worker: WorkerId, report: &Report) {
        self.spares.called.remove(&worker);
        if matches!(report, Report::Notice) {
            self.spares.noticed.entry(worker).or_insert(self.server.now);
        }
    }

    pub fn note_left(&mut self, worker: WorkerId) {
        self.spares.called.remove(&worker);
        self.spares.noticed.remove(&worker);
    }

    /// Unless its time has run out, a drain must interrupt no work.
    pub fn check_drained(&mut self, process: &Process) {
        let since = self.spares.noticed.get(&process.id.worker).expect("let go without notice");
        let timeout = self.config.recovery.timeout.unwrap_or_default();
        // A member's own reports may come later than its leader's.
        let has_leader = self.config.team_size.is_some_and(|size| size > 1);
        let is_needed = self.clients.iter().any(|client| client.is_open);
        if is_needed && self.server.now - *since < timeout {
            assert!(
                has_leader || process.unanswered.is_empty(),
                "a drain has cut {:?}",
                process.unanswered
            );
            self.fabric.counters.count("drain: worker was at rest");
        }
    }

    /// The controller lets the notices of a job gather before it decides.
    pub fn waits_for_notice(&self) -> bool {
        self.spares.noticed.values().any(|&since| self.server.now - since < 8 * HEARTBEAT_INTERVAL)
    }

    /// Whether the controller is about to hear from a spare that it has given a slot.
    pub fn awaits_called_spare(&self) -> bool {
        let is_running = |process: &Process| process.health == Health::Running;
        self.spares.called.iter().any(|slot| self.slots[slot.index()].iter().any(is_running))
    }

    pub fn send_spares_heartbeats(&mut self) {
        self.spares.waiting.iter().for_each(|&id| self.server.handle(Event::SpareHeard(id)));
    }

    /// Returns whether there were any.
    pub fn end_spares(&mut self) -> bool {
        self.spares.waiting.iter().for_each(|&id| self.server.handle(Event::SpareLeft(id)));
        !self.spares.waiting.is_empty() && self.poll()
    }
}
