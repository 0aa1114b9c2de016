//! The signal between a session's reader, which gathers requests, and those who cannot wait for it.

use tokio::sync::{Mutex, Notify};
use tokio::task::yield_now;

/// More batches than one grant of launches can fill.
const MOST_BATCHES_BEHIND: usize = 64;

/// Lets a call on another connection end the gathering of a session's requests.
#[derive(Default)]
pub struct Gathering {
    /// How many batches have been begun. It is locked while one is gathered.
    pub batches: Mutex<u64>,
    pub unwanted: Notify,
}

impl Gathering {
    /// Returns once the requests that have arrived have been taken, unless more keep coming.
    pub async fn end(&self) {
        let mut seen = None;
        for _ in 0..MOST_BATCHES_BEHIND {
            self.unwanted.notify_waiters();
            let begun = *self.batches.lock().await;
            if seen.replace(begun) == Some(begun) {
                return;
            }
            // One turn of the event loop reads the socket, and the next wakes the session.
            yield_now().await;
            yield_now().await;
        }
    }
}
