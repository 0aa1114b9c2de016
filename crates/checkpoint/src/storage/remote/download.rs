//! Reads ranges of an object, and reads ahead of a caller that can only go forwards.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use byway_transport::AlignedBuf;
use futures_util::TryStreamExt;
use object_store::GetOptions;
use parking_lot::Mutex;
use tokio::sync::SemaphorePermit;
use tokio::task::JoinHandle;

use super::{Object, RUNTIME, describe, wait};
use crate::storage::Blob;

/// The bytes that one request asks for.
pub const BLOCK_BYTES: usize = 4 << 20;

/// A range of an object, whose next blocks are fetched with the requests that others leave idle.
struct ReadAhead {
    object: Object,
    end: u64,
    /// Adjoining blocks, from the one that was read last.
    blocks: Mutex<VecDeque<Block>>,
}

/// Dropping it cancels its request.
struct Block {
    range: Range<u64>,
    request: JoinHandle<io::Result<AlignedBuf>>,
    bytes: Option<AlignedBuf>,
    _permit: Option<SemaphorePermit<'static>>,
}

impl Object {
    /// Safe to cancel.
    async fn fetch(&self, offset: u64, mut into: &mut [u8]) -> io::Result<()> {
        let range = GetOptions::new().with_range(Some(offset..offset + into.len() as u64));
        let found = self.store.reads.get_opts(&self.path, range).await.map_err(describe)?;
        let mut body = found.into_stream();
        while let Some(bytes) = body.try_next().await.map_err(describe)? {
            io::Write::write_all(&mut into, &bytes)?;
        }
        if into.is_empty() { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}

impl Blob for Object {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        if into.is_empty() {
            return Ok(());
        }
        // Threads bound these reads. The permit only keeps others from reading ahead as well.
        let _permit = self.limits.downloads.try_acquire();
        wait(&self.io, self.fetch(offset, into))
    }

    fn read_ahead(&self, end: u64) -> Option<Arc<dyn Blob>> {
        Some(Arc::new(ReadAhead { object: self.clone(), end, blocks: Mutex::default() }))
    }
}

impl ReadAhead {
    /// Makes the first block the one that holds `offset`, and asks for more while there is room.
    fn advance(&self, blocks: &mut VecDeque<Block>, offset: u64) {
        while blocks.front().is_some_and(|block| !block.range.contains(&offset)) {
            blocks.pop_front();
        }
        loop {
            let start = blocks.back().map_or(offset, |block| block.range.end);
            let permit = self.object.limits.downloads.try_acquire().ok();
            if !blocks.is_empty() && (start >= self.end || permit.is_none()) {
                return;
            }
            let range = start..self.end.min(start + BLOCK_BYTES as u64);
            let (object, len) = (self.object.clone(), (range.end - start) as usize);
            let request = RUNTIME.spawn(async move {
                let mut bytes = AlignedBuf::to_overwrite(len).map_err(io::Error::other)?;
                object.fetch(start, &mut bytes).await.map(|()| bytes)
            });
            blocks.push_back(Block { range, request, bytes: None, _permit: permit });
        }
    }
}

impl Blob for ReadAhead {
    fn read_at(&self, mut offset: u64, mut into: &mut [u8]) -> io::Result<()> {
        let mut blocks = self.blocks.lock();
        while !into.is_empty() {
            self.advance(&mut blocks, offset);
            // It is out of the queue for now, so that a failed request is not awaited again.
            let mut block = blocks.pop_front().expect("a block has been asked for");
            let bytes = match &mut block.bytes {
                Some(bytes) => bytes,
                none => none.insert(wait(&self.object.io, async { (&mut block.request).await? })?),
            };
            let rest = &bytes[(offset - block.range.start) as usize..];
            offset += io::Write::write(&mut into, rest)? as u64;
            blocks.push_front(block);
        }
        Ok(())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.request.abort();
    }
}
