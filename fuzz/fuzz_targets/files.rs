//! The files that users hand to byway: checkpoints, safetensors, calibration statistics and traces.
//!
//! The first byte picks the format. In a checkpoint, a line of two dashes parts the metadata from the
//! data. Lengths and checksums are added here, since chance would never get them right.
#![no_main]

use std::sync::{Arc, LazyLock};

use byway_array::{DType, Region, Shape};
use byway_calibration::{Method, Statistics};
use byway_checkpoint::{Load, Source, Wanted};
use byway_profile::{Clock, Process};
use tempfile::TempDir;

const PARTING: &[u8] = b"\n--\n";
const MANIFEST_MAGIC: u32 = 0x0cdb_3a2a;
const NODE_MAGIC: u32 = 0x0cdb_20de;

static ROOT: LazyLock<TempDir> = LazyLock::new(|| TempDir::with_prefix("byway-fuzz").unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((choice, bytes)) = data.split_first() else { return };
    let at = bytes.windows(PARTING.len()).position(|window| window == PARTING);
    let (head, rest) =
        at.map_or((bytes, &[][..]), |at| (&bytes[..at], &bytes[at + PARTING.len()..]));
    match choice.wrapping_sub(b'0') % 10 {
        0 => load(Source::Zarr, &[(".zarray", head), ("0", rest), ("c/0", rest)]),
        1 => load(Source::Safetensors, &[("model.safetensors", &safetensors(head, rest))]),
        2 => {
            let part =
                safetensors(br#"{"":{"dtype":"F32","shape":[4],"data_offsets":[0,16]}}"#, rest);
            load(Source::Safetensors, &[("model.safetensors.index.json", head), ("part", &part)]);
        }
        3 => ocdbt(head, &frame(NODE_MAGIC, rest)),
        4 => {
            let node = frame(NODE_MAGIC, bytes);
            ocdbt(&manifest(bytes.first().copied().unwrap_or(0), node.len()), &node);
        }
        5 => statistics(bytes),
        6 => {
            let process = Process { name: "worker".into(), clock: Clock::default() };
            let _ = byway_profile::compose(&process, bytes.to_vec().into(), Vec::new(), &[]);
        }
        8 => frames(head, rest),
        9 => verify(&[("_METADATA", head), ("_BYWAY_CHECKSUMS", rest)]),
        _ => drop(byway_profile::Options::from_json(bytes).map(|options| options.limit())),
    }
});

/// Reads the nameless array of a folder with these files as four floats.
fn load(source: Source, files: &[(&str, &[u8])]) {
    let folder = folder(files);
    let shape = Shape::new(vec![4]).unwrap();
    let shards = vec![Region::whole(&shape)];
    let wanted = Wanted { name: String::new(), dtype: DType::F32, shape, resize: true, shards };
    let load = Load { source, arrays: vec![wanted] };
    if let Ok(arrays) =
        byway_checkpoint::load(folder.path().to_str().unwrap(), &load, Arc::default())
    {
        assert_eq!(arrays[0][0].len(), 16);
    }
}

fn verify(files: &[(&str, &[u8])]) {
    let _ = byway_checkpoint::verify(folder(files).path().to_str().unwrap());
}

fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new_in(&*ROOT).unwrap();
    std::fs::create_dir(folder.path().join("c")).unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

/// Two chunks of eight bytes, the first of them behind the header of a frame of raw blocks.
fn frames(first: &[u8], second: &[u8]) {
    let metadata = br#"{"zarr_format":2,"shape":[4],"chunks":[2],"dtype":"<f4","order":"C",
        "compressor":{"id":"zstd"}}"#;
    let first = [&[0x28, 0xb5, 0x2f, 0xfd, 0xc4, 0x38][..], &8u64.to_le_bytes(), first].concat();
    let files = [(".zarray", &metadata[..]), ("0", &first), ("1", second)];
    load(Source::Zarr, &files);
    verify(&files);
}

fn safetensors(header: &[u8], data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, data].concat()
}

fn ocdbt(manifest: &[u8], node: &[u8]) {
    load(Source::Zarr, &[("manifest.ocdbt", &frame(MANIFEST_MAGIC, manifest)), ("d", node)]);
}

/// A manifest whose one version has its root in all of the file `d`.
fn manifest(height: u8, len: usize) -> Vec<u8> {
    let (settings, files) = ([0; 21], [1, 1, 0, b'd']);
    let mut body = [&settings[..], &files, &[1, 1, height, 0, 0]].concat();
    prost::encoding::encode_varint(len as u64, &mut body);
    body
}

fn frame(magic: u32, body: &[u8]) -> Vec<u8> {
    let len = body.len() as u64 + 18;
    let mut bytes = [&magic.to_be_bytes()[..], &len.to_le_bytes(), &[0, 0], body].concat();
    bytes.extend(crc32c::crc32c(&bytes).to_le_bytes());
    bytes
}

fn statistics(bytes: &[u8]) {
    let Ok(statistics) = Statistics::decode(bytes) else { return };
    let options = byway_calibration::Options {
        min_percentile: 1.0,
        max_percentile: 99.0,
        num_bits: 2,
        symmetric: false,
    };
    for (name, summary) in &statistics.0 {
        // The searches take time that grows faster than the number of bins.
        if summary.histogram.as_ref().is_none_or(|histogram| histogram.counts.len() <= 64) {
            Method::ALL
                .into_iter()
                .for_each(|method| drop(statistics.range(name, method, &options)));
        }
    }
    statistics.encode();
}
