//! Cluster-wide ids, and the map between workers and devices.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use byway_array::DeviceId;
use byway_array::runs::{self, Counted};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)+) => {$(
        $(#[$doc])*
        #[derive(
            Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )+};
}

ids! {
    /// A slot in the cluster. A replacement takes over the id of the worker that it replaces.
    WorkerId(u32);
    /// One client's connection.
    SessionId(u64);
    /// A session's name for an array, a host buffer, an executable or the status of a run.
    Handle(u64);
    /// Where the callbacks of one client wait for it. Nobody else can guess the number.
    CallbackQueueId(u64);
    /// A launch or a task.
    OpId(u64);
    /// A set of equally shaped shards, at most one on each device, that one op produced.
    BufferId(u64);
    /// A buffer whose value is kept for recovery. The buffer itself may be gone.
    KeptId(u64);
    /// A compiled program as one executable uses it.
    ProgramId(u64);
    /// A generation of the engines' collective connections. It rises whenever they may be broken.
    Epoch(u64);
}

impl WorkerId {
    /// Its position in a list of all workers.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl Epoch {
    /// A key space of the rendezvous store that outlasts all epochs, and in which the first value
    /// of a key stays. Through it a replacement learns the devices as the others know them.
    pub const FOUNDING: Self = Self(u64::MAX - 1);
}

impl BufferId {
    /// The id of the `n`th buffer after this one. An op's outputs have consecutive ids.
    pub fn nth(self, n: usize) -> Self {
        Self(self.0 + n as u64)
    }
}

impl KeptId {
    /// The `n`th id after this one.
    pub fn nth(self, n: usize) -> Self {
        Self(self.0 + n as u64)
    }
}

impl Counted for KeptId {
    fn successor(&self) -> Option<Self> {
        self.0.checked_add(1).map(Self)
    }
}

impl Counted for BufferId {
    fn successor(&self) -> Option<Self> {
        self.0.checked_add(1).map(Self)
    }
}

/// Which worker holds which devices. Devices are numbered from 0, worker after worker.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    /// For each worker, the id after its last device.
    ends: Arc<[u32]>,
}

/// How many devices a worker has, which is usually as many as the one before it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Size(u32);

impl Counted for Size {
    fn successor(&self) -> Option<Self> {
        Some(self.clone())
    }
}

impl Serialize for Topology {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let sizes = self.workers().map(|worker| Size(self.devices(worker).len() as u32));
        runs::serialize(&sizes.collect::<Vec<_>>(), serializer)
    }
}

impl<'de> Deserialize<'de> for Topology {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let sizes: Vec<Size> = runs::deserialize(deserializer)?;
        match sizes.iter().try_fold(0u32, |all, size| all.checked_add(size.0)) {
            Some(_) => Ok(Self::new(sizes.into_iter().map(|size| size.0))),
            None => Err(serde::de::Error::custom("too many devices")),
        }
    }
}

impl Topology {
    /// From the number of devices of each worker.
    pub fn new(counts: impl IntoIterator<Item = u32>) -> Self {
        let ends = counts.into_iter().scan(0, |end, count| {
            *end += count;
            Some(*end)
        });
        Self { ends: ends.collect() }
    }

    /// All workers, in order.
    pub fn workers(&self) -> impl ExactSizeIterator<Item = WorkerId> + use<> {
        (0..self.ends.len() as u32).map(WorkerId)
    }

    /// The number of devices in the cluster.
    pub fn device_count(&self) -> u32 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The ids of a worker's devices.
    pub fn devices(&self, worker: WorkerId) -> Range<u32> {
        let start = worker.index().checked_sub(1).map_or(0, |before| self.ends[before]);
        start..self.ends[worker.index()]
    }

    /// The worker that holds a device, if there is such a device.
    pub fn worker(&self, device: DeviceId) -> Option<WorkerId> {
        let index = self.ends.partition_point(|&end| end <= device.0);
        (index < self.ends.len()).then_some(WorkerId(index as u32))
    }
}
