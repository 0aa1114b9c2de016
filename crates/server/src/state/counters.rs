//! What has happened since the controller started, counted for the status.

use std::collections::VecDeque;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use byway_protocol::{
    Code, Error, EventKind, Failure, RepeatedError, Report, TimelineEvent, WorkerId,
};

/// How many losses, and how many different errors, the status remembers.
const RECENT: usize = 20;

/// How many events of the timeline.
const TIMELINE: usize = 200;

pub struct Counters {
    pub began: Instant,
    /// The array bytes that have passed through this process.
    pub relayed_bytes: u64,
    /// By slot, so that a count never falls when a worker is replaced.
    workers: Vec<OpCounts>,
    /// Newest first.
    pub timeline: VecDeque<TimelineEvent>,
    losses: VecDeque<Failure>,
    errors: VecDeque<RepeatedError>,
}

#[derive(Default, Clone, Copy)]
pub struct OpCounts {
    pub done: u64,
    pub failed: u64,
    pub busy_micros: u64,
    pub drains: u64,
}

impl Counters {
    pub fn new(workers: u32) -> Self {
        let (workers, began) = (vec![OpCounts::default(); workers as usize], Instant::now());
        let (timeline, losses, errors) = Default::default();
        Self { began, relayed_bytes: 0, workers, timeline, losses, errors }
    }

    pub fn ops(&self, worker: WorkerId) -> OpCounts {
        self.workers[worker.index()]
    }

    /// The recent losses and errors, each with the newest first.
    pub fn recent(&self) -> (Vec<Failure>, Vec<RepeatedError>) {
        (self.losses.clone().into(), self.errors.clone().into())
    }

    pub fn count(&mut self, worker: WorkerId, report: &Report) {
        let counts = &mut self.workers[worker.index()];
        match report {
            Report::Done { micros, .. } => {
                counts.done += 1;
                counts.busy_micros += u64::from(*micros);
            }
            Report::Failed(_, error) if error.code != Code::Cancelled => {
                counts.failed += 1;
                // These would only echo a loss.
                if !error.secondary && error.code != Code::DataLoss {
                    self.note_error(error.to_string());
                }
            }
            _ => {}
        }
    }

    pub fn note_loss(&mut self, error: &Error) {
        self.losses.truncate(RECENT - 1);
        self.losses.push_front(Failure { time: now(), message: error.to_string() });
    }

    pub fn note_drain(&mut self, worker: WorkerId) {
        self.workers[worker.index()].drains += 1;
    }

    pub fn record(&mut self, kind: EventKind, message: String) {
        self.timeline.truncate(TIMELINE - 1);
        self.timeline.push_front(TimelineEvent { time: now(), kind, message });
    }

    fn note_error(&mut self, message: String) {
        let same = self.errors.iter().position(|recent| recent.message == message);
        let count = same.and_then(|index| self.errors.remove(index)).map_or(0, |old| old.count) + 1;
        self.errors.truncate(RECENT - 1);
        self.errors.push_front(RepeatedError { time: now(), message, count });
    }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
