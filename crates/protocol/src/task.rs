//! Tasks: the work that runs beside launches and waits only for its inputs.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{DeviceId, DeviceList, Region, Shape, ShardSpec, runs};
use serde::{Deserialize, Serialize};

use crate::{BufferId, OpId, SessionId, SnapshotWork, WorkerId};

/// Uploads and downloads up to this size travel whole, among the commands.
pub const INLINE_BYTES: usize = 64 << 10;

/// Larger ones travel in chunks of this size.
pub const CHUNK_BYTES: usize = 1 << 20;

/// One shard of a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ShardRef {
    /// The buffer.
    pub buffer: BufferId,
    /// The device of the shard.
    pub device: DeviceId,
}

/// Where the shards of an array are.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shards {
    /// All shards of one buffer, in its order. This costs the same for any number of devices.
    Whole(BufferId),
    /// Shards picked from any buffers.
    Picked(Arc<[ShardRef]>),
}

impl Shards {
    /// Each buffer that it takes whole, or else with each device whose shard it picks.
    pub fn parts(&self) -> impl Iterator<Item = (BufferId, Option<DeviceId>)> {
        let (whole, picks) = match self {
            Self::Whole(id) => (Some((*id, None)), &[][..]),
            Self::Picked(picks) => (None, &picks[..]),
        };
        whole.into_iter().chain(picks.iter().map(|pick| (pick.buffer, Some(pick.device))))
    }
}

impl runs::Counted for Shards {
    fn successor(&self) -> Option<Self> {
        let Self::Whole(buffer) = self else { return None };
        buffer.successor().map(Self::Whole)
    }
}

/// A buffer that a task fills.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewBuffer {
    /// The devices of its shards.
    pub devices: DeviceList,
    /// The type of each.
    pub spec: ShardSpec,
}

/// A task as its workers get it. Each sees only its own shards of the inputs and outputs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    /// The op that it is part of.
    pub op: OpId,
    /// The session that asked for it.
    pub session: SessionId,
    /// How often it has been run before. A run that a loss has interrupted may have had effects.
    pub attempt: u32,
    /// What it reads.
    #[serde(with = "runs")]
    pub inputs: Vec<Shards>,
    /// The id of its first output.
    pub first_output: BufferId,
    /// What it makes.
    #[serde(with = "crate::shared")]
    pub outputs: Vec<Arc<NewBuffer>>,
    /// What it does.
    pub work: Work,
}

/// What a task does.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Work {
    /// Fills the one output from the [`Chunk`](crate::Command::Chunk)s that follow.
    Upload {
        /// Those of the client's host buffers that this worker needs.
        parts: Vec<Part>,
    },
    /// Offers the one shard of the one input to the controller.
    Download {
        /// The byte strides that the client wants, if it names any.
        strides: Option<Vec<usize>>,
    },
    /// Fills the one output from boxes of the one input, which may be on other workers.
    Transfer {
        /// What other workers will fetch from this one.
        sends: Vec<OutgoingPiece>,
        /// What this worker puts together.
        builds: Vec<Build>,
    },
    /// Runs a feature of the worker.
    Feature {
        /// The name under which the feature is registered.
        name: String,
        /// Its instructions.
        body: Bytes,
        /// Tasks of one session that name the same lane run one after the other.
        lane: Option<u64>,
    },
    /// Keeps, mirrors or restores values for recovery.
    Snapshot(SnapshotWork),
}

/// One host buffer of an upload.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Part {
    /// Its place among all of the upload's, by which its chunks name it.
    pub number: u32,
    /// This worker's devices whose shard it is.
    pub devices: Vec<DeviceId>,
    /// Its byte strides, if it names any.
    pub strides: Option<Vec<usize>>,
}

/// A box of a local shard that another worker needs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OutgoingPiece {
    /// Its number within the op.
    pub tag: u64,
    /// The device of the shard.
    pub device: DeviceId,
    /// The box, or `None` for the shard's bytes as they are.
    pub region: Option<Region>,
}

/// Where a box comes from.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Origin {
    /// A local shard.
    Local {
        /// The device of the shard.
        device: DeviceId,
        /// The box, or `None` for the shard's bytes as they are.
        region: Option<Region>,
    },
    /// Another worker's [`OutgoingPiece`].
    Remote {
        /// The sender.
        worker: WorkerId,
        /// The number of the send.
        tag: u64,
    },
}

/// How to put a new shard together.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Build {
    /// The devices that get this shard.
    pub devices: Vec<DeviceId>,
    /// Each box and its place in the shard.
    pub pieces: Vec<(Origin, Region)>,
}

/// The feature that hashes an array.
pub const HASH: &str = "hash";

/// The body of a task of [`HASH`].
#[derive(Debug, Serialize, Deserialize)]
pub struct HashTask {
    /// The shape of the whole array.
    pub shape: Shape,
    /// This worker's shards to hash, each with its place in the array.
    pub shards: Vec<(DeviceId, Region)>,
}

/// The feature that packs small arrays into one, and unpacks them.
pub const PACKING: &str = "packing";

/// The body of a task of [`PACKING`].
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum PackingTask {
    /// On each device, joins the shards of all inputs into that of the one output.
    Pack,
    /// On each device, cuts the shard of the one input into those of all outputs.
    Unpack,
}
