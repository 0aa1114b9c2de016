//! The duty to answer an op exactly once.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use byway_protocol::{Error, OpId, Report, Result};

use crate::Uplink;
use crate::buffers::buffer::{Buffer, Ending, SETTLING};

pub struct Reporter {
    pub op: OpId,
    /// Weak, so that a result which is only waited for can still be overwritten in place.
    pub outputs: Vec<Weak<Buffer>>,
    pub ending: Ending,
    /// Whether the launch thread is waiting for its inputs.
    pub awaits_inputs: AtomicBool,
    uplink: Uplink,
    answered: AtomicBool,
}

impl Reporter {
    pub fn new(op: OpId, outputs: Vec<Weak<Buffer>>, uplink: Uplink) -> Arc<Self> {
        let (ending, awaits_inputs, answered) = Default::default();
        Arc::new(Self { op, outputs, ending, awaits_inputs, uplink, answered })
    }

    pub fn is_answered(&self) -> bool {
        self.answered.load(SeqCst)
    }

    /// Returns false if the op had failed already.
    pub fn succeed(&self, busy: Duration, reply: &[u8]) -> bool {
        let micros = u32::try_from(busy.as_micros()).unwrap_or(u32::MAX);
        self.answer(&Report::Done { op: self.op, micros }, reply, None)
    }

    pub fn fail(&self, error: Error) {
        self.answer(&Report::Failed(self.op, error.clone()), &[], Some(&error));
    }

    /// Succeeds with the time that the op took, or fails. Returns whether the op has succeeded.
    pub fn finish(&self, outcome: Result<Duration>) -> bool {
        outcome.map_err(|error| self.fail(error)).is_ok_and(|busy| self.succeed(busy, &[]))
    }

    /// Reports first, so that the controller hears of a failure before it hears of its echoes.
    fn answer(&self, report: &Report, reply: &[u8], error: Option<&Error>) -> bool {
        let is_first = !self.answered.swap(true, SeqCst);
        if is_first {
            byway_spans::leave(self.op.0);
            self.uplink.team().answer(self.op, report, reply);
            let _settling = SETTLING.read();
            self.outputs.iter().filter_map(Weak::upgrade).for_each(|buffer| buffer.settle(error));
            self.ending.get_or_init(|| error.cloned().map_or(Ok(()), Err));
        }
        is_first
    }
}
