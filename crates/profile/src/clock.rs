//! One time axis for processes whose clocks disagree.

use std::time::Instant;

use byway_protocol::Result;
use byway_spans::now_ns;
use serde::{Deserialize, Serialize};

const SAMPLES: usize = 16;

/// How one process's times become those of the trace.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Clock {
    /// Time 0 of the trace, on the controller's clock.
    pub origin_ns: i64,
    /// How far this process's clock is ahead of the controller's.
    pub offset_ns: i64,
    /// The most that `offset_ns` could be wrong by when it was measured.
    pub error_ns: i64,
}

impl Clock {
    /// A reading of this process's clock as a time of the trace.
    pub fn since_origin(&self, local_ns: i64) -> i64 {
        local_ns.saturating_sub(self.offset_ns).saturating_sub(self.origin_ns)
    }
}

/// How far the clock that `read` reads is ahead of ours, and the most that this can be wrong by.
///
/// A reading was taken at some time during its round trip, so the quickest one is the best.
pub async fn measure_offset<F>(mut read: impl FnMut() -> F) -> Result<(i64, i64)>
where
    F: Future<Output = Result<i64>>,
{
    let mut best = (0, i64::MAX);
    for _ in 0..SAMPLES {
        let (asked, asked_ns) = (Instant::now(), now_ns());
        let theirs = read().await?;
        let error = (asked.elapsed() / 2).as_nanos() as i64;
        if error < best.1 {
            best = (theirs.saturating_sub(asked_ns + error), error);
        }
    }
    Ok(best)
}
