//! Compiled programs on disk, shared by all of a user's clusters.
//!
//! Each file is named by its program's digest and starts with a hash of the rest. A file that is
//! damaged or cannot be written costs a compilation and nothing else.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use bytes::Bytes;

/// The least recently used programs are removed when the folder holds more than this.
const DISK_BYTES: u64 = 2 << 30;

const EXTENSION: &str = "program";

pub struct DiskCache {
    dir: PathBuf,
    limit: u64,
    /// The bytes written since the folder was last measured.
    unmeasured: AtomicU64,
    complained: Once,
}

impl DiskCache {
    pub fn new(dir: PathBuf) -> Self {
        Self::with_limit(dir, DISK_BYTES)
    }

    fn with_limit(dir: PathBuf, limit: u64) -> Self {
        Self { dir, limit, unmeasured: limit.into(), complained: Once::new() }
    }

    pub fn read(&self, digest: &[u8; 32]) -> Option<Bytes> {
        let path = self.path(digest);
        let contents = Bytes::from(fs::read(&path).ok()?);
        let (hash, code) = contents.split_first_chunk()?;
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        (blake3::keyed_hash(digest, code) == *hash).then(|| contents.slice_ref(code))
    }

    pub fn write(&self, digest: &[u8; 32], code: &[u8]) {
        if let Err(error) = self.try_write(digest, code) {
            let dir = self.dir.display();
            self.complained.call_once(|| tracing::warn!("cannot cache programs in {dir}: {error}"));
        }
    }

    fn try_write(&self, digest: &[u8; 32], code: &[u8]) -> io::Result<()> {
        // Whoever can write here can run code on the workers.
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        let mut file =
            tempfile::Builder::new().suffix(&format!(".{EXTENSION}")).tempfile_in(&self.dir)?;
        file.write_all(blake3::keyed_hash(digest, code).as_bytes())?;
        file.write_all(code)?;
        file.persist(self.path(digest))?;
        if self.unmeasured.fetch_add(code.len() as u64, Relaxed) >= self.limit / 16 {
            self.unmeasured.store(0, Relaxed);
            self.evict()?;
        }
        Ok(())
    }

    fn evict(&self) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let (path, metadata) = (entry.path(), entry.metadata().ok()?);
            (path.extension()? == EXTENSION).then_some((
                metadata.modified().ok()?,
                metadata.len(),
                path,
            ))
        };
        let mut files: Vec<_> = fs::read_dir(&self.dir)?.flatten().filter_map(describe).collect();
        files.sort_unstable();
        let mut kept = 0;
        for (_, size, path) in files.into_iter().rev() {
            kept += size;
            if kept > self.limit {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    fn path(&self, digest: &[u8; 32]) -> PathBuf {
        self.dir.join(format!("{}.{EXTENSION}", blake3::Hash::from(*digest)))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_damaged_file_is_a_miss() {
        let dir = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(dir.path().join("new folder"));
        cache.write(&[1; 32], b"code");
        assert_eq!(cache.read(&[1; 32]).unwrap(), &b"code"[..]);
        let whole = fs::read(cache.path(&[1; 32])).unwrap();
        for len in [0, 10, whole.len() - 1] {
            fs::write(cache.path(&[1; 32]), &whole[..len]).unwrap();
            assert_eq!(cache.read(&[1; 32]), None);
        }
    }

    #[test]
    fn the_least_recently_used_programs_go_and_other_files_stay() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("notes.txt"), [0; 900]).unwrap();
        let cache = DiskCache::with_limit(dir.path().into(), 300);
        for n in 1..=2 {
            cache.write(&[n; 32], &[0; 100]);
            let then = SystemTime::UNIX_EPOCH + Duration::from_secs(n.into());
            File::open(cache.path(&[n; 32])).unwrap().set_modified(then).unwrap();
        }
        cache.read(&[1; 32]).unwrap();
        cache.write(&[3; 32], &[0; 100]);
        assert_eq!([1, 2, 3].map(|n| cache.read(&[n; 32]).is_some()), [true, false, true]);
        assert!(dir.path().join("notes.txt").exists());
    }
}
