//! Finds arrays and their chunks in storage, whatever the format.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use byway_protocol::Result;
use parking_lot::Mutex;
use serde_json::Value as Json;

use crate::codec::Decoder;
use crate::ocdbt::{self, Index, Value};
use crate::safetensors::{self, Tensor};
use crate::storage::{Folder, Span};
use crate::zarr::{self, Bundle, Keys, Metadata};
use crate::{Io, Source, damaged, grid, unsupported};

/// The file in which Orbax describes a tree.
pub const TREE_METADATA: &str = "_METADATA";

/// The arrays at one location.
pub struct Catalog {
    pub folder: Folder,
    contents: Contents,
    source: Source,
    omits_zeros: OnceLock<bool>,
}

enum Contents {
    Zarr(Option<Index>),
    Tensors(std::collections::BTreeMap<String, Tensor>),
}

/// One array.
pub struct Stored<'a> {
    pub metadata: Metadata,
    catalog: &'a Catalog,
    /// Whether it is known to have had all its chunks.
    is_complete: bool,
    place: Place<'a>,
}

enum Place<'a> {
    Zarr { prefix: String, index: Option<&'a Index>, tables: Mutex<HashMap<String, Arc<[u8]>>> },
    Tensor(&'a Tensor),
}

impl Catalog {
    pub fn open(location: &str, source: Source, io: Arc<Io>) -> Result<Self> {
        let (folder, contents) = match source {
            Source::TensorStore { ocdbt: false } => {
                (Folder::open(location, false, io)?, Contents::Zarr(None))
            }
            Source::Zarr | Source::TensorStore { ocdbt: true } => {
                let folder = Folder::open(location, false, io)?;
                let index = ocdbt::read(&folder, "")?;
                (folder, Contents::Zarr(index))
            }
            Source::Safetensors => {
                let (folder, tensors) = safetensors::open(location, io)?;
                (folder, Contents::Tensors(tensors))
            }
        };
        Ok(Self { folder, contents, source, omits_zeros: OnceLock::new() })
    }

    /// The keys in its OCDBT index, if it has one.
    pub fn indexed_keys(&self) -> impl Iterator<Item = &str> {
        let index = if let Contents::Zarr(index) = &self.contents { index.as_ref() } else { None };
        index.into_iter().flatten().filter_map(|(key, _)| str::from_utf8(key).ok())
    }

    pub fn array(&self, name: &str) -> Result<Stored<'_>> {
        let missing = || damaged("no array of that name is stored there");
        let index = match &self.contents {
            Contents::Zarr(index) => index,
            Contents::Tensors(tensors) => {
                let tensor = tensors.get(name).ok_or_else(missing)?;
                let metadata = Metadata {
                    dtype: tensor.dtype,
                    shape: tensor.shape.clone(),
                    chunk: grid::shape(tensor.shape.iter().map(|&dim| dim.max(1)).collect()),
                    zstd: None,
                    keys: Keys::V2,
                    bundle: None,
                    fills_with_zeros: false,
                };
                let place = Place::Tensor(tensor);
                return Ok(Stored { metadata, catalog: self, is_complete: true, place });
            }
        };
        let prefix = zarr::prefix(name);
        for index in index.iter().map(Some).chain([None]) {
            for document in [zarr::V2, zarr::V3] {
                if let Some(text) = self.value(index, &format!("{prefix}{document}"))? {
                    let text = text.read_all()?;
                    let is_complete = zarr::checksum_in(&text).is_some();
                    let metadata = Metadata::parse(&text)
                        .map_err(|error| error.context(format_args!("{prefix}{document}")))?;
                    let place = Place::Zarr { prefix, index, tables: Mutex::default() };
                    return Ok(Stored { metadata, catalog: self, is_complete, place });
                }
            }
        }
        Err(missing())
    }

    fn value(&self, index: Option<&Index>, key: &str) -> Result<Option<Span>> {
        match index {
            None => self.folder.find(key),
            Some(index) => ocdbt::find(&self.folder, index, key),
        }
    }

    /// Whether this is a checkpoint from the time when Orbax left out chunks of zeros.
    fn omits_zeros(&self) -> bool {
        let read = || {
            let text = self.folder.find(TREE_METADATA).ok()??.read_all().ok()?;
            let document: Json = serde_json::from_slice(&text).ok()?;
            document.get("tree_metadata")?;
            Some(document["store_array_data_equal_to_fill_value"] != true)
        };
        *self.omits_zeros.get_or_init(|| read().unwrap_or(false))
    }
}

impl Stored<'_> {
    /// Hands a chunk to `read`, unless it is zeros that were left out on purpose. An error names
    /// the chunk and its file.
    pub fn decode(&self, at: &[usize], read: impl FnOnce(Decoder) -> Result<()>) -> Result<()> {
        let Metadata { chunk, dtype, zstd, .. } = &self.metadata;
        let decode = || {
            let Some(span) = self.chunk(at)? else { return Ok(()) };
            let len = (chunk.elements() * dtype.size()) as u64;
            let decoder = Decoder::new(span, zstd.is_some(), len)?;
            self.catalog.folder.io.compressed(zstd.filter(|_| decoder.is_compressed()));
            read(decoder)
        };
        decode().map_err(|error| error.context(format_args!("chunk {at:?} in {}", self.file(at))))
    }

    /// Whether a chunk is inside a node of the index, and so covered by the checksum of that.
    pub fn is_inline(&self, at: &[usize]) -> bool {
        let Place::Zarr { prefix, index: Some(index), .. } = &self.place else { return false };
        matches!(index.get(self.key(prefix, at).as_bytes()), Some(Value::Inline(_)))
    }

    /// The encoded bytes of a chunk.
    fn chunk(&self, at: &[usize]) -> Result<Option<Span>> {
        let Metadata { bundle, fills_with_zeros, .. } = &self.metadata;
        let found = match (&self.place, bundle) {
            (Place::Tensor(tensor), _) => {
                Some(self.catalog.folder.range(&tensor.file, tensor.offset, tensor.len)?)
            }
            (Place::Zarr { prefix, index, .. }, None) => {
                self.catalog.value(*index, &self.key(prefix, at))?
            }
            (Place::Zarr { prefix, index, tables }, Some(bundle)) => {
                let key = self.key(prefix, at);
                let Some(whole) = self.catalog.value(*index, &key)? else {
                    return self.left_out(*fills_with_zeros);
                };
                let known = tables.lock().get(&key).cloned();
                let table = known.map_or_else(|| table(&whole, bundle), Ok)?;
                tables.lock().insert(key, table.clone());
                let inner =
                    Vec::from_iter(at.iter().zip(bundle.chunks.iter()).map(|(at, n)| at % n));
                let entry = table[16 * grid::position(&inner, &bundle.chunks)..].as_chunks().0;
                match (u64::from_le_bytes(entry[0]), u64::from_le_bytes(entry[1])) {
                    (u64::MAX, u64::MAX) => None,
                    (offset, len) => Some(whole.slice(offset, len)?),
                }
            }
        };
        found.map_or_else(|| self.left_out(*fills_with_zeros), |span| Ok(Some(span)))
    }

    /// The key that holds a chunk, alone or in a bundle.
    fn key(&self, prefix: &str, at: &[usize]) -> String {
        let Metadata { keys, bundle, .. } = &self.metadata;
        let Some(Bundle { chunks, .. }) = bundle else { return keys.key(prefix, at) };
        keys.key(prefix, &Vec::from_iter(at.iter().zip(chunks.iter()).map(|(at, n)| at / n)))
    }

    /// The file that holds a chunk, or should.
    fn file(&self, at: &[usize]) -> String {
        match &self.place {
            Place::Tensor(tensor) => tensor.file.clone(),
            Place::Zarr { prefix, index: None, .. } => self.key(prefix, at),
            Place::Zarr { prefix, index: Some(index), .. } => {
                match index.get(self.key(prefix, at).as_bytes()) {
                    Some(Value::Range { file, .. }) => file.to_string(),
                    _ => ocdbt::MANIFEST.into(),
                }
            }
        }
    }

    fn left_out(&self, fills_with_zeros: bool) -> Result<Option<Span>> {
        let omits_zeros = || {
            matches!(self.catalog.source, Source::TensorStore { .. }) || self.catalog.omits_zeros()
        };
        match (!self.is_complete && omits_zeros(), fills_with_zeros) {
            (true, true) => Ok(None),
            (true, false) => Err(unsupported("a fill value other than zero")),
            (false, _) => Err(damaged("it is missing")),
        }
    }
}

/// The offset and length of each chunk in a bundle.
fn table(whole: &Span, bundle: &Bundle) -> Result<Arc<[u8]>> {
    let entries = 16 * bundle.chunks.elements();
    let len = entries as u64 + if bundle.checksum { 4 } else { 0 };
    let offset = if bundle.table_first { 0 } else { whole.len.saturating_sub(len) };
    let bytes = whole.slice(offset, len)?.read_all()?;
    let (table, checksum) = bytes.split_at(entries);
    match !bundle.checksum || checksum == crc32c::crc32c(table).to_le_bytes() {
        true => Ok(table.into()),
        false => Err(damaged("it is truncated or damaged: its table fails the checksum")),
    }
}
