//! TensorStore's OCDBT format: a manifest, and a B-tree from keys to ranges of files.
//!
//! We read the newest version of any tree, and write a tree of one leaf.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use byway_protocol::{Error, Result};

use crate::storage::{DOCUMENT_LIMIT, Folder, Span};
use crate::{damaged, unsupported};

pub const MANIFEST: &str = "manifest.ocdbt";

const MANIFEST_MAGIC: u32 = 0x0cdb_3a2a;
const NODE_MAGIC: u32 = 0x0cdb_20de;

// Orbax adds to our tree, and takes these settings for granted when it does.
const MAX_INLINE_BYTES: u64 = 1024;
const MAX_NODE_BYTES: u64 = 100_000_000;
const VERSION_ARITY_LOG2: u8 = 4;

pub type Index = BTreeMap<Vec<u8>, Value>;

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Inline(Bytes),
    Range { file: Arc<str>, offset: u64, len: u64 },
}

/// A data file, and the part of its path that the nodes in it pass on to their own files.
#[derive(Clone, Default)]
struct DataFile {
    base: String,
    path: Arc<str>,
}

/// A node that is yet to be read.
struct Link {
    file: DataFile,
    offset: u64,
    len: u64,
    height: u8,
    /// What all its keys start with, and leave out.
    prefix: Vec<u8>,
}

/// The index in a subfolder, if it has one. Its name is empty or ends in a slash.
pub fn read(folder: &Folder, subfolder: &str) -> Result<Option<Index>> {
    let key = format!("{subfolder}{MANIFEST}");
    let Some(manifest) = folder.find(&key)? else { return Ok(None) };
    let root = unframe(&manifest.read_all()?, MANIFEST_MAGIC).and_then(|m| root(&m, subfolder));
    let mut links = Vec::from_iter(root.map_err(|error| error.context(key))?);
    let mut index = Index::new();
    while let Some(link) = links.pop() {
        let bytes = folder.range(&link.file.path, link.offset, link.len)?.read_all()?;
        let children = unframe(&bytes, NODE_MAGIC).and_then(|body| node(&body, &link, &mut index));
        links.extend(children.map_err(|error| error.context(&link.file.path))?);
    }
    Ok(Some(index))
}

/// The value of a key in the folder's index.
pub fn find(folder: &Folder, index: &Index, key: &str) -> Result<Option<Span>> {
    match index.get(key.as_bytes()) {
        None => Ok(None),
        Some(Value::Inline(bytes)) => Ok(Some(Span::inline(bytes.clone()))),
        Some(Value::Range { file, offset, len }) => folder.range(file, *offset, *len).map(Some),
    }
}

/// The leaf that holds a whole index, which must not be empty.
pub fn encode_leaf(index: &Index) -> Vec<u8> {
    let ranges = || {
        index.values().filter_map(|value| match value {
            Value::Range { file, offset, .. } => Some((&**file, *offset)),
            Value::Inline(_) => None,
        })
    };
    let mut files: Vec<&str> = ranges().map(|range| range.0).collect();
    files.sort_unstable();
    files.dedup();
    let mut body = vec![0];
    put_files(&mut body, &files);
    put(&mut body, [index.len() as u64]);
    put(&mut body, index.keys().skip(1).map(|_| 0));
    put(&mut body, index.keys().map(|key| key.len() as u64));
    body.extend(index.keys().flatten());
    let len = |value: &Value| match value {
        Value::Inline(bytes) => bytes.len() as u64,
        Value::Range { len, .. } => *len,
    };
    put(&mut body, index.values().map(len));
    put(&mut body, index.values().map(|value| matches!(value, Value::Range { .. }).into()));
    put(&mut body, ranges().map(|range| files.partition_point(|&file| file < range.0) as u64));
    put(&mut body, ranges().map(|range| range.1));
    for value in index.values() {
        if let Value::Inline(bytes) = value {
            body.extend_from_slice(bytes);
        }
    }
    frame(&body, NODE_MAGIC)
}

/// The manifest of a tree whose leaf is the whole of `file`.
pub fn encode_manifest(index: &Index, id: u128, file: &str, len: u64) -> Vec<u8> {
    let (single_manifest, zstd, level) = (0, 1, 0i32);
    let mut body = id.to_le_bytes().to_vec();
    put(&mut body, [single_manifest, MAX_INLINE_BYTES, MAX_NODE_BYTES]);
    body.extend([VERSION_ARITY_LOG2, zstd]);
    body.extend(level.to_le_bytes());
    put_files(&mut body, &[file]);
    let stored = index.values().map(|value| match value {
        Value::Range { len, .. } => *len,
        Value::Inline(_) => 0,
    });
    let (versions, generation, height, file_id, offset) = (1, 1, 0, 0, 0);
    put(&mut body, [versions, generation, height, file_id, offset, len]);
    put(&mut body, [index.len() as u64, len, stored.fold(0, u64::saturating_add)]);
    body.extend((UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64).to_le_bytes());
    let older_versions = 0;
    put(&mut body, [older_versions]);
    frame(&body, MANIFEST_MAGIC)
}

fn put(body: &mut Vec<u8>, numbers: impl IntoIterator<Item = u64>) {
    for mut number in numbers {
        while number >= 0x80 {
            body.push(number as u8 | 0x80);
            number >>= 7;
        }
        body.push(number as u8);
    }
}

/// Shared prefixes are left for zstd to find.
fn put_files(body: &mut Vec<u8>, files: &[&str]) {
    put(body, [files.len() as u64]);
    put(body, files.iter().skip(1).map(|_| 0));
    put(body, files.iter().map(|file| file.len() as u64));
    put(body, files.iter().map(|_| 0));
    body.extend(files.iter().flat_map(|file| file.bytes()));
}

fn frame(body: &[u8], magic: u32) -> Vec<u8> {
    let body = zstd::bulk::compress(body, 1).expect("compressing into memory cannot fail");
    let (len, version, zstd) = (body.len() as u64 + 18, 0, 1);
    let mut bytes =
        [&magic.to_be_bytes()[..], &len.to_le_bytes(), &[version, zstd], &body].concat();
    bytes.extend(crc32c::crc32c(&bytes).to_le_bytes());
    bytes
}

fn unframe(bytes: &[u8], magic: u32) -> Result<Vec<u8>> {
    let (bytes, checksum) = bytes.split_last_chunk().ok_or_else(malformed)?;
    let mut cursor = Cursor(bytes);
    if crc32c::crc32c(bytes).to_le_bytes() != *checksum || cursor.take(4)? != magic.to_be_bytes() {
        return Err(malformed());
    }
    cursor.take(8)?;
    match (cursor.number()?, cursor.number()?) {
        (0, 0) => Ok(cursor.0.to_vec()),
        (0, 1) => {
            let mut body = Vec::new();
            let decoder = zstd::Decoder::with_buffer(cursor.0).map_err(|_| malformed())?;
            decoder.take(DOCUMENT_LIMIT).read_to_end(&mut body).map_err(|_| malformed())?;
            Ok(body)
        }
        _ => Err(unsupported("this version of OCDBT")),
    }
}

/// The root of a manifest's newest version, unless that is empty.
fn root(body: &[u8], subfolder: &str) -> Result<Option<Link>> {
    let mut cursor = Cursor(body);
    cursor.take(16)?;
    if cursor.number()? != 0 {
        return Err(unsupported("numbered OCDBT manifests"));
    }
    cursor.numbers(2)?;
    cursor.take(1)?;
    if cursor.number()? != 0 {
        cursor.take(4)?;
    }
    let files = cursor.files(subfolder)?;
    let count = cursor.number()?;
    cursor.numbers(count)?;
    let &height = cursor.take(count)?.last().ok_or_else(malformed)?;
    let mut newest = || cursor.numbers(count)?.pop().ok_or_else(malformed);
    let (file, offset, len) = (pick(&files, newest()?)?.clone(), newest()?, newest()?);
    Ok((offset != u64::MAX).then_some(Link { file, offset, len, height, prefix: Vec::new() }))
}

/// Adds a leaf's entries to the index, or gives an inner node's children.
fn node(body: &[u8], link: &Link, index: &mut Index) -> Result<Vec<Link>> {
    let mut cursor = Cursor(body);
    let (height, files, count) =
        (cursor.take(1)?[0], cursor.files(&link.file.base)?, cursor.number()?);
    if height != link.height || count == 0 {
        return Err(malformed());
    }
    let (shared, own) = (cursor.numbers(count - 1)?, cursor.numbers(count)?);
    if height > 0 {
        let common = cursor.numbers(count)?;
        let keys = cursor.strings(&shared, &own)?;
        let (ids, offsets) = (cursor.numbers(count)?, cursor.numbers(count)?);
        let lens = cursor.numbers(count)?;
        let child = |n: usize| {
            let common = keys[n].get(..common[n] as usize).ok_or_else(malformed)?;
            let (file, prefix) = (pick(&files, ids[n])?.clone(), [&link.prefix, common].concat());
            Ok(Link { file, offset: offsets[n], len: lens[n], height: height - 1, prefix })
        };
        return (0..keys.len()).map(child).collect();
    }
    let keys = cursor.strings(&shared, &own)?;
    let (lens, kinds) = (cursor.numbers(count)?, cursor.numbers(count)?);
    let outside = kinds.iter().filter(|&&kind| kind == 1).count() as u64;
    let mut ranges = cursor.numbers(outside)?.into_iter().zip(cursor.numbers(outside)?);
    for ((key, len), kind) in keys.iter().zip(lens).zip(kinds) {
        let value = match kind {
            0 => Value::Inline(Bytes::copy_from_slice(cursor.take(len)?)),
            1 => {
                let (id, offset) = ranges.next().ok_or_else(malformed)?;
                Value::Range { file: pick(&files, id)?.path.clone(), offset, len }
            }
            _ => return Err(malformed()),
        };
        if index.insert([&link.prefix[..], key].concat(), value).is_some() {
            return Err(malformed());
        }
    }
    Ok(Vec::new())
}

fn pick(files: &[DataFile], id: u64) -> Result<&DataFile> {
    files.get(id as usize).ok_or_else(malformed)
}

fn malformed() -> Error {
    damaged("the OCDBT index is damaged")
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        self.0.split_off(..count as usize).ok_or_else(malformed)
    }

    fn number(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.take(1)?[0];
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(malformed())
    }

    fn numbers(&mut self, count: u64) -> Result<Vec<u64>> {
        (0..count).map(|_| self.number()).collect()
    }

    /// Strings that each share a start with the one before, and then have bytes of their own.
    fn strings(&mut self, shared: &[u64], own: &[u64]) -> Result<Vec<Vec<u8>>> {
        let mut strings: Vec<Vec<u8>> = Vec::new();
        for (&shared, &own) in [0].iter().chain(shared).zip(own) {
            let before = strings.last().map_or(&[][..], Vec::as_slice);
            let start = before.get(..shared as usize).ok_or_else(malformed)?;
            strings.push([start, self.take(own)?].concat());
        }
        Ok(strings)
    }

    fn files(&mut self, inherited: &str) -> Result<Vec<DataFile>> {
        let count = self.number()?;
        let (shared, own) = (self.numbers(count.saturating_sub(1))?, self.numbers(count)?);
        let bases = self.numbers(count)?;
        let file = |(path, base): (Vec<u8>, u64)| {
            let path = String::from_utf8(path).map_err(|_| malformed())?;
            let base = path.get(..base as usize).ok_or_else(malformed)?;
            let (base, path) = (format!("{inherited}{base}"), format!("{inherited}{path}"));
            Ok(DataFile { base, path: path.into() })
        };
        self.strings(&shared, &own)?.into_iter().zip(bases).map(file).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;

    use super::*;

    fn any_index() -> impl Strategy<Value = Index> {
        let inline = vec(any::<u8>(), 0..9).prop_map(|bytes| Value::Inline(bytes.into()));
        let range = (0..3u8, any::<u64>(), any::<u64>()).prop_map(|(file, offset, len)| {
            Value::Range { file: format!("d/{file}").into(), offset, len }
        });
        btree_map(vec(any::<u8>(), 0..6), prop_oneof![inline, range], 1..12)
    }

    fn leaf(body: &[u8]) -> Result<Index> {
        let height = body[0];
        let link = Link { file: DataFile::default(), offset: 0, len: 0, height, prefix: vec![] };
        let mut index = Index::new();
        node(body, &link, &mut index).map(|_| index)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_index_reads_back(index in any_index()) {
            prop_assert_eq!(leaf(&unframe(&encode_leaf(&index), NODE_MAGIC)?)?, index);
        }

        #[test]
        fn a_changed_byte_is_noticed(index in any_index(), at: usize, flip in 1..=255u8) {
            let mut bytes = encode_leaf(&index);
            let at = at % bytes.len();
            bytes[at] ^= flip;
            prop_assert!(unframe(&bytes, NODE_MAGIC).is_err());
        }

        #[test]
        fn no_body_causes_a_panic(index in any_index(), changes in vec((0..200usize, 0..=255u8), 1..4)) {
            let manifest = unframe(&encode_manifest(&index, 1, "d/x", 9), MANIFEST_MAGIC)?;
            for mut body in [manifest, unframe(&encode_leaf(&index), NODE_MAGIC)?] {
                let len = body.len();
                changes.iter().for_each(|&(at, byte)| body[at % len] = byte);
                let _ = (root(&body, ""), leaf(&body));
            }
        }
    }
}
