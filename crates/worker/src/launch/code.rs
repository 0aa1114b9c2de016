//! The code of a program that comes in chunks, after the program has been announced.

use std::sync::{Arc, OnceLock};

use byway_protocol::{Code, CodeChunk, Error, Program, Result, decode};
use parking_lot::Mutex;

/// Ends with the whole program, or with an error.
#[derive(Default)]
pub struct Arrival {
    received: Mutex<Vec<u8>>,
    whole: OnceLock<Result<Arc<Program>>>,
}

impl Arrival {
    pub fn complete(program: Arc<Program>) -> Self {
        Self { received: Mutex::default(), whole: Ok(program).into() }
    }

    /// Returns whether this chunk was the last one. The controller and a leader may both be sending
    /// the code, so any chunk but the next is passed over.
    pub fn add(&self, chunk: &CodeChunk) -> bool {
        let mut received = self.received.lock();
        if self.whole.get().is_some() || chunk.offset != received.len() as u64 {
            return false;
        }
        received.extend_from_slice(&chunk.bytes);
        chunk.is_last && self.whole.set(decode(&std::mem::take(&mut *received))).is_ok()
    }

    /// No more will come. A cancelled launch may still be waiting for it.
    pub fn abandon(&self) {
        self.whole.get_or_init(|| Err(Error::new(Code::Cancelled, "its program was unloaded")));
    }

    /// Blocks.
    pub fn wait(&self) -> Result<&Program, &Error> {
        self.whole.wait().as_deref()
    }
}
