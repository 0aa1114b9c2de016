//! Heartbeats, which find the workers that have gone silent, and probes, which ask a few at once.

use std::collections::BTreeSet;

use byway_protocol::{Command, HEARTBEAT, WorkerId, WorkerRequest};
use rustc_hash::FxHashMap;

use crate::{Controller, Incarnation, Timer};

/// A worker is lost after this many heartbeats without a sign of life. Counting beats rather than
/// time spares the workers when it is the controller that was suspended.
pub const SILENT_BEATS: u32 = 10;

/// For each probe under way, the workers that have not answered it.
#[derive(Default)]
pub struct Probes(FxHashMap<u64, BTreeSet<WorkerId>>);

impl Probes {
    pub fn answered(&mut self, probe: u64, worker: WorkerId) {
        self.0.get_mut(&probe).map(|silent| silent.remove(&worker));
    }

    /// Forgets a probe, and gives the workers that have not answered it.
    pub fn end(&mut self, probe: u64) -> BTreeSet<WorkerId> {
        self.0.remove(&probe).unwrap_or_default()
    }
}

impl Controller {
    /// Declares the silent workers lost, and sends the others a heartbeat.
    pub(crate) fn beat(&mut self) {
        self.timers.insert((self.now + self.config.heartbeat_interval(), Timer::Heartbeat));
        let seconds = self.config.heartbeat_timeout.as_secs_f32();
        let cause = format!("it has not answered for {seconds} s");
        self.drop_silent_spares(&cause);
        for worker in (0..self.config.workers).map(WorkerId) {
            let slot = &mut self.membership.slots[worker.index()];
            if !slot.must_answer() {
                continue;
            }
            slot.silent_beats += 1;
            if slot.silent_beats > SILENT_BEATS {
                let silent = Incarnation { worker, number: slot.incarnation };
                self.lose(silent, &cause);
            }
        }
        self.send(self.up_workers().collect(), Command::Request(HEARTBEAT, WorkerRequest::Stats));
    }

    /// Notes a sign of life. Returns whether that process still is the worker.
    pub(crate) fn hear(&mut self, from: Incarnation) -> bool {
        self.membership.current(from).map(|slot| slot.silent_beats = 0).is_some()
    }

    /// Asks these workers for a sign of life, and gives the number of the probe.
    pub(crate) fn probe(&mut self, workers: BTreeSet<WorkerId>) -> u64 {
        let probe = self.next_id();
        self.send(workers.iter().copied().collect(), Command::Probe(probe));
        self.probes.0.insert(probe, workers);
        probe
    }
}
