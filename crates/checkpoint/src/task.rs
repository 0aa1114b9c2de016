//! What the controller's process tells each worker to do.

use std::time::Duration;

use bytes::Bytes;
use byway_array::{DType, DeviceId, Region, Shape};
use byway_protocol::WorkerId;
use serde::{Deserialize, Serialize};

use crate::Placed;

/// The name of the worker's feature.
pub const FEATURE: &str = "checkpoint";

/// The size of each shard of a task's report.
pub const REPORT_BYTES: usize = 256;

/// One worker's part of a save or a restore.
#[derive(Debug, Serialize, Deserialize)]
pub struct CheckpointTask {
    /// A folder, as a path or a URL. Safetensors may also be loaded from a file.
    pub location: String,
    /// How long it may take once its inputs are ready.
    pub timeout: Duration,
    /// Whether its last output is the worker's metrics, as JSON padded with spaces.
    pub report: bool,
    /// What to do.
    pub work: Work,
}

/// The direction of a task.
#[derive(Debug, Serialize, Deserialize)]
pub enum Work {
    /// From storage to the task's outputs.
    Load(Load),
    /// From the task's inputs to storage.
    Save(Save),
}

/// What a worker reads.
#[derive(Debug, Serialize, Deserialize)]
pub struct Load {
    /// What the location holds.
    pub source: Source,
    /// One for each output.
    pub arrays: Vec<Wanted>,
}

/// The formats that can be read.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// An Orbax checkpoint in any layout.
    #[default]
    Zarr,
    /// Arrays that TensorStore wrote for another program, which leaves out chunks of zeros.
    TensorStore {
        /// Whether their keys are in an OCDBT index.
        ocdbt: bool,
    },
    /// One safetensors file, or a model of several.
    Safetensors,
}

/// A worker's shards of one array to be read.
#[derive(Debug, Serialize, Deserialize)]
pub struct Wanted {
    /// Its name in storage.
    pub name: String,
    /// The type to cast it to.
    pub dtype: DType,
    /// The shape of the whole array.
    pub shape: Shape,
    /// Whether another stored shape is cut or padded with zeros, and not refused.
    pub resize: bool,
    /// The region of each shard.
    pub shards: Vec<Region>,
}

/// What a worker writes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Save {
    /// Keeps its files apart from those of any other save to the same place.
    pub attempt: u64,
    /// How many attempts a lost worker has interrupted. They had the numbers just before this one's.
    pub retries: u32,
    /// The worker that makes the save visible.
    pub committer: WorkerId,
    /// All workers of the save. Only the committer is told.
    pub workers: Vec<WorkerId>,
    /// How keys are stored.
    pub layout: Layout,
    /// Where its index and the files of that go: nothing, or a name that ends in a slash.
    pub subfolder: String,
    /// Whether an array that is there already gets the new values, and is not refused.
    pub replaces: bool,
    /// The arrays' bytes.
    pub share: Share,
    /// Small values by key, such as metadata. Only the committer has them.
    pub documents: Vec<(String, Bytes)>,
    /// Keys without a value that go into an OCDBT index only, to pass Orbax's check of it.
    pub placeholders: Vec<String>,
    /// Keys that must not exist yet.
    pub absent: Vec<String>,
}

impl Save {
    /// The same save as it is run after so many interrupted attempts. Any of those may have put some
    /// of its keys in place, or all.
    pub fn retried(self, retries: u32) -> Self {
        Self { attempt: self.attempt.wrapping_add(retries.into()), retries, ..self }
    }
}

/// How the keys of a checkpoint are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// A few large files and an index.
    Ocdbt,
    /// A file for each key.
    Files,
    /// A file for each key, and an index that points at them.
    Both,
}

/// The array bytes of a save.
#[derive(Debug, Serialize, Deserialize)]
pub enum Share {
    /// This worker's chunks, and the level of zstd if they are compressed.
    Chunks(Vec<Chunks>, Option<i32>),
    /// The files of all workers, who hand each other the parts.
    Tensors(Vec<TensorFile>),
}

/// The chunks to be written from one shard. Each is a run of its elements.
#[derive(Debug, Serialize, Deserialize)]
pub struct Chunks {
    /// The array's position among the task's inputs.
    pub input: usize,
    /// The shard's device.
    pub device: DeviceId,
    /// The type in memory, and the type to store.
    pub dtypes: (DType, DType),
    /// The number of elements in a chunk.
    pub elements: usize,
    /// Each chunk's key, and the position of its first element in the shard.
    pub starts: Vec<(String, usize)>,
}

/// One safetensors file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TensorFile {
    /// Its name.
    pub key: String,
    /// The worker that writes it.
    pub owner: WorkerId,
    /// All that comes before the tensors.
    pub header: Bytes,
    /// In the file's order, each with its position among the task's inputs.
    pub tensors: Vec<(usize, Placed)>,
}
