//! Saves, restores and checks in a real folder, without a cluster.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use byway_array::{DType, Region, Shape};
use byway_checkpoint::{
    Format, HostArray, Io, Load, Source, Verdict, Wanted, Zarr, load, load_in_batches,
    save_host_arrays, verify,
};
use byway_protocol::Result;
use tempfile::TempDir;

const LEN: usize = 3000;

fn layouts() -> impl Iterator<Item = Zarr> {
    (0..8).map(|n| Zarr { ocdbt: n & 1 > 0, zarr3: n & 2 > 0, zstd: (n & 4 > 0).then_some(1) })
}

fn values(seed: u8) -> Vec<u8> {
    (0..LEN).map(|n| (n / 3) as u8 ^ seed).collect()
}

fn shape() -> Shape {
    Shape::new(vec![LEN]).unwrap()
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn save(folder: &Path, names: &[&str], seed: u8, format: &Format) -> Result<()> {
    let array = |name: &&str| HostArray {
        name: name.to_string(),
        dtype: DType::U8,
        shape: shape(),
        chunk_bytes: Some(LEN / 2),
        bytes: values(seed).into(),
    };
    save_host_arrays(text(folder), &Vec::from_iter(names.iter().map(array)), format, seed.into())
}

fn wanted(names: &[&str]) -> Load {
    let wanted = |name: &&str| Wanted {
        name: name.to_string(),
        dtype: DType::U8,
        shape: shape(),
        resize: false,
        shards: vec![Region::whole(&shape())],
    };
    Load { source: Source::Zarr, arrays: names.iter().map(wanted).collect() }
}

fn restore(folder: &Path, name: &str) -> Result<Vec<u8>> {
    Ok(load(text(folder), &wanted(&[name]), Arc::default())?[0][0].to_vec())
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut all: Vec<_> =
        paths.flat_map(|p| if p.is_dir() { files(&p) } else { vec![p] }).collect();
    all.sort();
    all
}

#[test]
fn whatever_fails_a_restore_fails_the_check_and_nothing_gives_other_values() {
    for zarr in layouts() {
        let folder = TempDir::new().unwrap();
        let (folder, mut random) = (folder.path(), fastrand::Rng::with_seed(1));
        save(folder, &["x"], 0, &Format::TensorStore(zarr)).unwrap();
        let is_intact = || {
            let findings = verify(text(folder)).unwrap();
            !findings.is_empty() && findings.iter().all(|f| matches!(f.verdict, Verdict::Intact))
        };
        assert!(is_intact());
        for file in files(folder) {
            let good = std::fs::read(&file).unwrap();
            for round in 0..30 {
                let (mut bad, at) = (good.clone(), random.usize(..good.len()));
                match round % 3 {
                    0 => bad[at] ^= 1 << random.u8(..8),
                    1 => bad[at..good.len().min(at + 64)].fill(0),
                    _ => bad.truncate(at),
                }
                std::fs::write(&file, bad).unwrap();
                match restore(folder, "x") {
                    Ok(restored) => assert!(restored == values(0), "{file:?} at {at}"),
                    Err(_) => assert!(!is_intact(), "{file:?} at {at}"),
                }
            }
            std::fs::write(&file, good).unwrap();
        }
    }
}

#[test]
fn a_save_over_an_array_is_refused_and_leaves_all_as_it_was() {
    for format in [Format::Any, Format::Zarr(Zarr { ocdbt: false, zarr3: true, zstd: None })] {
        let folder = TempDir::new().unwrap();
        save(folder.path(), &["x"], 0, &format).unwrap();
        let visible = || {
            let is_staged = |file: &PathBuf| text(file).contains("/.byway-");
            Vec::from_iter(files(folder.path()).into_iter().filter(|file| !is_staged(file)))
        };
        let before = visible();
        let error = save(folder.path(), &["w", "x", "y"], 1, &format).unwrap_err();
        assert!(error.message.contains("is already there"), "{error}");
        assert_eq!(visible(), before);
        assert!(restore(folder.path(), "x").unwrap() == values(0));
    }
}

#[test]
fn no_more_than_two_batches_are_in_memory() {
    let (folder, names) = (TempDir::new().unwrap(), ["a", "b", "c", "d", "e", "f", "g", "h", "i"]);
    save(folder.path(), &names, 0, &Format::Any).unwrap();
    let (io, taken) = (Arc::new(Io::default()), AtomicUsize::new(0));
    let take = |_, shards: Vec<bytes::Bytes>| {
        assert!(shards[0] == values(0));
        let read = io.requested_bytes() as usize / LEN;
        assert!(read <= taken.fetch_add(1, Relaxed) + 4, "{read} arrays have been read");
        Ok(())
    };
    load_in_batches(text(folder.path()), &wanted(&names), io.clone(), 2 * LEN, take).unwrap();
    assert_eq!(taken.into_inner(), names.len());
}
