//! Logs refused connections, which must not be able to fill the log.

use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::auth::pending::Origin;

/// The same refusal is logged once in this time, and no more than so many different ones.
const QUIET: Duration = Duration::from_secs(60);
const LOGGED_REFUSALS: usize = 16;

#[derive(Default)]
pub struct RefusalLog(Mutex<Vec<(Instant, String)>>);

impl RefusalLog {
    pub fn refused(&self, origin: Origin, why: impl Display) {
        self.write(match origin {
            Origin::User(Some(user)) => format!("refused a connection from uid {user}: {why}"),
            Origin::User(None) => format!("refused a connection from this machine: {why}"),
            Origin::Machine(ip) => format!("refused a connection from {ip}: {why}"),
        });
    }

    pub fn write(&self, line: String) {
        let mut logged = self.0.lock();
        logged.retain(|(time, _)| time.elapsed() < QUIET);
        if logged.len() < LOGGED_REFUSALS && logged.iter().all(|(_, old)| *old != line) {
            tracing::warn!("{line}");
            logged.push((Instant::now(), line));
        }
    }
}
