//! Heartbeats, which find the workers that have gone silent, and probes, which ask a few at once.
//!
//! A leader's report that a member has finished a launch is a sign of life too, and spares the member
//! most of its heartbeats. It does not answer one, so a member that is cut off is still found.

use std::collections::BTreeSet;

use byway_protocol::{Command, HEARTBEAT, WorkerId, WorkerRequest, WorkerState};
use rustc_hash::FxHashMap;

use crate::{Controller, Incarnation, Timer};

/// A worker is lost after this many heartbeats without a sign of life. Counting beats rather than
/// time spares the workers when it is the controller that was suspended.
pub const SILENT_BEATS: u32 = 10;

/// How many heartbeats in a row a worker may be spared.
const SPARED_BEATS: u32 = SILENT_BEATS - 1;

/// What decides whether a worker is sent the next heartbeat.
#[derive(Default)]
pub struct Heartbeats {
    /// Whether it has been sent one, and has sent nothing since.
    is_asked: bool,
    /// How many it has been spared since the last.
    spared: u32,
}

impl Heartbeats {
    /// Says whether this beat's is sent.
    fn beat(&mut self, is_reported: bool) -> bool {
        let is_spared = is_reported && self.spared < SPARED_BEATS;
        self.spared = if is_spared { self.spared + 1 } else { 0 };
        self.is_asked |= !is_spared;
        !is_spared
    }
}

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
        let mut asked = Vec::new();
        for worker in (0..self.config.workers).map(WorkerId) {
            let slot = &mut self.membership.slots[worker.index()];
            let is_up = slot.state == WorkerState::Up;
            let is_reported =
                self.teams.take_reported(worker) && is_up && !slot.heartbeats.is_asked;
            if !slot.must_answer() {
                continue;
            }
            asked.extend((is_up && slot.heartbeats.beat(is_reported)).then_some(worker));
            slot.silent_beats = if is_reported { 1 } else { slot.silent_beats + 1 };
            if slot.silent_beats > SILENT_BEATS {
                let silent = Incarnation { worker, number: slot.incarnation };
                self.lose(silent, &cause);
            }
        }
        self.bypass_silent_leaders();
        self.send(asked.into(), Command::Request(HEARTBEAT, WorkerRequest::Stats));
    }

    /// Notes a sign of life. Returns whether that process still is the worker.
    pub(crate) fn hear(&mut self, from: Incarnation) -> bool {
        let Some(slot) = self.membership.current(from) else { return false };
        (slot.silent_beats, slot.heartbeats.is_asked) = (0, false);
        true
    }

    /// Asks these workers for a sign of life, and gives the number of the probe.
    pub(crate) fn probe(&mut self, workers: BTreeSet<WorkerId>) -> u64 {
        let probe = self.next_id();
        self.send(workers.iter().copied().collect(), Command::Probe(probe));
        self.probes.0.insert(probe, workers);
        probe
    }
}
