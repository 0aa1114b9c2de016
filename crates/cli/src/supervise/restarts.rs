//! `byway run --restarts`: when a command that has failed is run again.

use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Result;
use byway_protocol::{AdminRequest, Readiness};
use byway_transport::{Address, AdminClient};

use crate::process::{describe, say};

/// Tells the command which attempt it is, from 1.
pub const ATTEMPT: &str = "BYWAY_ATTEMPT";

const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(60);

/// After an attempt that has lasted this long, the back-off starts over.
const LONG_ATTEMPT: Duration = Duration::from_secs(600);

const POLL: Duration = Duration::from_millis(100);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// Counts a command's attempts.
pub struct Attempts {
    /// Of the present one.
    pub number: u64,
    most: u64,
    back_off: Duration,
}

/// How the wait for the next attempt has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// The cluster is whole.
    Ready,
    /// It is a private one that never will be.
    NeedsNewCluster,
    /// A signal has ended the job.
    Stopped,
}

impl Attempts {
    pub fn new(restarts: u32) -> Self {
        Self { number: 1, most: u64::from(restarts) + 1, back_off: FIRST_BACK_OFF }
    }

    /// Goes on to the attempt after one that has ended so, if there is to be one, and gives the
    /// time to wait before it.
    pub fn next(&mut self, status: ExitStatus, lasted: Duration) -> Option<Duration> {
        if status.success() || self.number == self.most {
            return None;
        }
        let pause = if lasted >= LONG_ATTEMPT { FIRST_BACK_OFF } else { self.back_off };
        (self.number, self.back_off) = (self.number + 1, (2 * pause).min(LONGEST_BACK_OFF));
        let (ending, seconds) = (describe(status), pause.as_secs());
        say(format_args!(
            "byway: the command {ending}; attempt {} of {} starts in {seconds} s",
            self.number, self.most
        ));
        Some(pause)
    }
}

/// Waits for `pause`, and then for a whole cluster, unless `has_news` ends the wait first.
pub fn wait(
    pause: Duration,
    address: &Address,
    is_private: bool,
    mut has_news: impl FnMut() -> Option<Wait>,
) -> Result<Wait> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (began, mut said) = (Instant::now(), None);
    loop {
        std::thread::sleep(POLL);
        match has_news() {
            Some(Wait::Stopped) => return Ok(Wait::Stopped),
            _ if began.elapsed() < pause => continue,
            Some(news) => return Ok(news),
            None => {}
        }
        let awaited = match runtime.block_on(ask(address)) {
            Some(Readiness::Whole) => return Ok(Wait::Ready),
            Some(Readiness::Abandoned) if is_private => return Ok(Wait::NeedsNewCluster),
            Some(Readiness::Incomplete | Readiness::Abandoned) => "a whole cluster",
            None => "the controller",
        };
        if said.replace(awaited) != Some(awaited) {
            say(format_args!("byway: waiting for {awaited}"));
        }
    }
}

/// JAX reaches the address without credentials, so this does too.
async fn ask(address: &Address) -> Option<Readiness> {
    let call =
        async { AdminClient::connect(address, None).await?.call(&AdminRequest::Readiness).await };
    tokio::time::timeout(ANSWER_TIMEOUT, call).await.ok()?.ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn the_back_off_doubles_up_to_a_minute_and_starts_over_after_a_long_attempt() {
        let (mut attempts, failed) = (Attempts::new(9), ExitStatus::from_raw(1 << 8));
        let lasted = [0, 0, 0, 0, 0, 0, 0, 600, 0, 0].map(Duration::from_secs);
        let pauses = lasted.map(|lasted| attempts.next(failed, lasted).map(|p| p.as_secs()));
        assert_eq!(pauses[..9], [1, 2, 4, 8, 16, 32, 60, 1, 2].map(Some));
        assert_eq!(pauses[9], None);
    }
}
