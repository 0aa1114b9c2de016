//! What a seed decides before a run starts: the cluster, its limits, and how often things go wrong.

use std::time::Duration;

use byway_controller::{Config, Limits};
use fastrand::Rng;

pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(400);

/// How often the controller must look for silent workers and stalled launches.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(40);

/// A bug that a test puts into the simulated cluster, to show that the simulation finds it.
#[derive(Clone, Copy, PartialEq)]
pub enum Defect {
    /// The first worker swaps independent collective launches.
    SwappedCollectives,
    /// The controller waits one heartbeat longer than it should.
    LongHeartbeatTimeout,
    /// The controller waits one heartbeat less than it should.
    ShortHeartbeatTimeout,
    /// The controller is not told of the answers to its heartbeats.
    IgnoredHeartbeats,
    /// A leader also passes a command on to the members that have just had one of their own.
    RelayedTooSoon,
    /// The commands for a member that its leader no longer reaches are left for later.
    SkippedFlush,
}

/// The chances of faults.
#[derive(Default)]
pub struct Rates {
    /// That a step of an op fails.
    pub op_fault: f64,
    /// That a launch takes very long, or hangs.
    pub stall: f64,
    /// That in one step a worker fails, a connection breaks, or one worker too many starts.
    pub cluster_fault: f64,
}

impl Rates {
    pub fn draw(rng: &mut Rng, defect: Option<Defect>) -> Self {
        // Faults would end most deadlocks that swapped collectives cause.
        if defect == Some(Defect::SwappedCollectives) {
            return Self::default();
        }
        let mut rate = |rates: [f64; 4]| rates[rng.usize(..4)];
        Self {
            op_fault: rate([0., 0.003, 0.01, 0.04]),
            stall: rate([0., 0., 0.01, 0.04]),
            cluster_fault: rate([0., 0.001, 0.003, 0.01]),
        }
    }
}

pub fn draw_config(rng: &mut Rng, defect: Option<Defect>) -> Config {
    let heartbeat_timeout = match defect {
        Some(Defect::LongHeartbeatTimeout) => HEARTBEAT_TIMEOUT + HEARTBEAT_INTERVAL,
        Some(Defect::ShortHeartbeatTimeout) => HEARTBEAT_TIMEOUT - HEARTBEAT_INTERVAL,
        _ => HEARTBEAT_TIMEOUT,
    };
    // Deadlines are looked at with each heartbeat, so a wrong timeout would break them too.
    let has_deadline = rng.bool() && defect.is_none();
    Config {
        recovery: byway_controller::RecoveryConfig {
            mode: byway_controller::RecoveryMode::Off,
            ..Default::default()
        },
        workers: rng.u32(1..=5),
        slices: None,
        team_size: [None, Some(2), Some(3), Some(5)][rng.usize(..4)],
        heartbeat_timeout,
        stall_warning: 3 * HEARTBEAT_INTERVAL,
        launch_deadline: has_deadline.then(|| rng.u32(4..20) * HEARTBEAT_INTERVAL),
        client_timeout: HEARTBEAT_TIMEOUT,
        limits: Limits {
            session_ops: [2, 8, 1024][rng.usize(..3)],
            window_micros: [100, 30_000, 30_000][rng.usize(..3)],
            ..Limits::default()
        },
        nonce: rng.u64(..),
    }
}
