//! Writes a worker's share of a save into files that no reader knows of yet.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use byway_link::{Error, Result, WorkerId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::cast::Cast;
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

/// The elements that are cast at a time.
const CAST_ELEMENTS: usize = 1 << 17;

/// One worker's files of one save. Dropping it removes them, unless it was told to keep them.
pub struct Writer {
    pub(crate) folder: Arc<Folder>,
    pub(crate) layout: Layout,
    pub(crate) attempt: u64,
    worker: WorkerId,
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
        // Orbax makes its folder in the client, so a worker that lacks it does not share it.
        let folder = Folder::open(location, matches!(save.share, Share::Tensors(_)), io)?;
        for key in &save.absent {
            if folder.find(key)?.is_some() {
                return Err(Error::invalid(format!("{key} is already there")));
            }
        }
        let (folder, layout, attempt) = (Arc::new(folder), save.layout, save.attempt);
        let (created, receipt) = Default::default();
        Ok(Arc::new(Self { folder, layout, attempt, worker, created, receipt }))
    }

    /// Writes chunks straight from their shards, which `read` is asked for once each.
    pub fn write_chunks(
        self: &Arc<Self>,
        shards: &[Chunks],
        zstd: Option<i32>,
        read: impl Fn(&Chunks) -> Result<Bytes> + Sync,
    ) -> Result<()> {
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
                self.folder.io.request(chunk.len(), zstd);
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
        let file = BufWriter::with_capacity(256 << 10, file);
        Ok(FileWriter { writer: self.clone(), file, values: Vec::new(), mark: 0 })
    }

    /// What has been written since the last call.
    pub fn receipt(&self) -> Receipt {
        std::mem::take(&mut self.receipt.lock())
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
        let mut created = self.created.lock();
        let key = format!("{start}{:016x}-{}-{}", self.attempt, self.worker, created.len());
        created.push(key.clone());
        drop(created);
        self.folder.create(key)
    }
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
        self.writer.folder.io.request(requested, None);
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

fn encode(chunk: &[u8], cast: Cast, zstd: Option<i32>, file: &mut impl Write) -> io::Result<()> {
    let copy = |sink: &mut dyn Write| {
        if cast.is_identity() {
            return sink.write_all(chunk);
        }
        let (mut blocks, mut scratch) =
            (chunk.chunks(CAST_ELEMENTS * cast.from.size()), Vec::new());
        blocks.try_for_each(|block| sink.write_all(cast.apply(block, &mut scratch)))
    };
    let Some(level) = zstd else { return copy(file) };
    let mut encoder = zstd::Encoder::new(file, level)?;
    encoder.include_checksum(true)?;
    encoder.set_pledged_src_size(Some((chunk.len() / cast.from.size() * cast.to.size()) as u64))?;
    copy(&mut encoder)?;
    encoder.finish().map(drop)
}
