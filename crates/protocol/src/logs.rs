//! What workers print, on its way to the controller and from there to its readers.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::WorkerId;

/// What a log forwarder has read of its worker's output.
#[derive(Debug, Serialize, Deserialize)]
pub struct Output {
    /// The worker.
    pub worker: WorkerId,
    /// Its process id.
    pub pid: u32,
    /// What it has printed since the last call.
    pub lines: Vec<String>,
    /// Whether its process has ended.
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

/// The line as users see it.
impl fmt::Display for LogLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[worker {}] {}", self.worker, self.text)
    }
}

/// Which lines of the logs a reader wants.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct LogRequest {
    /// One worker, or all.
    pub worker: Option<WorkerId>,
    /// How many of the newest lines, or all that are kept.
    pub lines: Option<usize>,
    /// Whether it will go on to ask for the lines that come later.
    pub follow: bool,
}
