//! Compiled code by digest, in memory and on disk. It holds nothing that belongs to one session.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use byway_protocol::{Compiled, ProgramCounts, Result, decode};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::disk::DiskCache;

/// The most bytes of compiled programs that are kept in memory for later clients.
const MEMORY_BYTES: usize = 256 << 20;

pub type Digest = [u8; 32];

pub struct Cache {
    memory: Mutex<Memory>,
    disk: Option<Arc<DiskCache>>,
}

#[derive(Default)]
struct Memory {
    entries: FxHashMap<Digest, Entry>,
    bytes: usize,
    requests: u64,
    compiled: u64,
}

#[derive(Default)]
struct Entry {
    /// Empty while the program is being compiled, so that equal requests share the work.
    code: Arc<OnceCell<Arc<Compiled>>>,
    bytes: usize,
    last_request: u64,
}

impl Cache {
    pub fn new(dir: Option<PathBuf>) -> Self {
        Self { memory: Mutex::default(), disk: dir.map(|dir| Arc::new(DiskCache::new(dir))) }
    }

    /// How many programs clients have asked for, and how many of those a worker had to compile.
    pub fn counts(&self) -> ProgramCounts {
        let memory = self.memory.lock();
        ProgramCounts { requested: memory.requests, compiled: memory.compiled }
    }

    /// `compile` is run only if no cache has the code, and nobody else is making it.
    pub async fn find_or(
        &self,
        digest: Digest,
        compile: impl Future<Output = Result<Bytes>>,
    ) -> Result<Arc<Compiled>> {
        let code = {
            let Memory { entries, requests, .. } = &mut *self.memory.lock();
            let entry = entries.entry(digest).or_default();
            *requests += 1;
            entry.last_request = *requests;
            entry.code.clone()
        };
        let compiled = code.get_or_try_init(|| self.produce(digest, compile)).await.cloned();
        if compiled.is_err() {
            self.memory.lock().forget(&digest);
        }
        compiled
    }

    async fn produce(
        &self,
        digest: Digest,
        compile: impl Future<Output = Result<Bytes>>,
    ) -> Result<Arc<Compiled>> {
        let disk = self.disk.clone();
        let encoded = match spawn_blocking(move || disk?.read(&digest)).await.ok().flatten() {
            Some(encoded) => encoded,
            None => {
                let encoded = compile.await?;
                self.memory.lock().compiled += 1;
                if let Some((disk, encoded)) = self.disk.clone().zip(Some(encoded.clone())) {
                    spawn_blocking(move || disk.write(&digest, &encoded));
                }
                encoded
            }
        };
        self.memory.lock().account(&digest, encoded.len());
        decode(&encoded).map(Arc::new)
    }
}

impl Memory {
    fn account(&mut self, digest: &Digest, bytes: usize) {
        if let Some(entry) = self.entries.get_mut(digest) {
            self.bytes += bytes - std::mem::replace(&mut entry.bytes, bytes).min(bytes);
        }
        if self.bytes > MEMORY_BYTES {
            let mut by_age: Vec<_> =
                self.entries.iter().map(|(key, e)| (e.last_request, *key)).collect();
            by_age.sort_unstable();
            for (_, digest) in by_age {
                if self.bytes > MEMORY_BYTES * 3 / 4 {
                    self.forget(&digest);
                }
            }
        }
    }

    fn forget(&mut self, digest: &Digest) {
        self.bytes -= self.entries.remove(digest).map_or(0, |entry| entry.bytes);
    }
}
