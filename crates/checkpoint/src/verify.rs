//! Reads everything at a location and says what is damaged. It needs no cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use byway_protocol::{Code, Error, Result};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::ocdbt::{self, MANIFEST};
use crate::storage::Folder;
use crate::stored::{Catalog, Stored, TREE_METADATA};
use crate::{Source, damaged, grid, model, safetensors, zarr};

/// The SHA-256 of each file that Orbax itself wrote. `_patches/orbax_checksums.py` writes it.
const CHECKSUMS: &str = "_BYWAY_CHECKSUMS";

/// In the name of a folder that Orbax has not committed.
const UNFINISHED: &str = ".orbax-checkpoint-tmp";

/// In a bucket, Orbax writes the first file when it begins a save and the second to commit it.
const BEGUN: &str = "_CHECKPOINT_METADATA";
const COMMITTED: &str = "commit_success.txt";

/// What became of one array, or of one file of metadata.
#[derive(Debug)]
pub struct Finding {
    /// Its path below the location.
    pub path: String,
    /// Whether it is an array.
    pub is_array: bool,
    /// What reading it showed.
    pub verdict: Verdict,
}

/// In the order of how much they matter.
#[derive(Debug)]
pub enum Verdict {
    /// All of it matches its checksums.
    Intact,
    /// It can be read, but a changed bit could go unnoticed.
    NoChecksums,
    /// It was not read, for this reason.
    Skipped(String),
    /// It cannot be read, or does not match its checksums.
    Damaged(Error),
}

/// Checks each checkpoint, zarr array and safetensors model at or below a location. Blocks.
pub fn verify(location: &str) -> Result<Vec<Finding>> {
    let listed = Folder::open(location, false, Arc::default()).and_then(|f| f.list(true));
    let files = match listed {
        Ok(files) if !files.is_empty() => files,
        // It may be a single file.
        listed => {
            return match safetensors::open(location, Arc::default()) {
                Ok((_, tensors)) => Ok(tensors.keys().map(|name| unchecked("", name)).collect()),
                Err(error) if model::is_file(location) => Err(error),
                Err(_) if !location.contains("://") && !std::path::Path::new(location).exists() => {
                    Err(damaged("there is no such folder or file"))
                }
                Err(_) => listed.map(|_| Vec::new()),
            };
        }
    };
    let mut files = Vec::from_iter(files.iter().map(String::as_str));
    let unfinished = unfinished(location, &files);
    files.retain(|file| !unfinished.iter().any(|folder| file.starts_with(folder)));
    let mut findings = Vec::new();
    let inside = |folder: &str| format!("{}/{folder}", location.trim_end_matches('/'));
    for (root, files) in by_checkpoint(&files) {
        match checkpoint(&inside(root), &files) {
            Ok(found) => findings.extend(
                found.into_iter().map(|f| Finding { path: format!("{root}{}", f.path), ..f }),
            ),
            Err(error) => findings.push(file(root, Err(error))),
        }
    }
    for step in files.iter().map(|file| split(file)).filter(|(_, name)| *name == BEGUN) {
        findings.extend(items(&inside(step.0), step.0, &files));
    }
    // A set, since a tensor is found through its own file and through an index.
    let mut tensors = BTreeSet::new();
    for &path in files.iter().filter(|path| model::is_file(path)) {
        match safetensors::open(&inside(path), Arc::default()) {
            Ok((_, all)) => tensors.extend(
                all.into_iter().map(|(name, t)| (format!("{}{}/", split(path).0, t.file), name)),
            ),
            Err(error) => findings.push(file(path, Err(error))),
        }
    }
    findings.extend(tensors.iter().map(|(file, name)| unchecked(file, name)));
    findings.extend(unfinished.into_iter().map(|path| Finding {
        path: path.into(),
        is_array: false,
        verdict: Verdict::Skipped("its save has not finished".into()),
    }));
    Ok(findings)
}

/// The folders of the saves that Orbax has not committed. `files` are in order.
fn unfinished<'a>(location: &str, files: &[&'a str]) -> BTreeSet<&'a str> {
    let is_bucket = ["s3://", "gs://"].iter().any(|scheme| location.starts_with(scheme));
    let has = |key: String| files.binary_search(&key.as_str()).is_ok();
    let folder = |file: &&'a str| match (file.find(UNFINISHED), split(file)) {
        (Some(at), _) => Some(&file[..at + UNFINISHED.len()]),
        (None, (folder, BEGUN)) if is_bucket && !has(format!("{folder}{COMMITTED}")) => {
            Some(folder)
        }
        _ => None,
    };
    files.iter().filter_map(folder).collect()
}

/// The folder of each Orbax item, OCDBT database or lone array, with the files below it.
fn by_checkpoint<'a>(files: &[&'a str]) -> BTreeMap<&'a str, Vec<&'a str>> {
    let marks = [TREE_METADATA, CHECKSUMS, MANIFEST, zarr::V2, zarr::V3];
    let marked = files.iter().map(|file| split(file)).filter(|(_, name)| marks.contains(name));
    let marked: BTreeSet<_> = marked.map(|(folder, _)| folder).collect();
    let mut checkpoints: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for file in files {
        let ends = [0].into_iter().chain(file.match_indices('/').map(|(at, _)| at + 1));
        if let Some(root) = ends.map(|end| &file[..end]).find(|folder| marked.contains(folder)) {
            checkpoints.entry(root).or_default().push(&file[root.len()..]);
        }
    }
    checkpoints
}

/// Checks that a step has the items that it lists, and that those in JSON can be read.
fn items(location: &str, step: &str, files: &[&str]) -> Vec<Finding> {
    #[derive(Deserialize)]
    struct Step {
        item_handlers: BTreeMap<String, Option<String>>,
    }
    let Ok(folder) = Folder::open(location, false, Arc::default()) else { return Vec::new() };
    // A step with a single, unnamed item has no such table.
    let Ok(Step { item_handlers }) = read(&folder, BEGUN).and_then(|text| parse(&text)) else {
        return Vec::new();
    };
    let mut findings = Vec::new();
    for (item, handler) in item_handlers {
        let prefix = format!("{step}{item}/");
        let own = files.iter().filter(|path| path.starts_with(&prefix));
        let own = Vec::from_iter(own.filter(|path| split(path).1 != COMMITTED));
        let handler = handler.unwrap_or_default();
        let is_json = handler.ends_with("JsonCheckpointHandler");
        // A handler of the user's own may have nothing to write.
        if own.is_empty() && handler.starts_with("orbax.") {
            findings.push(file(&prefix, Err(damaged("its files are missing"))));
        }
        for path in own.into_iter().filter(|_| is_json) {
            let text = read(&folder, &path[step.len()..]);
            // Python writes NaN and Infinity, which are not JSON.
            let text = text.map(|text| String::from_utf8_lossy(&text).replace("NaN", "0"));
            let parsed = text.and_then(|text| parse(text.replace("Infinity", "0").as_bytes()));
            findings.push(file(path, parsed.map(|_: serde::de::IgnoredAny| ())));
        }
    }
    findings
}

fn checkpoint(location: &str, files: &[&str]) -> Result<Vec<Finding>> {
    let is_orbax = files.contains(&TREE_METADATA) || files.contains(&CHECKSUMS);
    let source = match is_orbax {
        true => Source::Zarr,
        false => Source::TensorStore { ocdbt: files.contains(&MANIFEST) },
    };
    let catalog = Catalog::open(location, source, Arc::default())?;
    let folder = &catalog.folder;
    let mut findings = Vec::new();
    let keys = catalog.indexed_keys().chain(files.iter().copied());
    let documents = keys.map(split).filter(|(_, name)| [zarr::V2, zarr::V3].contains(name));
    // Below the metadata of zarr 3 there may be a key that only serves Orbax's check of zarr 2.
    let names = documents.map(|(prefix, _)| prefix.strip_suffix('/').unwrap_or(prefix));
    let mut names: BTreeSet<String> =
        names.filter(|name| split(name).1 != zarr::V3).map(String::from).collect();
    if is_orbax {
        match leaves(folder) {
            Ok(leaves) => names.extend(leaves),
            Err(error) => findings.push(file(TREE_METADATA, Err(error))),
        }
        let is_lost = !findings.is_empty();
        let documents = documents_of_orbax(folder).into_iter();
        findings.extend(documents.filter(|found| !(is_lost && found.path == TREE_METADATA)));
    }
    for &path in files.iter().filter(|&&path| path != MANIFEST && split(path).1 == MANIFEST) {
        findings.push(file(path, ocdbt::read(folder, split(path).0).map(drop)));
    }
    findings.extend(arrays(&catalog, names)?);
    Ok(findings)
}

fn arrays(catalog: &Catalog, names: BTreeSet<String>) -> Result<Vec<Finding>> {
    let (io, threads) = (&catalog.folder.io, catalog.folder.tuning.readers);
    let opened = io.map(threads, &names, |name| Ok(catalog.array(name)))?;
    let verdict =
        |opened: &Result<_>| Mutex::new(judge(opened.as_ref().map(drop).map_err(Error::clone)));
    let verdicts: Vec<_> = opened.iter().map(verdict).collect();
    let arrays = opened.iter().zip(&verdicts).filter_map(|(a, v)| Some((a.as_ref().ok()?, v)));
    let jobs = arrays.flat_map(|(array, verdict)| {
        let count = grid::counts(&array.metadata.shape, &array.metadata.chunk).elements();
        (0..threads.min(count)).map(move |first| (array, verdict, (first..count).step_by(threads)))
    });
    io.map(threads, jobs, |(array, verdict, chunks)| {
        for number in chunks {
            let found = chunk(array, number);
            match (&mut *verdict.lock(), found) {
                (Verdict::Damaged(_), _) => break,
                (_, Verdict::Intact) => {}
                (verdict, worse) => *verdict = worse,
            }
        }
        Ok(())
    })?;
    let finding = |(path, verdict): (_, Mutex<_>)| Finding {
        path,
        is_array: true,
        verdict: verdict.into_inner(),
    };
    Ok(names.into_iter().zip(verdicts).map(finding).collect())
}

fn chunk(array: &Stored<'_>, number: usize) -> Verdict {
    let at = grid::index(number, &grid::counts(&array.metadata.shape, &array.metadata.chunk));
    let mut has_checksum = true;
    let read = array.decode(&at, |decoder| {
        has_checksum = decoder.has_checksum || array.is_inline(&at);
        decoder.check()
    });
    if read.is_ok() && !has_checksum { Verdict::NoChecksums } else { judge(read) }
}

/// The names of the arrays that Orbax will look for.
fn leaves(folder: &Folder) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Tree {
        tree_metadata: BTreeMap<String, Leaf>,
    }
    #[derive(Deserialize)]
    struct Leaf {
        key_metadata: Vec<Key>,
        value_metadata: Kind,
    }
    #[derive(Deserialize)]
    struct Key {
        key: String,
    }
    #[derive(Deserialize)]
    struct Kind {
        value_type: String,
        skip_deserialize: bool,
    }
    let is_array = |Leaf { value_metadata: kind, .. }: &Leaf| {
        !kind.skip_deserialize && ["jax.Array", "np.ndarray", "scalar"].contains(&&*kind.value_type)
    };
    let name = |leaf: Leaf| Vec::from_iter(leaf.key_metadata.into_iter().map(|k| k.key)).join(".");
    let Tree { tree_metadata } = parse(&read(folder, TREE_METADATA)?)?;
    Ok(tree_metadata.into_values().filter(is_array).map(name).collect())
}

fn documents_of_orbax(folder: &Folder) -> Vec<Finding> {
    #[derive(Deserialize)]
    struct Checksums {
        sha256: BTreeMap<String, String>,
    }
    let check = |key: &str, expected: &str| {
        // Users delete it to restore on other devices.
        if key == "_sharding" && folder.find(key)?.is_none() {
            return Ok(());
        }
        let digest = ring::digest::digest(&ring::digest::SHA256, &read(folder, key)?);
        match digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>() {
            found if found == expected => Ok(()),
            _ => Err(damaged(format!("it does not match its checksum in {CHECKSUMS}"))),
        }
    };
    let listed = folder.find(CHECKSUMS).transpose().map(|span| parse(&span?.read_all()?));
    match listed {
        None => vec![Finding { verdict: Verdict::NoChecksums, ..file(TREE_METADATA, Ok(())) }],
        Some(Err(error)) => vec![file(CHECKSUMS, Err(error))],
        Some(Ok(Checksums { sha256 })) => {
            sha256.iter().map(|(key, expected)| file(key, check(key, expected))).collect()
        }
    }
}

fn read(folder: &Folder, key: &str) -> Result<Vec<u8>> {
    folder.find(key)?.ok_or_else(|| damaged("it is missing"))?.read_all()
}

fn parse<T: for<'de> Deserialize<'de>>(text: &[u8]) -> Result<T> {
    serde_json::from_slice(text).map_err(|error| damaged(format!("it is malformed: {error}")))
}

fn judge(outcome: Result<()>) -> Verdict {
    match outcome {
        Ok(()) => Verdict::Intact,
        Err(error) if error.code == Code::Unimplemented => Verdict::Skipped(error.to_string()),
        Err(error) => Verdict::Damaged(error),
    }
}

fn file(path: &str, outcome: Result<()>) -> Finding {
    Finding { path: path.into(), is_array: false, verdict: judge(outcome) }
}

fn unchecked(file: &str, tensor: &str) -> Finding {
    Finding { path: format!("{file}{tensor}"), is_array: true, verdict: Verdict::NoChecksums }
}

/// The folder, with its slash, and the name.
fn split(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |at| at + 1))
}
