//! The error that an operation ends in, as it travels from a worker to the user.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::WorkerId;

/// A result whose error can be sent to another process.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The gRPC status codes that byway uses, with their numbers.
///
/// `NOT_FOUND`, `INTERNAL` and `DEADLINE_EXCEEDED` are missing on purpose: pathwaysutils takes an
/// error with one of those words for a lost slice, and retries for ever.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Code {
    /// Nobody wants the result any more.
    Cancelled = 1,
    /// The engine or the user's code failed.
    Unknown = 2,
    /// The request is wrong in itself.
    InvalidArgument = 3,
    /// The caller is known and not let in.
    PermissionDenied = 7,
    /// A limit was reached.
    ResourceExhausted = 8,
    /// The request does not fit the present state.
    FailedPrecondition = 9,
    /// The operation was stopped from outside.
    Aborted = 10,
    /// byway does not do this.
    Unimplemented = 12,
    /// A connection failed.
    Unavailable = 14,
    /// A worker was lost, and this result with it.
    DataLoss = 15,
    /// One end of a connection has not shown that it belongs to the cluster.
    Unauthenticated = 16,
}

/// Why an operation failed. Cheap to clone, since every dependant inherits it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// Its kind.
    pub code: Code,
    /// What happened, for the user.
    pub message: Arc<str>,
    /// Whether it may only echo a peer's fate, as a broken connection does. The controller then
    /// looks for the real cause before it tells the user.
    pub secondary: bool,
    /// The worker on which it arose, or whose loss it is.
    pub worker: Option<WorkerId>,
    /// Whether it comes from a loss that the controller may yet recover from. Only the controller
    /// says so.
    #[serde(skip)]
    pub is_recoverable: bool,
}

impl Error {
    /// An error that is its own cause.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let message = message.into().into();
        Self { code, message, secondary: false, worker: None, is_recoverable: false }
    }

    /// An [`InvalidArgument`](Code::InvalidArgument) error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// An error that may only echo a peer's fate.
    pub fn secondary(message: impl Into<String>) -> Self {
        Self { secondary: true, ..Self::new(Code::Unavailable, message) }
    }

    /// The error of what Ctrl-C has dropped.
    pub fn interrupted() -> Self {
        Self::new(Code::Cancelled, "Ctrl-C dropped the work that was to make this result")
    }

    /// The same error, as one that arose on this worker.
    pub fn on(self, worker: WorkerId) -> Self {
        Self { worker: Some(worker), ..self }
    }

    /// The same error with `context` put before its message.
    pub fn context(self, context: impl std::fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message).into(), ..self }
    }

    /// The same error without the middle of its message, if that is too long for an urgent frame.
    pub fn abridged(&self) -> Self {
        const KEPT_BYTES: usize = 32 << 10;
        let bytes = self.message.as_bytes();
        let omitted = bytes.len().saturating_sub(2 * KEPT_BYTES);
        if omitted == 0 {
            return self.clone();
        }
        let [start, end] =
            [&bytes[..KEPT_BYTES], &bytes[KEPT_BYTES + omitted..]].map(String::from_utf8_lossy);
        Self { message: format!("{start} [{omitted} bytes left out] {end}").into(), ..self.clone() }
    }
}

impl From<byway_array::Invalid> for Error {
    fn from(invalid: byway_array::Invalid) -> Self {
        Self::invalid(invalid.0)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(Code::Unavailable, error.to_string())
    }
}
