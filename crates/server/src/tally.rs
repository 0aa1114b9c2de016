//! What the workers have reported since the controller started, counted for status.

use std::collections::VecDeque;
use std::time::{Instant, SystemTime};

use byway_link::{Code, Error, Report, WorkerId};

/// How many different errors status remembers.
const RECENT_ERRORS: usize = 20;

pub struct Tally {
    pub began: Instant,
    /// Whether the controller has been told that it is about to be ended.
    pub is_preempted: bool,
    /// By slot, so that a count never falls when a worker is replaced.
    pub workers: Vec<Counts>,
    /// The newest first.
    pub errors: VecDeque<Recent>,
}

#[derive(Default, Clone, Copy)]
pub struct Counts {
    pub done: u64,
    pub failed: u64,
    pub busy_micros: u64,
}

/// An error, when it last occurred, and how often it has.
pub struct Recent {
    pub error: Error,
    pub time: SystemTime,
    pub count: u64,
}

impl Tally {
    pub fn new(workers: u32) -> Self {
        let workers = vec![Counts::default(); workers as usize];
        Self { began: Instant::now(), is_preempted: false, workers, errors: VecDeque::new() }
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
                // The roster remembers the losses that these echo.
                if !error.secondary && error.code != Code::DataLoss {
                    self.remember(error);
                }
            }
            _ => {}
        }
    }

    fn remember(&mut self, error: &Error) {
        let same = self.errors.iter().position(|recent| recent.error == *error);
        let count = same.and_then(|index| self.errors.remove(index)).map_or(0, |old| old.count) + 1;
        self.errors.truncate(RECENT_ERRORS - 1);
        self.errors.push_front(Recent { error: error.clone(), time: SystemTime::now(), count });
    }
}
