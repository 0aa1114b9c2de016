//! The safetensors format: a header of JSON and then whole tensors, in one file or several.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use byway_array::{DType, DeviceId, Region, Shape, Strided, copy_strided};
use byway_protocol::{Error, Result, WorkerId};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::model::{self, INDEX, SINGLE, USUAL};
use crate::storage::{Folder, Span, check_key};
use crate::{Io, Placed, Save, TensorFile, damaged, grid, unsupported};

const METADATA: &str = "__metadata__";
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// The format's own limit.
const HEADER_LIMIT: u64 = 100_000_000;

/// A file's owner gathers this much of a tensor at a time.
const BLOCK_BYTES: usize = 16 << 20;

const DTYPES: [(&str, DType); 19] = [
    ("BOOL", DType::Bool),
    ("I8", DType::S8),
    ("I16", DType::S16),
    ("I32", DType::S32),
    ("I64", DType::S64),
    ("U8", DType::U8),
    ("U16", DType::U16),
    ("U32", DType::U32),
    ("U64", DType::U64),
    ("F16", DType::F16),
    ("BF16", DType::BF16),
    ("F32", DType::F32),
    ("F64", DType::F64),
    ("C64", DType::C64),
    ("F8_E4M3", DType::F8E4M3FN),
    ("F8_E5M2", DType::F8E5M2),
    ("F8_E8M0", DType::F8E8M0FNU),
    ("F8_E4M3FNUZ", DType::F8E4M3FNUZ),
    ("F8_E5M2FNUZ", DType::F8E5M2FNUZ),
];

/// Where a stored tensor is.
pub struct Tensor {
    pub dtype: DType,
    pub shape: Shape,
    pub file: String,
    pub offset: u64,
    pub len: u64,
}

/// A run of a tensor's elements, as its file's owner puts it together.
pub struct Block {
    /// The tensor's position among the task's inputs.
    pub input: usize,
    /// What it is made of.
    pub parts: Vec<Part>,
    region: Region,
    size: usize,
}

/// The part of a block that comes from one shard.
#[derive(Clone)]
pub struct Part {
    /// The shard's device.
    pub device: DeviceId,
    /// That device's worker.
    pub worker: WorkerId,
    region: Region,
    shard: Region,
    size: usize,
}

/// The names, dtypes and shapes of a model's tensors, as JSON.
pub fn describe(location: &str) -> Result<Bytes> {
    let entry =
        |(name, tensor): (String, Tensor)| (name, json!([tensor.dtype.name(), tensor.shape]));
    let tensors = open(location, Arc::default())?.1;
    Ok(tensors.into_iter().map(entry).collect::<Value>().to_string().into())
}

/// Reads the headers of a file, of the files in an index, or of the model in a folder.
pub fn open(location: &str, io: Arc<Io>) -> Result<(Folder, BTreeMap<String, Tensor>)> {
    let (folder, key, entry) = model::find(location, io)?;
    if !is_index(&entry).map_err(|error| error.context(&key))? {
        let tensors = header(&key, &entry).map_err(|error| error.context(&key))?;
        return Ok((folder, tensors));
    }
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let text = entry.read_all()?;
    let Index { weight_map } =
        serde_json::from_slice(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text))
            .map_err(|error| damaged(format!("{key} is not an index of tensors: {error}")))?;
    let files: BTreeSet<_> = weight_map.values().collect();
    let headers = folder.io.map(folder.tuning.readers, files, |file| {
        let span = folder.find(file)?.ok_or_else(|| damaged(format!("{file} is missing")))?;
        header(file, &span).map_err(|error| error.context(file))
    })?;
    let listed = |(name, tensor): &(String, Tensor)| weight_map.get(name) == Some(&tensor.file);
    let tensors: BTreeMap<_, _> = headers.into_iter().flatten().filter(listed).collect();
    match weight_map.iter().find(|entry| !tensors.contains_key(entry.0)) {
        Some((name, file)) => Err(damaged(format!("{file} lacks {name:?}, which {key} lists"))),
        None => Ok((folder, tensors)),
    }
}

/// JSON has no zero bytes, and the length that a safetensors file starts with has at least four.
fn is_index(file: &Span) -> Result<bool> {
    let start = file.slice(0, file.len.min(64))?.read_all()?;
    let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&start).trim_ascii_start();
    Ok(text.starts_with(b"{") && !text.contains(&0))
}

fn header(file: &str, span: &Span) -> Result<BTreeMap<String, Tensor>> {
    #[derive(Deserialize)]
    struct Entry {
        dtype: String,
        shape: Shape,
        data_offsets: (u64, u64),
    }
    let mut start = [0; 8];
    span.read_at(0, &mut start)?;
    let len = u64::from_le_bytes(start);
    if &start == b"version " {
        return Err(damaged("it is a Git LFS pointer, not the model: run `git lfs pull`"));
    } else if len > HEADER_LIMIT {
        return Err(damaged("it is not a safetensors file"));
    }
    let malformed = |error| damaged(format!("its header is malformed: {error}"));
    let text = span.slice(8, len)?.read_all()?;
    let mut entries: Map<String, Value> = serde_json::from_slice(&text).map_err(malformed)?;
    entries.remove(METADATA);
    let tensor = |(name, entry): (String, Value)| {
        let Entry { dtype, shape, data_offsets: (begin, end) } =
            serde_json::from_value(entry).map_err(malformed)?;
        let known = DTYPES.iter().find(|known| known.0 == dtype);
        let dtype = known.ok_or_else(|| unsupported(format_args!("the dtype {dtype}")))?.1;
        let (offset, len) =
            (begin.saturating_add(8 + len), (shape.elements() * dtype.size()) as u64);
        if end.checked_sub(begin) != Some(len) {
            return Err(damaged(format!("the bytes of {name:?} do not fit its shape {shape:?}")));
        }
        span.slice(offset, len).map_err(|error| error.context(format_args!("array {name:?}")))?;
        Ok((name, Tensor { dtype, shape, file: file.into(), offset, len }))
    };
    entries.into_iter().map(tensor).collect()
}

/// Packs the arrays into files, and gives the committer the index of them.
pub fn plan(
    arrays: &[Placed],
    single: Option<&str>,
    file_bytes: usize,
    metadata: &[(String, String)],
    lead: &mut Save,
) -> Result<Vec<TensorFile>> {
    let mut groups: Vec<Vec<(usize, Placed)>> = Vec::new();
    let mut filled = 0;
    for (input, array) in arrays.iter().enumerate() {
        filled += bytes(array);
        if groups.is_empty() || single.is_none() && filled > file_bytes {
            groups.push(Vec::new());
            filled = bytes(array);
        }
        groups.last_mut().expect("there is a group").push((input, array.clone()));
    }
    let count = groups.len();
    let file = |(n, mut tensors): (usize, Vec<(usize, Placed)>)| {
        let key = match (single, count) {
            (Some(key), _) => check_key(key)?.into(),
            (None, 1) => SINGLE.into(),
            _ => format!("model-{:05}-of-{count:05}.safetensors", n + 1),
        };
        // Wide types go first, which leaves each tensor aligned for those who map the file.
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.1.dtype.size()));
        let (owner, header) = (lead.workers[n % lead.workers.len()], encode(&tensors, metadata)?);
        Ok(TensorFile { key, owner, header, tensors })
    };
    let files = groups.into_iter().enumerate().map(file).collect::<Result<Vec<_>>>()?;
    // In a folder, another model would be hidden even if none of its files were replaced.
    let others = USUAL.into_iter().filter(|_| single.is_none()).map(String::from);
    lead.absent = others.chain(files.iter().map(|file| file.key.clone())).collect();
    if count > 1 {
        let names = files.iter().flat_map(|f| f.tensors.iter().map(|t| (&t.1.name, &f.key)));
        let total: usize = arrays.iter().map(bytes).sum();
        let weight_map: BTreeMap<_, _> = names.collect();
        let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
        lead.documents.push((INDEX.into(), format!("{index:#}\n").into()));
    }
    Ok(files)
}

fn bytes(array: &Placed) -> usize {
    array.shape.elements() * array.dtype.size()
}

fn encode(tensors: &[(usize, Placed)], metadata: &[(String, String)]) -> Result<Bytes> {
    let (mut entries, mut end) = (Map::new(), 0);
    for (_, array @ Placed { name, dtype, shape, .. }) in tensors {
        let known = DTYPES.iter().find(|known| known.1 == *dtype && name != METADATA);
        let refused =
            || Error::invalid(format!("safetensors cannot hold {name:?} of dtype {dtype}"));
        let offsets = [end, end + bytes(array)];
        let entry =
            json!({"dtype": known.ok_or_else(refused)?.0, "shape": shape, "data_offsets": offsets});
        entries.insert(name.clone(), entry);
        end = offsets[1];
    }
    if !metadata.is_empty() {
        entries.insert(METADATA.into(), metadata.iter().cloned().collect());
    }
    let mut text = Value::Object(entries).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat().into())
}

impl TensorFile {
    /// All that follows the header, in order. Every worker gets the same.
    pub fn blocks(&self) -> impl Iterator<Item = Block> + Send {
        let mut blocks = Vec::new();
        for (input, array) in &self.tensors {
            let (tiles, size) = (array.tiles(), array.dtype.size());
            let run = grid::run_shape(&array.shape, &array.shape, BLOCK_BYTES / size);
            for region in grid::tiles(Region::whole(&array.shape), run) {
                let part = |(shard, holders): &(&Region, Vec<(DeviceId, WorkerId)>)| {
                    let near = holders.iter().find(|holder| holder.1 == self.owner);
                    let &(device, worker) = near.unwrap_or(&holders[blocks.len() % holders.len()]);
                    let region = shard.intersect(&region)?;
                    Some(Part { device, worker, region, shard: (*shard).clone(), size })
                };
                let parts = tiles.iter().filter_map(part).collect();
                blocks.push(Block { input: *input, parts, region, size });
            }
        }
        blocks.into_iter()
    }
}

impl Part {
    /// Its dense bytes, from those of its shard.
    pub fn cut(&self, shard: &Bytes) -> Result<Bytes> {
        let Self { region, size, .. } = self;
        let from = Strided::region(&region.within(&self.shard), &self.shard.shape, *size);
        let len = region.shape.elements() * size;
        if from.is_contiguous(&region.shape, *size) && from.offset + len <= shard.len() {
            return Ok(shard.slice(from.offset..from.offset + len));
        }
        let (mut bytes, to) = (vec![0; len], Strided::dense(&region.shape, *size));
        copy_strided(&region.shape, *size, (shard, &from), (&mut bytes, &to))?;
        Ok(bytes.into())
    }
}

impl Block {
    /// Its bytes, from those of its parts.
    pub fn join(&self, parts: &[Bytes]) -> Result<Bytes> {
        if let [whole] = parts {
            return Ok(whole.clone());
        }
        let mut bytes = vec![0; self.region.shape.elements() * self.size];
        for (Part { region, .. }, part) in self.parts.iter().zip(parts) {
            let from = Strided::dense(&region.shape, self.size);
            let to = Strided::region(&region.within(&self.region), &self.region.shape, self.size);
            copy_strided(&region.shape, self.size, (part, &from), (&mut bytes, &to))?;
        }
        Ok(bytes.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_header_points_outside_its_file(at: usize, byte in b'0'..=b'9', cut in 0..3usize) {
            let text = br#"{"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}}"#;
            let mut file = [&(text.len() as u64).to_le_bytes()[..], text, &[0; 24]].concat();
            let (at, len) = (at % file.len(), file.len() - cut);
            file[at] = byte;
            file.truncate(len);
            for tensor in header("f", &Span::inline(file.into())).unwrap_or_default().values() {
                prop_assert!(tensor.offset + tensor.len <= len as u64);
                prop_assert_eq!(tensor.len as usize, tensor.shape.elements() * 4);
            }
        }
    }
}
