//! Says how far the first launch in line has come.

use std::sync::atomic::Ordering::Relaxed;

use byway_protocol::{OpId, Phase, Progress};

use super::{Launcher, Queued};
use crate::gloo::waits::Waits;

impl Launcher {
    /// For the launch at this position, which no unanswered one is ahead of. Never calls the engine.
    pub fn progress(&self, op: OpId, position: u64) -> Progress {
        let state = self.state.lock();
        let mut unstarted = state.preparing.iter().chain(state.queue.iter().map(Queued::reporter));
        let is_held = state.is_paused()
            || state.preparing.as_ref().is_some_and(|first| first.awaits_inputs.load(Relaxed));
        let collective = state.collectives.iter().find(|launch| launch.position == position);
        let (phase, steps) = match collective {
            Some(launch) => {
                let waits = Waits::current();
                let phase = match waits.open {
                    0 => Phase::Running,
                    open if open < launch.program.devices.len() => Phase::PartlyWaiting,
                    _ => Phase::Waiting,
                };
                (phase, waits.ended)
            }
            None if position > state.newest => (Phase::Blocked, 0),
            None if is_held && unstarted.any(|launch| launch.op == op) => (Phase::Blocked, 0),
            None => (Phase::Running, 0),
        };
        Progress { op, phase, steps }
    }
}
