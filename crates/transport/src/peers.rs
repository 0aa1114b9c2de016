//! How the workers of one task hand each other messages.

use bytes::Bytes;
use byway_protocol::{Result, WorkerId};

/// The other workers of a task.
pub trait Peers: Sync {
    /// Hands a message to the one worker that fetches this tag, and makes it only once asked.
    fn offer(
        &self,
        tag: u64,
        message: impl Future<Output = Result<Bytes>> + Send,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Takes the message that a worker offers under this tag.
    fn fetch(&self, from: WorkerId, tag: u64) -> impl Future<Output = Result<Bytes>> + Send;
}
