//! Shares out a save or a restore among the workers. Pure.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;
use byway_array::{DType, DeviceId, Region, Shape};
use byway_protocol::{Error, Result, WorkerId};
use serde::{Deserialize, Serialize};

use crate::cast::Cast;
use crate::storage::check_key;
use crate::zarr::{self, Keys, Metadata};
use crate::{Chunks, Layout, Load, Save, Share, Source, Wanted, grid, safetensors};

/// Small enough that a reader with another sharding wastes little, and large enough for few keys.
const CHUNK_BYTES: usize = 16 << 20;

/// An array, and where its shards are.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placed {
    /// Its name in storage.
    pub name: String,
    /// Its type in memory.
    pub dtype: DType,
    /// The shape of the whole array.
    pub shape: Shape,
    /// Shards of one shape, which fill it.
    pub shards: Vec<(Region, DeviceId, WorkerId)>,
    /// For a save, another type to store it as.
    pub store_as: Option<DType>,
    /// For a save, the size to aim for in its chunks.
    pub chunk_bytes: Option<usize>,
    /// For a restore, see [`Wanted::resize`].
    pub resize: bool,
}

/// How to store a save.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// One copy of the chunks that reads as each of Orbax's four layouts.
    #[default]
    Any,
    /// One of Orbax's layouts. An index goes into a subfolder, which Orbax merges with its own.
    Zarr(Zarr),
    /// Arrays as JAX's own serializer stores them, which may be written again.
    TensorStore(Zarr),
    /// A safetensors model.
    Safetensors {
        /// The name of its one file. Without it, files are named as on Hugging Face.
        file: Option<String>,
        /// The size past which another file is begun.
        file_bytes: usize,
        /// Pairs of text for the headers.
        metadata: Vec<(String, String)>,
    },
}

/// One of the four ways to store zarr arrays.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct Zarr {
    /// Orbax's `use_ocdbt`.
    pub ocdbt: bool,
    /// Orbax's `use_zarr3`.
    pub zarr3: bool,
    /// The level to compress at.
    pub zstd: Option<i32>,
}

impl Placed {
    /// Each distinct region, with the devices that hold it.
    pub(crate) fn tiles(&self) -> Vec<(&Region, Vec<(DeviceId, WorkerId)>)> {
        let mut tiles: BTreeMap<&[usize], (&Region, Vec<_>)> = BTreeMap::new();
        for (region, device, worker) in &self.shards {
            tiles.entry(&region.origin).or_insert((region, Vec::new())).1.push((*device, *worker));
        }
        tiles.into_values().collect()
    }
}

/// What each worker that has a shard of these arrays reads.
pub fn plan_load(arrays: &[Placed], source: Source) -> BTreeMap<WorkerId, Load> {
    let wanted = |array: &Placed| Wanted {
        name: array.name.clone(),
        dtype: array.dtype,
        shape: array.shape.clone(),
        resize: array.resize,
        shards: Vec::new(),
    };
    let mut loads = BTreeMap::new();
    for (n, array) in arrays.iter().enumerate() {
        for (region, _, worker) in &array.shards {
            let empty = || Load { source, arrays: arrays.iter().map(wanted).collect() };
            loads.entry(*worker).or_insert_with(empty).arrays[n].shards.push(region.clone());
        }
    }
    loads
}

/// What the committer, and each worker that has a shard of these arrays, writes.
pub fn plan_save(
    arrays: &[Placed],
    format: &Format,
    committer: WorkerId,
    attempt: u64,
) -> Result<BTreeMap<WorkerId, Save>> {
    let mut names = HashSet::new();
    if let Some(array) = arrays.iter().find(|array| !names.insert(&array.name)) {
        return Err(Error::invalid(format!("two arrays are named {:?}", array.name)));
    }
    let (layout, zstd) = match *format {
        Format::Any => (Layout::Both, None),
        Format::Zarr(zarr) | Format::TensorStore(zarr) => {
            (if zarr.ocdbt { Layout::Ocdbt } else { Layout::Files }, zarr.zstd)
        }
        Format::Safetensors { .. } => (Layout::Files, None),
    };
    if let Some(level) = zstd.filter(|level| !zstd::compression_level_range().contains(level)) {
        return Err(Error::invalid(format!("zstd has no level {level}")));
    }
    let holders = arrays.iter().flat_map(|array| array.shards.iter().map(|shard| shard.2));
    let idle = || Save {
        attempt,
        retries: 0,
        committer,
        workers: Vec::new(),
        layout,
        subfolder: match format {
            Format::Zarr(Zarr { ocdbt: true, .. }) => format!("ocdbt.process_{attempt:016x}/"),
            _ => String::new(),
        },
        replaces: matches!(format, Format::TensorStore(_)),
        share: Share::Chunks(Vec::new(), zstd),
        documents: Vec::new(),
        placeholders: Vec::new(),
        absent: Vec::new(),
    };
    let mut saves = BTreeMap::new();
    for worker in holders.chain([committer]) {
        saves.entry(worker).or_insert_with(idle);
    }
    let mut lead = Save { workers: saves.keys().copied().collect(), ..idle() };
    if let Format::Safetensors { file, file_bytes, metadata } = format {
        let files = safetensors::plan(arrays, file.as_deref(), *file_bytes, metadata, &mut lead)?;
        saves.values_mut().for_each(|save| save.share = Share::Tensors(files.clone()));
    } else {
        let mut loads = HashMap::new();
        for (input, array) in arrays.iter().enumerate() {
            let blame = |error: Error| error.context(format_args!("array {:?}", array.name));
            let metadata = describe(array, format, zstd, &mut lead).map_err(blame)?;
            for (worker, chunks) in assign(input, array, &metadata, &mut loads) {
                if let Some(Save { share: Share::Chunks(all, _), .. }) = saves.get_mut(&worker) {
                    all.push(chunks);
                }
            }
        }
    }
    let own = saves.remove(&committer).expect("the committer takes part");
    saves.insert(committer, Save { share: own.share, ..lead });
    Ok(saves)
}

/// Chooses how an array is stored, and gives the committer its metadata.
fn describe(
    array: &Placed,
    format: &Format,
    zstd: Option<i32>,
    lead: &mut Save,
) -> Result<Metadata> {
    let dtype = Cast::new(array.dtype, array.store_as.unwrap_or(array.dtype))?.to;
    let (v2, v3) = match format {
        Format::Zarr(zarr) | Format::TensorStore(zarr) => (!zarr.zarr3, zarr.zarr3),
        _ => (true, true),
    };
    let shard = array.shards.first().map_or(&array.shape, |shard| &shard.0.shape);
    let metadata = Metadata {
        dtype,
        shape: array.shape.clone(),
        chunk: grid::chunk_shape(shard, array.chunk_bytes.unwrap_or(CHUNK_BYTES) / dtype.size()),
        // A frame of raw blocks has no level, and TensorStore would write this one.
        zstd: zstd.or(Some(1)),
        keys: if v2 { Keys::V2 } else { Keys::V3 },
        bundle: None,
        fills_with_zeros: true,
    };
    let prefix = zarr::prefix(&array.name);
    let (v2_key, v3_key) = (format!("{prefix}{}", zarr::V2), format!("{prefix}{}", zarr::V3));
    if lead.layout != Layout::Ocdbt {
        check_key(&v2_key)?;
    }
    // Orbax's check of zarr 2 wants chunks beside each `.zarray`, and takes any other key for an
    // array that needs a `.zarray` of its own.
    if v2 && v3 {
        lead.placeholders.push(format!("{v3_key}/{}", zarr::V2));
    }
    if v2 && array.shape.elements() == 0 {
        lead.placeholders.push(Keys::V2.key(&prefix, &vec![0; array.shape.len()]));
    }
    // The nodes of an index have checksums already.
    let text = |document: serde_json::Value| match lead.layout {
        Layout::Ocdbt => Bytes::from(document.to_string()),
        Layout::Files | Layout::Both => Bytes::from(zarr::with_checksum(document)),
    };
    let documents = [
        v2.then(|| (v2_key, text(metadata.to_v2()))),
        v3.then(|| (v3_key, text(metadata.to_v3()))),
    ];
    lead.documents.extend(documents.into_iter().flatten());
    Ok(metadata)
}

/// Gives each chunk to the replica whose worker has the least to write so far.
fn assign(
    input: usize,
    array: &Placed,
    Metadata { chunk, dtype, keys, .. }: &Metadata,
    loads: &mut HashMap<WorkerId, usize>,
) -> Vec<(WorkerId, Chunks)> {
    let (prefix, elements) = (zarr::prefix(&array.name), chunk.elements());
    let mut shares: BTreeMap<(DeviceId, WorkerId), Vec<_>> = BTreeMap::new();
    for (region, holders) in array.tiles() {
        for index in grid::overlapping(region, chunk) {
            let least = holders.iter().min_by_key(|holder| loads.get(&holder.1).copied());
            let &holder = least.expect("each tile has a holder");
            *loads.entry(holder.1).or_default() += elements * dtype.size();
            let start =
                grid::position(&grid::cell(&index, chunk).within(region).origin, &region.shape);
            shares.entry(holder).or_default().push((keys.key(&prefix, &index), start));
        }
    }
    let dtypes = (array.dtype, *dtype);
    let chunks =
        |((device, worker), starts)| (worker, Chunks { input, device, dtypes, elements, starts });
    shares.into_iter().map(chunks).collect()
}
