//! What workers print, on its way to the controller and from there to its readers.

use serde::{Deserialize, Serialize};

use crate::WorkerId;

/// The body of the call `logs.write`, from the process that reads a joined worker's output.
#[derive(Debug, Serialize, Deserialize)]
pub struct Output {
    /// The worker.
    pub worker: WorkerId,
    /// Its process id.
    pub pid: u32,
    /// What it has printed since the last call.
    pub lines: Vec<String>,
    /// Whether these were its last words.
    pub has_ended: bool,
}

/// One line of a worker's log.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogLine {
    /// When the controller got it, in microseconds since 1970. No two lines have the same.
    pub micros: u64,
    /// The worker.
    pub worker: WorkerId,
    /// The line, without its end.
    pub text: String,
}

/// The body of the call `logs.read`, which replies with [`LogLine`]s.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct LogRequest {
    /// One worker, or all.
    pub worker: Option<WorkerId>,
    /// How many of the newest lines, or all that are kept.
    pub lines: Option<usize>,
    /// Whether each call of `logs.take` on this connection is to reply with the next lines.
    pub follow: bool,
}
