//! What a controller is told before it starts.

use std::time::Duration;

use crate::liveness::SILENT_BEATS;

/// The shape of a cluster, and its timeouts.
#[derive(Debug, Clone)]
pub struct Config {
    /// How many workers make the cluster.
    pub workers: u32,
    /// Into how many equal slices they are grouped, if not as their engines say.
    pub slices: Option<u32>,
    /// How many workers are reached through one leader, if not the usual number.
    pub team_size: Option<u32>,
    /// A worker that is silent for this long is lost.
    pub heartbeat_timeout: Duration,
    /// A launch that has been first in line for this long is reported as stalled, and so is a task
    /// that has made no progress.
    pub stall_warning: Duration,
    /// After this long, the worker that it is stuck on is replaced, or else it fails.
    pub launch_deadline: Option<Duration>,
    /// A callback fails if its client has not answered for this long while other clients wait.
    pub client_timeout: Duration,
    /// What is done about lost workers.
    pub recovery: RecoveryConfig,
    /// How far work may run ahead.
    pub limits: Limits,
    /// A random number, which tells this cluster's relayed commands from another's.
    pub nonce: u64,
}

/// What is done about lost workers.
#[derive(Debug, Clone, Copy)]
pub struct RecoveryConfig {
    /// Whether lost arrays are made again.
    pub mode: RecoveryMode,
    /// How long a session waits for a replacement. There is none if workers are never replaced.
    pub timeout: Option<Duration>,
    /// The most bytes of uploads, callbacks' results and mirrors that the controller holds.
    pub memory: u64,
}

/// Whether lost arrays are made again, and what follows if they then have other values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecoveryMode {
    /// Recovery gives up if it cannot reproduce what the script has seen.
    Exact,
    /// It warns and goes on.
    Loose,
    /// There is no log and no snapshot.
    Off,
}

impl Default for RecoveryConfig {
    fn default() -> Self {
        Self { mode: RecoveryMode::Exact, timeout: Some(Duration::from_secs(60)), memory: 1 << 30 }
    }
}

/// How far the controller lets work run ahead.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The unfinished ops at which a session counts as full.
    pub session_ops: usize,
    /// The estimated work that a worker may have queued, in microseconds. It is also about how long
    /// one session's launch waits behind those of another.
    pub window_micros: u64,
    /// The logged ops at which a session counts as full. It takes a snapshot at half as many.
    pub logged_ops: usize,
    /// The least time between two snapshots that nothing forces.
    pub snapshot_interval: Duration,
    /// An op that makes so many bytes on a device runs again only when those before it have.
    pub paced_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        let (snapshot_interval, paced_bytes) = (Duration::from_secs(1), 1 << 20);
        Self {
            session_ops: 1024,
            window_micros: 30_000,
            logged_ops: 16_384,
            snapshot_interval,
            paced_bytes,
        }
    }
}

impl Config {
    /// How long a connection to another machine may be silent. The heartbeats give up first, since
    /// they can say which worker is to blame.
    pub fn silence_timeout(&self) -> Duration {
        (3 * self.heartbeat_timeout).max(Duration::from_secs(10))
    }

    pub(crate) fn heartbeat_interval(&self) -> Duration {
        self.heartbeat_timeout / SILENT_BEATS
    }

    /// The time after which anything is said or done about an op.
    pub(crate) fn first_stall_limit(&self) -> Duration {
        self.stall_warning.min(self.launch_deadline.unwrap_or(Duration::MAX))
    }

    /// How often ops are checked for stalls and deadlines. It takes three checks to know who is to blame.
    pub(crate) fn stall_interval(&self) -> Duration {
        let third = self.first_stall_limit() / 3;
        self.heartbeat_interval()
            .min(third.clamp(Duration::from_millis(20), Duration::from_secs(1)))
    }
}
