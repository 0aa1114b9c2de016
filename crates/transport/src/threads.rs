//! Keeps slow work off the thread that serves the network.

use byway_protocol::{Code, Error, Result};

/// Runs `work` off the network thread. It goes on to its end even if the future is dropped.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let panicked = |error| Err(Error::new(Code::Unknown, format!("a bug in byway: {error}")));
    tokio::task::spawn_blocking(work).await.unwrap_or_else(panicked)
}
