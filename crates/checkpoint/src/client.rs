//! A save of arrays that this process holds whole, such as a script's NumPy arrays.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{DType, DeviceId, Region, Shape};
use byway_protocol::{Result, WorkerId};

use crate::{Format, Placed, Share, Writer, plan_save};

/// An array in this process's memory.
pub struct HostArray {
    /// Its name in storage.
    pub name: String,
    /// Its type, in memory and in storage.
    pub dtype: DType,
    /// Its shape.
    pub shape: Shape,
    /// The size to aim for in its chunks.
    pub chunk_bytes: Option<usize>,
    /// Its dense, row-major elements.
    pub bytes: Bytes,
}

/// Writes and commits the arrays as one worker would. Blocks.
pub fn save_host_arrays(
    location: &str,
    arrays: &[HostArray],
    format: &Format,
    attempt: u64,
) -> Result<()> {
    let me = WorkerId(0);
    let place = |array: &HostArray| Placed {
        name: array.name.clone(),
        dtype: array.dtype,
        shape: array.shape.clone(),
        shards: vec![(Region::whole(&array.shape), DeviceId(0), me)],
        store_as: None,
        chunk_bytes: array.chunk_bytes,
        resize: false,
    };
    let save = &plan_save(&Vec::from_iter(arrays.iter().map(place)), format, me, attempt)?[&me];
    let Share::Chunks(shards, zstd) = &save.share else {
        return Err(crate::unsupported("safetensors of arrays that are not on a cluster"));
    };
    let writer = Writer::open(location, save, me, Arc::default())?;
    writer.write_chunks(shards, *zstd, |shard| Ok(arrays[shard.input].bytes.clone()))?;
    writer.commit(save, &[(me, writer.receipt())])
}
