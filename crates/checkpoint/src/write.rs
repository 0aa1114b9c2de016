//! Writes a worker's share of a save into files that no reader knows of yet.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use byway_protocol::{Error, Result, WorkerId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::cast::Cast;
use crate::codec::encode;
use crate::commit::already_there;
use crate::storage::{Folder, NewFile};
use crate::{Chunks, Io, Layout, Save, Share};

/// Few enough that their buffers for an object store stay small.
const THREADS: usize = 4;

/// What the name starts with of a file that an index will point at.
pub const PACKED: &str = "d/";

/// What the name starts with of a file that will be renamed.
pub const STAGED: &str = ".byway-";

/// A file of many chunks is ended once it is this large.
const PACK_BYTES: u64 = 1 << 30;

/// Gathers a chunk's blocks and their headers, and still fits a core's cache.
const BUFFER_BYTES: usize = 400 << 10;

/// One worker's files of one save. Dropping it removes them, unless it was told to keep them.
pub struct Writer {
    pub(crate) folder: Arc<Folder>,
    layout: Layout,
    subfolder: String,
    /// In the name of each of its files.
    tag: String,
    count: AtomicUsize,
    /// The files to remove.
    created: Mutex<Vec<String>>,
    receipt: Mutex<Receipt>,
}

/// The durable files of one worker.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Receipt(pub(crate) Vec<Written>);

#[derive(Debug, Serialize, Deserialize)]
pub struct Written {
    pub file: String,
    /// The key and length of each value in it, in their order.
    pub values: Vec<(String, u64)>,
}

/// A file that values are appended to.
pub struct FileWriter {
    writer: Arc<Writer>,
    file: BufWriter<NewFile>,
    values: Vec<(String, u64)>,
    /// Where the last value ended.
    mark: u64,
}

impl Writer {
    /// Fails if this worker cannot see the folder, or if a key that must be absent is there.
    pub fn open(location: &str, save: &Save, worker: WorkerId, io: Arc<Io>) -> Result<Arc<Self>> {
        // The client makes the folder of zarr arrays, so a worker that lacks it does not share it.
        let folder = Arc::new(Folder::open(location, matches!(save.share, Share::Tensors(_)), io)?);
        // A retry may find its own keys, which its commit tells from those of another save.
        let is_own = |key: &String| {
            let files = if let Share::Tensors(files) = &save.share { &files[..] } else { &[] };
            let mut own =
                files.iter().map(|file| &file.key).chain(save.documents.iter().map(|d| &d.0));
            save.retries > 0 && own.any(|own| own == key)
        };
        for key in save.absent.iter().filter(|key| !is_own(key)) {
            if folder.find(key)?.is_some() {
                return Err(already_there(key));
            }
        }
        let (layout, subfolder) = (save.layout, save.subfolder.clone());
        let tag = format!("{}{worker}", attempt_tag(save.attempt));
        let (count, created, receipt) = Default::default();
        Ok(Arc::new(Self { folder, layout, subfolder, tag, count, created, receipt }))
    }

    /// Writes chunks straight from their shards, which `read` is asked for once each.
    pub fn write_chunks(
        self: &Arc<Self>,
        shards: &[Chunks],
        zstd: Option<i32>,
        read: impl Fn(&Chunks) -> Result<Bytes> + Sync,
    ) -> Result<()> {
        self.folder.io.compressed(zstd);
        // A shard that had to be copied off its device is let go with its last chunk.
        let jobs = shards.iter().flat_map(|shard| {
            let bytes = Arc::new(OnceLock::new());
            shard.starts.iter().map(move |start| (shard, start, bytes.clone()))
        });
        self.folder.io.share(THREADS, jobs.collect(), |jobs| {
            let mut open: Option<FileWriter> = None;
            let mut ended = VecDeque::new();
            for (shard, (key, start), bytes) in jobs {
                let bytes = bytes.get_or_init(|| read(shard)).clone()?;
                let cast = Cast::new(shard.dtypes.0, shard.dtypes.1)?;
                let size = cast.from.size();
                let chunk = bytes.get(start * size..(start + shard.elements) * size);
                let chunk = chunk.ok_or_else(|| Error::invalid(format!("no shard holds {key}")))?;
                let mut file = open.take().map_or_else(|| self.create(), Ok)?;
                self.folder.io.request(chunk.len());
                encode(chunk, cast, zstd, &mut file.file).map_err(|error| file.failure(error))?;
                file.end_value(key);
                match self.layout == Layout::Ocdbt && file.mark < PACK_BYTES {
                    true => open = Some(file),
                    false => ended.push_back(file.end()?),
                }
                let excess = ended.len().saturating_sub(self.folder.tuning.unfinished);
                ended.drain(..excess).try_for_each(FileWriter::finish)?;
            }
            open.into_iter().chain(ended).try_for_each(FileWriter::finish)
        })
    }

    /// Begins a file under a name that belongs to this attempt.
    pub fn create(self: &Arc<Self>) -> Result<FileWriter> {
        let file = self.create_in(if self.layout == Layout::Ocdbt { PACKED } else { STAGED })?;
        let file = BufWriter::with_capacity(BUFFER_BYTES, file);
        Ok(FileWriter { writer: self.clone(), file, values: Vec::new(), mark: 0 })
    }

    /// What has been written since the last call.
    pub fn receipt(&self) -> Receipt {
        std::mem::take(&mut self.receipt.lock())
    }

    /// Must come before the committer gets the receipt. An index may then name these files at any
    /// moment, and only the committer knows whether it does. A file that waits to be renamed stays
    /// this worker's to remove: that fails the commit, or comes too late to matter.
    pub fn hand_over(&self) {
        if self.layout == Layout::Ocdbt {
            self.keep();
        }
    }

    /// Takes on the files that another worker has [handed over](Self::hand_over).
    pub fn adopt(&self, receipt: &Receipt) {
        if self.layout == Layout::Ocdbt {
            self.created.lock().extend(receipt.0.iter().map(|written| written.file.clone()));
        }
    }

    /// Leaves the files in place, now that they are committed.
    pub fn keep(&self) {
        self.created.lock().clear();
    }

    /// Writes a small file that no receipt lists, and gives its name.
    pub(crate) fn put(&self, start: &str, bytes: &[u8]) -> Result<String> {
        let mut file = self.create_in(start)?;
        let written = file.write_all(bytes).and_then(|()| file.finish());
        written.map_err(|error| self.folder.failure("write", &file.key, error))?;
        Ok(file.key)
    }

    fn create_in(&self, start: &str) -> Result<NewFile> {
        let Self { subfolder, tag, count, .. } = self;
        let key = format!("{subfolder}{start}{tag}-{}", count.fetch_add(1, Relaxed));
        self.created.lock().push(key.clone());
        self.folder.create(key)
    }
}

/// What the files of one attempt have in their names, after [`PACKED`] or [`STAGED`].
pub fn attempt_tag(attempt: u64) -> String {
    format!("{attempt:016x}-")
}

impl Drop for Writer {
    fn drop(&mut self) {
        let (folder, created) = (self.folder.clone(), std::mem::take(self.created.get_mut()));
        if !created.is_empty() {
            // It may be dropped on the network thread, and storage may hang.
            let remove = move || created.iter().for_each(|key| drop(folder.remove(key)));
            drop(std::thread::Builder::new().spawn(remove));
        }
    }
}

impl FileWriter {
    /// Adds to the present value. `requested` of the bytes are those of arrays.
    pub fn append(&mut self, bytes: &[u8], requested: usize) -> Result<()> {
        self.writer.folder.io.request(requested);
        self.file.write_all(bytes).map_err(|error| self.failure(error))
    }

    /// Gives a key to the bytes since the last one.
    pub fn end_value(&mut self, key: &str) {
        let end = self.file.get_ref().len + self.file.buffer().len() as u64;
        self.values.push((key.into(), end - std::mem::replace(&mut self.mark, end)));
    }

    /// Sends off the last bytes without waiting for them.
    fn end(mut self) -> Result<Self> {
        let ended = self.file.flush().and_then(|()| self.file.get_mut().end());
        ended.map_err(|error| self.failure(error))?;
        Ok(self)
    }

    /// Makes the file durable and adds it to the receipt.
    pub fn finish(mut self) -> Result<()> {
        let finished = self.file.flush().and_then(|()| self.file.get_mut().finish());
        finished.map_err(|error| self.failure(error))?;
        let written = Written { file: self.file.get_ref().key.clone(), values: self.values };
        self.writer.receipt.lock().0.push(written);
        Ok(())
    }

    fn failure(&self, error: io::Error) -> Error {
        self.writer.folder.failure("write", &self.file.get_ref().key, error)
    }
}
