//! The metadata of zarr arrays, versions 2 and 3, with TensorStore's names for the dtypes.

use std::ops::Range;

use byway_array::{DType, Shape};
use byway_protocol::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{damaged, unsupported};

pub const V2: &str = ".zarray";
pub const V3: &str = "zarr.json";

/// Metadata that is a file of its own has this member: the CRC-32C of the file as it would be with
/// [`BLANK`] for a value. Other readers of zarr ignore it.
const CHECKSUM: &str = "byway_crc32c";
const BLANK: &str = "00000000";

/// How an array is stored.
#[derive(Debug, Clone, PartialEq)]
pub struct Metadata {
    pub dtype: DType,
    pub shape: Shape,
    /// What is compressed as one. Its dimensions are not zero.
    pub chunk: Shape,
    pub zstd: Option<i32>,
    pub keys: Keys,
    /// Set if each key holds several chunks and a table of them.
    pub bundle: Option<Bundle>,
    /// Whether the value that stands for a chunk that was left out has no bit set.
    pub fills_with_zeros: bool,
}

/// How an index becomes a key.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Keys {
    marked: bool,
    separator: char,
}

/// Zarr's `sharding_indexed`, under a name that is not taken here.
#[derive(Debug, Clone, PartialEq)]
pub struct Bundle {
    /// The number of chunks along each axis.
    pub chunks: Shape,
    pub table_first: bool,
    pub checksum: bool,
}

#[derive(Deserialize)]
struct Codec {
    name: String,
    #[serde(default)]
    configuration: Value,
}

/// What all keys of an array start with.
pub fn prefix(name: &str) -> String {
    if name.is_empty() || name.ends_with('/') { name.into() } else { format!("{name}/") }
}

/// The text of a document, with a checksum of itself.
pub fn with_checksum(mut document: Value) -> String {
    let place =
        if document["zarr_format"] == 2 { &mut document } else { &mut document["attributes"] };
    place[CHECKSUM] = BLANK.into();
    let mut text = document.to_string();
    let at = checksum_in(text.as_bytes()).expect("it has just been added");
    text.replace_range(at, &checksum(text.as_bytes()));
    text
}

/// Where the digits of a document's checksum are, if it has one.
pub fn checksum_in(text: &[u8]) -> Option<Range<usize>> {
    let name = format!("\"{CHECKSUM}\":\"");
    let mut members = text.windows(name.len() + BLANK.len());
    let start = members.position(|member| member.starts_with(name.as_bytes()))? + name.len();
    Some(start..start + BLANK.len())
}

fn checksum(text: &[u8]) -> String {
    format!("{:08x}", crc32c::crc32c(text))
}

impl Keys {
    pub const V2: Self = Self { marked: false, separator: '.' };
    pub const V3: Self = Self { marked: true, separator: '/' };

    pub fn key(self, prefix: &str, index: &[usize]) -> String {
        let mark = self.marked.then(|| "c".to_owned());
        let parts: Vec<_> = mark.into_iter().chain(index.iter().map(usize::to_string)).collect();
        match parts.is_empty() {
            true => format!("{prefix}0"),
            false => format!("{prefix}{}", parts.join(&self.separator.to_string())),
        }
    }
}

impl Metadata {
    /// Reads either version.
    pub fn parse(text: &[u8]) -> Result<Self> {
        // This comes first, or damage could pass for a codec that is not supported.
        if let Some(at) = checksum_in(text) {
            let blank = [&text[..at.start], BLANK.as_bytes(), &text[at.end..]].concat();
            if text[at] != *checksum(&blank).as_bytes() {
                return Err(damaged("its metadata is damaged: its checksum does not match"));
            }
        }
        let document: Value = serde_json::from_slice(text)
            .map_err(|error| damaged(format!("its metadata is not JSON: {error}")))?;
        let metadata = match document["zarr_format"].as_u64() {
            Some(2) => Self::parse_v2(&document),
            Some(3) => Self::parse_v3(&document),
            _ => Err(damaged("its metadata is not that of zarr 2 or 3")),
        }?;
        let Self { shape, chunk, .. } = &metadata;
        match chunk.len() == shape.len() && chunk.elements() > 0 {
            true => Ok(metadata),
            false => Err(damaged(format!("chunks of {chunk:?} do not fit its shape {shape:?}"))),
        }
    }

    pub fn to_v2(&self) -> Value {
        json!({
            "zarr_format": 2,
            "shape": self.shape,
            "chunks": self.chunk,
            "dtype": v2_name(self.dtype),
            "compressor": self.zstd.map(|level| json!({"id": "zstd", "level": level})),
            "dimension_separator": ".",
            "fill_value": null,
            "filters": null,
            "order": "C",
        })
    }

    pub fn to_v3(&self) -> Value {
        let bytes = json!({"name": "bytes", "configuration": {"endian": "little"}});
        let zstd =
            |level| json!({"name": "zstd", "configuration": {"level": level, "checksum": true}});
        json!({
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype.name(),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.chunk}},
            "chunk_key_encoding": {"name": if self.keys.marked { "default" } else { "v2" }},
            "codecs": Vec::from_iter([bytes].into_iter().chain(self.zstd.map(zstd))),
            "fill_value": zero(self.dtype),
        })
    }

    fn parse_v2(document: &Value) -> Result<Self> {
        let compressor = &document["compressor"];
        if !compressor.is_null() && compressor["id"] != "zstd" {
            return Err(unsupported(format_args!("the compressor {}", compressor["id"])));
        }
        if document["order"] != "C" || document["filters"].get(0).is_some() {
            return Err(unsupported("filters or column-major order"));
        }
        let dtype = dtype(&document["dtype"], v2_name)?;
        let separator = if document["dimension_separator"] == "/" { '/' } else { '.' };
        Ok(Self {
            dtype,
            shape: field(document, "shape")?,
            chunk: field(document, "chunks")?,
            zstd: (!compressor.is_null()).then(|| level(compressor)),
            keys: Keys { marked: false, separator },
            bundle: None,
            fills_with_zeros: is_zero(&document["fill_value"], dtype),
        })
    }

    fn parse_v3(document: &Value) -> Result<Self> {
        let mut chunk: Shape = field(&document["chunk_grid"]["configuration"], "chunk_shape")?;
        let mut codecs: Vec<Codec> = field(document, "codecs")?;
        let mut bundle = None;
        if let [Codec { name, configuration }] = &codecs[..]
            && name == "sharding_indexed"
        {
            let outer = std::mem::replace(&mut chunk, field(configuration, "chunk_shape")?);
            bundle = Some(Bundle::parse(configuration, &outer, &chunk)?);
            codecs = field(configuration, "codecs")?;
        }
        let zstd = after_bytes(&codecs, "zstd")?.map(level);
        let encoding = &document["chunk_key_encoding"];
        let mut keys = if encoding["name"] == "v2" { Keys::V2 } else { Keys::V3 };
        match encoding["configuration"]["separator"].as_str() {
            Some(".") => keys.separator = '.',
            Some("/") => keys.separator = '/',
            _ => {}
        }
        let dtype = dtype(&document["data_type"], |dtype| dtype.name().into())?;
        let fills_with_zeros = is_zero(&document["fill_value"], dtype);
        Ok(Self {
            dtype,
            shape: field(document, "shape")?,
            chunk,
            zstd,
            keys,
            bundle,
            fills_with_zeros,
        })
    }
}

impl Bundle {
    fn parse(configuration: &Value, outer: &Shape, chunk: &Shape) -> Result<Self> {
        let axes = || outer.iter().zip(chunk.iter());
        let divides = axes().all(|(&outer, &inner)| outer > 0 && outer.is_multiple_of(inner));
        if outer.len() != chunk.len() || !divides {
            return Err(damaged(format!("inner chunks of {chunk:?} do not divide {outer:?}")));
        }
        let codecs: Vec<Codec> = field(configuration, "index_codecs")?;
        Ok(Self {
            chunks: Shape::new(axes().map(|(outer, inner)| outer / inner).collect())?,
            table_first: configuration["index_location"] == "start",
            checksum: after_bytes(&codecs, "crc32c")?.is_some(),
        })
    }
}

/// The settings of `name`, in a chain of little-endian bytes and at most that codec.
fn after_bytes<'a>(codecs: &'a [Codec], name: &str) -> Result<Option<&'a Value>> {
    let is_plain = |codec: &Codec| codec.name == "bytes" && codec.configuration["endian"] != "big";
    match codecs {
        [bytes] if is_plain(bytes) => Ok(None),
        [bytes, last] if is_plain(bytes) && last.name == name => Ok(Some(&last.configuration)),
        _ => {
            let names: Vec<_> = codecs.iter().map(|codec| &codec.name).collect();
            Err(unsupported(format_args!("the codecs {names:?}")))
        }
    }
}

fn field<T: DeserializeOwned>(object: &Value, name: &str) -> Result<T> {
    T::deserialize(&object[name]).map_err(|e| damaged(format!("bad {name} in its metadata: {e}")))
}

fn level(settings: &Value) -> i32 {
    settings["level"].as_i64().unwrap_or(1) as i32
}

fn dtype(name: &Value, name_of: fn(DType) -> String) -> Result<DType> {
    let known = DType::ALL.iter().find(|&&dtype| dtype.size() > 0 && *name == name_of(dtype));
    known.copied().ok_or_else(|| unsupported(format_args!("the dtype {name}")))
}

fn v2_name(dtype: DType) -> String {
    use DType::*;
    let letter = match dtype {
        Bool => 'b',
        S8 | S16 | S32 | S64 => 'i',
        U8 | U16 | U32 | U64 => 'u',
        F16 | F32 | F64 => 'f',
        C64 | C128 => 'c',
        _ => return dtype.name().into(),
    };
    format!("{}{letter}{}", if dtype.size() == 1 { '|' } else { '<' }, dtype.size())
}

/// The value with no bit set.
fn zero(dtype: DType) -> Value {
    match dtype {
        DType::Bool => json!(false),
        DType::C64 | DType::C128 => json!([0.0, 0.0]),
        DType::F8E8M0FNU => json!(0.5f64.powi(127)),
        _ => json!(0),
    }
}

fn is_zero(fill: &Value, dtype: DType) -> bool {
    fill.is_null() || *fill == zero(dtype) || fill.as_f64().is_some_and(|fill| fill.to_bits() == 0)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn any_metadata() -> impl Strategy<Value = Metadata> {
        let dtypes = Vec::from_iter(DType::ALL.iter().copied().filter(|dtype| dtype.size() > 0));
        let (axes, zstd) = (vec((0..9usize, 1..9usize), 0..4), proptest::option::of(1..9));
        (proptest::sample::select(dtypes), axes, zstd).prop_map(|(dtype, axes, zstd)| {
            let (shape, chunk) = axes.into_iter().unzip();
            let (shape, chunk) = (Shape::new(shape).unwrap(), Shape::new(chunk).unwrap());
            Metadata {
                dtype,
                shape,
                chunk,
                zstd,
                keys: Keys::V2,
                bundle: None,
                fills_with_zeros: true,
            }
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn both_versions_read_back(metadata in any_metadata()) {
            for document in [metadata.to_v2(), metadata.to_v3()] {
                let read = Metadata::parse(document.to_string().as_bytes())?;
                prop_assert_eq!(&Metadata { fills_with_zeros: true, ..read }, &metadata);
            }
        }

        #[test]
        fn a_flipped_bit_never_changes_metadata_with_a_checksum(metadata in any_metadata(), bit: usize) {
            for document in [metadata.to_v2(), metadata.to_v3()] {
                let mut text = with_checksum(document).into_bytes();
                let (good, bit) = (Metadata::parse(&text)?, bit % (text.len() * 8));
                text[bit / 8] ^= 1 << (bit % 8);
                match Metadata::parse(&text) {
                    Ok(read) => prop_assert_eq!(read, good),
                    Err(error) => prop_assert_eq!(error.code, byway_protocol::Code::FailedPrecondition),
                }
            }
        }

        #[test]
        fn changed_metadata_is_refused_or_has_chunks(metadata in any_metadata(), at: usize, digit in b'0'..=b'9') {
            for document in [metadata.to_v2(), metadata.to_v3()] {
                let mut text = document.to_string().into_bytes();
                let at = at % text.len();
                text[at] = digit;
                if let Ok(read) = Metadata::parse(&text) {
                    prop_assert!(read.chunk.elements() > 0 && read.chunk.len() == read.shape.len());
                }
            }
        }
    }
}
