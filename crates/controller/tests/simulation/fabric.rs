//! What the simulated workers share: chance, the connections between them, and their arithmetic.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use byway_array::DeviceId;
use byway_controller::{Config, RecoveryMode};
use byway_protocol::{Code, Epoch, Error, OpId, ShardRef, Topology, WorkerId};
use fastrand::Rng;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::folder::Folder;
use crate::scenario::{Defect, HEARTBEAT_INTERVAL, Rates};

/// The rows of one shard, each as one number. Arrays are only ever cut between rows.
pub type Value = Vec<u64>;

/// Each run of a program that is not deterministic sets one of these bits in its results, and all
/// that is computed from those inherits it. The other bits are what the model predicts.
pub const NOISE: u64 = 3;

pub struct Fabric {
    pub rng: Rng,
    pub now: Instant,
    /// It has no devices until the first workers are welcomed.
    pub topology: Topology,
    pub team_size: u32,
    /// When the controller ends a launch or a task that hangs.
    pub deadline: Option<Duration>,
    pub folder: Folder,
    pub recovers: bool,
    /// The elements in a row. With many, uploads and downloads count as large.
    pub width: usize,
    pub defect: Option<Defect>,
    pub rates: Rates,
    /// The collectives by their epoch and op.
    pub rendezvous: BTreeMap<(Epoch, OpId), Rendezvous>,
    /// For each worker, the oldest epoch in which its collective connections can still work.
    pub usable_from: Vec<Epoch>,
    /// For each worker, whether its process has ended and its peers can see that.
    pub crashed: Vec<bool>,
    /// The pieces that tasks have asked each other for, once they have been sent.
    pub pieces: BTreeMap<(OpId, u64), Option<Value>>,
    /// The same for the shares that are mirrored.
    pub mirrored: BTreeMap<(OpId, u32), Option<Vec<Value>>>,
    /// The ops that have had a fault of their own.
    pub faulted: BTreeSet<OpId>,
    /// For each run of a program that is not deterministic, the bit that it sets.
    pub noise: BTreeMap<OpId, u64>,
    /// The shards that ops have made since the model last looked.
    pub made: Vec<(ShardRef, Value)>,
    /// The collectives that have failed on a worker after they could complete on the others.
    pub split: BTreeSet<OpId>,
    /// Pairs of collectives: a worker entered the first straight after it had completed the second.
    pub successions: BTreeSet<(OpId, OpId)>,
    pub counters: Counters,
}

#[derive(Default)]
pub struct Rendezvous {
    /// What each worker that has arrived contributes.
    pub digests: BTreeMap<WorkerId, u64>,
    pub is_complete: bool,
}

/// How often each situation has arisen.
#[derive(Default)]
pub struct Counters(FxHashMap<&'static str, u64>);

impl Fabric {
    pub fn new(mut rng: Rng, config: &Config, defect: Option<Defect>, now: Instant) -> Self {
        let workers = config.workers as usize;
        let recovers = config.recovery.mode != RecoveryMode::Off;
        Self {
            rates: Rates::draw(&mut rng, config, defect),
            recovers,
            width: [1, 2048][rng.usize(..2)],
            rng,
            now,
            topology: Topology::new([]),
            team_size: config.team_size.unwrap_or(1),
            deadline: config.launch_deadline,
            folder: Folder::default(),
            defect,
            rendezvous: BTreeMap::new(),
            usable_from: vec![Epoch(0); workers],
            crashed: vec![false; workers],
            pieces: BTreeMap::new(),
            mirrored: BTreeMap::new(),
            faulted: BTreeSet::new(),
            noise: BTreeMap::new(),
            made: Vec::new(),
            split: BTreeSet::new(),
            successions: BTreeSet::new(),
            counters: Counters::default(),
        }
    }

    pub fn home(&self, device: DeviceId) -> WorkerId {
        self.topology.worker(device).unwrap()
    }

    pub fn bytes(&self, shard: &Value) -> u64 {
        (shard.len() * self.width * size_of::<u64>()) as u64
    }

    /// The distinct workers of these devices, in rising order.
    pub fn homes(&self, devices: &[DeviceId]) -> Vec<WorkerId> {
        let homes: BTreeSet<_> = devices.iter().map(|&device| self.home(device)).collect();
        homes.into_iter().collect()
    }

    /// The collectives that a worker had just completed when it entered this one.
    pub fn completed_before(&self, op: OpId) -> impl Iterator<Item = OpId> {
        self.successions.range((op, OpId(0))..(op, OpId(u64::MAX))).map(|(_, earlier)| *earlier)
    }

    /// Now and then, an op's own failure. Some look like an echo, as a glitch of the network does.
    pub fn draw_fault(&mut self, op: OpId) -> Result<(), Error> {
        if self.rng.f64() >= self.rates.op_fault {
            return Ok(());
        }
        self.faulted.insert(op);
        Err(Error { secondary: self.rng.u8(..4) == 0, ..fault(op) })
    }

    /// The bit that this run of a program that is not deterministic sets on all its workers.
    pub fn draw_noise(&mut self, op: OpId) -> u64 {
        *self.noise.entry(op).or_insert_with(|| self.rng.u64(1..=2))
    }

    /// Now and then, the time before which a launch cannot end.
    pub fn draw_stall(&mut self) -> Option<Instant> {
        (self.rng.f64() < self.rates.stall).then(|| {
            self.counters.count("launch stalled");
            let stuck = self.deadline.filter(|_| self.rng.u8(..3) == 0).unwrap_or_default();
            self.now + self.rng.u32(1..25) * HEARTBEAT_INTERVAL + 3 * stuck
        })
    }

    /// Now and then, whether a collective launch or a task hangs until it is aborted.
    pub fn draw_hang(&mut self, situation: &'static str) -> bool {
        let hangs = self.deadline.is_some() && self.rng.f64() < self.rates.stall;
        if hangs {
            self.counters.count(situation);
        }
        hangs
    }
}

impl Counters {
    pub fn count(&mut self, what: &'static str) {
        *self.0.entry(what).or_default() += 1;
    }

    pub fn add(&mut self, other: Self) {
        other.0.into_iter().for_each(|(what, count)| *self.0.entry(what).or_default() += count);
    }

    pub fn has(&self, what: &str) -> bool {
        self.0.contains_key(what)
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        BTreeMap::from_iter(&self.0)
            .iter()
            .try_for_each(|(what, count)| writeln!(f, "{count:>10} {what}"))
    }
}

pub fn fault(op: OpId) -> Error {
    Error::new(Code::Unknown, format!("a fault in op {op}"))
}

pub fn broken_connection() -> Error {
    Error::secondary("a connection broke")
}

pub fn interrupted() -> Error {
    Error::new(Code::Cancelled, "interrupted")
}

pub fn aborted() -> Error {
    Error::new(Code::Aborted, "an earlier program on the same workers failed")
}

/// A number that depends on all elements of these shards, and on their order.
pub fn digest<'a>(salt: u64, shards: impl IntoIterator<Item = &'a Value>) -> u64 {
    let hash = |digest: u64, row: &u64| {
        FxBuildHasher.hash_one((digest & !NOISE, row & !NOISE)) & !NOISE | (digest | row) & NOISE
    };
    shards.into_iter().flatten().fold(salt & !NOISE, hash)
}

/// What a collective makes of two digests, in either order.
pub fn sum(a: u64, b: u64) -> u64 {
    (a & !NOISE).wrapping_add(b & !NOISE) | (a | b) & NOISE
}

/// A shard of a result. It is the same on all devices if none is given.
pub fn result(digest: u64, index: usize, device: Option<DeviceId>, len: usize) -> Value {
    let row = |at| FxBuildHasher.hash_one((digest & !NOISE, index, device, at));
    (0..len).map(|at| row(at) & !NOISE | digest & NOISE).collect()
}
