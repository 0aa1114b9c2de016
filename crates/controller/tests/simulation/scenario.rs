//! What a seed decides before a run starts: the cluster, its limits, and how often things go wrong.

use std::time::Duration;

use byway_controller::{Config, Limits, RecoveryConfig, RecoveryMode};
use fastrand::Rng;

pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(400);

/// How often the controller must look for silent workers and stalled launches.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(40);

/// With this much memory and room in the log, a recovery has no right to miss either.
pub const AMPLE_MEMORY: u64 = 1 << 30;
pub const AMPLE_LOG: usize = 4096;
const AMPLE_TIMEOUT: Duration = Duration::from_secs(3600);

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
    /// The code that a leader has failed to pass on is not sent again.
    UnsentCode,
    /// A launch overwrites a donated shard although a snapshot has pinned its memory.
    OverwrittenSnapshot,
    /// The server does not say which launch a call comes from, so its answer is not logged.
    UnloggedCallbacks,
    /// The controller is not shown the bytes of downloads, so it cannot compare them.
    UncheckedDownloads,
    /// The controller is told that no replacement will come, although one does.
    NeedlessGivingUp,
    /// The controller is told that a supervisor has no successor, although it has.
    NeedlessPreemption,
    /// The server removes no file from the snapshot folder.
    UnremovedFiles,
    /// The controller is not told that a round of collecting counts has ended.
    UnreportedRound,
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
    /// That a worker crashes soon after an op of a replay has been sent.
    pub aimed_loss: f64,
    /// That a lost worker is replaced late or never.
    pub late_replacement: f64,
    /// That a launch or a task has an effect.
    pub effect: f64,
    /// That a launch is the one of its session that is not deterministic.
    pub noise: f64,
    /// That a launch is the one of its run that kills workers.
    pub lethal: f64,
    /// That a request is a Ctrl-C. It also scales how often a client leaves or turns recovery off.
    pub interrupt: f64,
    /// That one of the cluster's faults is a worker that drops its shares.
    pub eviction: f64,
    /// That in one step workers get notice, or a spare starts or fails.
    pub notice: f64,
    /// That a worker is ended soon after its notice.
    pub short_grace: f64,
    /// That the snapshot folder breaks at a notice or a suspension.
    pub storage_fault: f64,
    /// That a program leaves counts.
    pub counting: f64,
}

impl Rates {
    pub fn draw(rng: &mut Rng, config: &Config, defect: Option<Defect>) -> Self {
        match defect {
            Some(Defect::NeedlessPreemption | Defect::UnremovedFiles) => {
                return Self { notice: 0.004, ..Self::default() };
            }
            Some(Defect::UnreportedRound) => return Self { counting: 1., ..Self::default() },
            Some(_) => return Self::of_faults(rng, config, defect),
            None => {}
        }
        let counting = [0., 0., 0.5][rng.usize(..3)];
        let mut rates = Self { counting, ..Self::of_faults(rng, config, defect) };
        if config.launch_deadline.is_some() && rng.bool() {
            rates.stall = rates.stall.max(0.03);
        }
        if rng.bool() {
            return rates;
        }
        rates.notice = [0.001, 0.002, 0.005][rng.usize(..3)];
        rates.storage_fault = [0., 0.8][rng.usize(..2)];
        // Where no worker is lost, a script must not even be paused for a replay.
        match rng.bool() {
            true => Self { cluster_fault: 0., aimed_loss: 0., lethal: 0., ..rates },
            false => Self { short_grace: [0., 0.3, 1.][rng.usize(..3)], ..rates },
        }
    }

    fn of_faults(rng: &mut Rng, config: &Config, defect: Option<Defect>) -> Self {
        let recovers = config.recovery.mode != RecoveryMode::Off;
        // Where the limits excuse nothing, losses are often the only faults.
        let is_ample = config.recovery.memory == AMPLE_MEMORY
            && config.limits.logged_ops == AMPLE_LOG
            && config.recovery.timeout == Some(AMPLE_TIMEOUT);
        let has_only_losses = is_ample && rng.u8(..3) > 0;
        // Faults would end most deadlocks that swapped collectives cause.
        if defect == Some(Defect::SwappedCollectives) {
            return Self::default();
        }
        if defect == Some(Defect::UncheckedDownloads) {
            return Self { cluster_fault: 0.002, noise: 0.5, ..Self::default() };
        }
        let mut rate = |rates: [f64; 4]| rates[rng.usize(..4)];
        if !recovers {
            return Self {
                op_fault: rate([0., 0.003, 0.01, 0.04]),
                stall: rate([0., 0., 0.01, 0.04]),
                cluster_fault: rate([0., 0.001, 0.003, 0.01]),
                interrupt: 1. / 60.,
                ..Self::default()
            };
        }
        if has_only_losses {
            return Self {
                cluster_fault: rate([0.0005, 0.001, 0.002, 0.004]),
                aimed_loss: rate([0., 0., 0.01, 0.05]),
                effect: rate([0., 0., 0.2, 0.6]),
                noise: rate([0., 0., 0., 0.3]),
                ..Self::default()
            };
        }
        // Most runs lack each kind of fault, so that it cannot excuse an error there.
        Self {
            op_fault: rate([0., 0., 0., 0.005]),
            stall: rate([0., 0., 0., 0.02]),
            cluster_fault: rate([0., 0.001, 0.003, 0.006]),
            aimed_loss: rate([0., 0., 0.01, 0.05]),
            late_replacement: rate([0., 0., 0.2, 0.6]),
            effect: rate([0., 0.1, 0.3, 0.6]),
            noise: rate([0., 0., 0., 0.3]),
            lethal: rate([0., 0., 0., 0.05]),
            interrupt: rate([0., 0., 0.003, 0.01]),
            eviction: rate([0., 0., 0.1, 0.2]),
            ..Self::default()
        }
    }
}

pub fn draw_config(rng: &mut Rng, defect: Option<Defect>) -> Config {
    let heartbeat_timeout = match defect {
        Some(Defect::LongHeartbeatTimeout) => HEARTBEAT_TIMEOUT + HEARTBEAT_INTERVAL,
        Some(Defect::ShortHeartbeatTimeout) => HEARTBEAT_TIMEOUT - HEARTBEAT_INTERVAL,
        _ => HEARTBEAT_TIMEOUT,
    };
    let recovery = draw_recovery(rng, defect);
    let recovers = recovery.mode != RecoveryMode::Off;
    let has_deadline = rng.bool() && (!recovers || rng.u8(..4) == 0) && defect.is_none();
    let (workers, team_size) = match defect {
        Some(Defect::RelayedTooSoon | Defect::SkippedFlush | Defect::UnsentCode) => (5, Some(5)),
        _ => (rng.u32(1..=5), [None, Some(2), Some(3), Some(5)][rng.usize(..4)]),
    };
    Config {
        recovery,
        workers,
        slices: None,
        team_size,
        heartbeat_timeout,
        stall_warning: 3 * HEARTBEAT_INTERVAL,
        launch_deadline: has_deadline.then(|| rng.u32(4..20) * HEARTBEAT_INTERVAL),
        client_timeout: HEARTBEAT_TIMEOUT,
        limits: Limits {
            session_ops: [2, 8, 1024][rng.usize(..3)],
            window_micros: [100, 30_000, 30_000][rng.usize(..3)],
            paced_bytes: [1, 1 << 20][rng.usize(..2)],
            logged_ops: [8, 24, AMPLE_LOG][rng.usize(..6).min(2)],
            snapshot_interval: Duration::from_millis([16, 40, 160][rng.usize(..3)]),
        },
        nonce: rng.u64(..),
    }
}

fn draw_recovery(rng: &mut Rng, defect: Option<Defect>) -> RecoveryConfig {
    use Defect::*;
    use RecoveryMode::*;
    let mode = match defect {
        Some(OverwrittenSnapshot | UnloggedCallbacks | UncheckedDownloads | NeedlessGivingUp) => {
            Exact
        }
        Some(NeedlessPreemption | UnremovedFiles) => Exact,
        Some(_) => Off,
        None => [Off, Exact, Exact, Loose][rng.usize(..4)],
    };
    let timeout = match rng.u8(..20) {
        0 => None,
        1..6 => Some(rng.u32(2..12) * HEARTBEAT_INTERVAL),
        _ => Some(AMPLE_TIMEOUT),
    };
    let memory = if rng.u8(..4) == 0 { 1 << rng.u32(8..22) } else { AMPLE_MEMORY };
    RecoveryConfig { mode, timeout, memory }
}
