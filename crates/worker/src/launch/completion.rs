//! Waits for work that runs on after it was started. XLA has no completion callback.
//!
//! There is a thread for each device that work began with, so that a long program on one device
//! does not hide the end of a short one on another. Work is watched in the order of its starts and
//! waits only for earlier work, so the threads cannot wait for each other in a circle.

use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_array::DeviceId;
use byway_protocol::Result;
use parking_lot::{Condvar, Mutex};

use crate::Platform;
use crate::buffers::buffer::Ending;
use crate::engine::lanes::Lanes;

pub struct Completion {
    lanes: Lanes<Lane>,
    unfinished: Arc<(Mutex<usize>, Condvar)>,
}

/// A device copies while it computes, so neither waits for the end of the other.
#[derive(PartialEq, Eq, Hash)]
pub enum Lane {
    Launches(DeviceId),
    Copies(DeviceId),
}

/// Work that the engine has been given.
pub struct InFlight {
    pub lane: Lane,
    pub began: Instant,
    /// The ends of the ops whose results it took while they ran. It inherits their errors, of
    /// which the engine may know nothing: a collective that is aborted can seem to succeed.
    pub inputs: Vec<Ending>,
    /// Blocks until the engine has finished it.
    pub wait: Box<dyn FnOnce() -> Result<()> + Send>,
}

impl Completion {
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self { lanes: Lanes::new(platform, "complete"), unfinished: Arc::default() }
    }

    /// Calls `answer` when the work has ended, with the time that it took.
    pub fn watch(&self, work: InFlight, answer: impl FnOnce(Result<Duration>) + Send + 'static) {
        let (InFlight { lane, began, inputs, wait }, unfinished) = (work, self.unfinished.clone());
        *unfinished.0.lock() += 1;
        self.lanes.push(lane, move |free| {
            let own = wait().map(|()| began.max(free).elapsed());
            answer(inputs.iter().try_for_each(|input| input.wait().clone()).and(own));
            *unfinished.0.lock() -= 1;
            unfinished.1.notify_all();
        });
    }

    /// Blocks until all watched work has ended.
    pub fn drain(&self) {
        let (count, changed) = &*self.unfinished;
        changed.wait_while(&mut count.lock(), |count| *count > 0);
    }
}
