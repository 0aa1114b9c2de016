//! Writes an object as parts that travel side by side.

use std::io;

use bytes::Bytes;
use byway_transport::AlignedBuf;
use object_store::multipart::PartId;
use object_store::{MultipartId, ObjectStoreExt};
use tokio::sync::{SemaphorePermit, mpsc};
use tokio::task::{JoinHandle, JoinSet};

use super::{Object, RUNTIME, describe, wait};
use crate::storage::Sink;

/// The size of most parts.
pub const PART_BYTES: usize = 8 << 20;

/// The most parts that an object may have.
pub const MAX_PARTS: usize = 10_000;

/// Gathers bytes into parts, and hands those to a task. Dropping it cancels the task.
pub struct Upload {
    object: Object,
    buffer: Option<AlignedBuf>,
    filled: usize,
    sent: usize,
    /// Bounded by the parts' permits. It is gone once the last part is sent.
    parts: Option<mpsc::UnboundedSender<Part>>,
    task: Option<JoinHandle<io::Result<()>>>,
}

struct Part {
    bytes: Bytes,
    is_last: bool,
    permit: SemaphorePermit<'static>,
}

/// An upload in parts. A store keeps, and bills for, the parts of one that is neither completed
/// nor aborted, so dropping this aborts it.
pub struct Multipart {
    object: Object,
    pub id: MultipartId,
    is_complete: bool,
}

/// Some stores want parts of one size, so they grow only in an object of over 39 GiB, to let it
/// reach 500 GiB.
fn part_bytes(index: usize) -> usize {
    PART_BYTES << (index / 1000).saturating_sub(4)
}

impl Upload {
    pub fn new(object: Object) -> Self {
        let (parts, receiver) = mpsc::unbounded_channel();
        let task = Some(RUNTIME.spawn(upload(object.clone(), receiver)));
        Self { object, buffer: None, filled: 0, sent: 0, parts: Some(parts), task }
    }

    /// Waits until the process has room for another part in flight.
    fn send(&mut self, is_last: bool) -> io::Result<()> {
        if self.sent + 1 == MAX_PARTS && !is_last {
            return Err(io::Error::other("an object of over 500 GiB is too large"));
        }
        let limits = self.object.limits;
        let weight = self.filled.div_ceil(PART_BYTES).clamp(1, limits.requests) as u32;
        let room = async { limits.uploads.acquire_many(weight).await.map_err(io::Error::other) };
        let permit = wait(&self.object.io, room)?;
        let bytes = self.buffer.take().map(AlignedBuf::freeze).unwrap_or_default();
        let part = Part { bytes: bytes.slice(..self.filled), is_last, permit };
        (self.filled, self.sent) = (0, self.sent + 1);
        match self.parts.as_ref().is_some_and(|parts| parts.send(part).is_ok()) {
            true => Ok(()),
            false => self.join().and(Err(io::Error::other("the upload has ended"))),
        }
    }

    fn join(&mut self) -> io::Result<()> {
        let task = self.task.as_mut().ok_or_else(|| io::Error::other("the upload has ended"))?;
        let result = wait(&self.object.io, async { Ok(task.await) })?;
        self.task = None;
        result?
    }
}

impl Sink for Upload {
    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.filled == part_bytes(self.sent) {
                self.send(false)?;
            }
            let buffer = match &mut self.buffer {
                Some(buffer) => buffer,
                none => {
                    let fresh = AlignedBuf::to_overwrite(part_bytes(self.sent));
                    none.insert(fresh.map_err(io::Error::other)?)
                }
            };
            self.filled += io::Read::read(&mut bytes, &mut buffer[self.filled..])?;
        }
        Ok(())
    }

    fn end(&mut self) -> io::Result<()> {
        if self.parts.is_some() {
            self.send(true)?;
            self.parts = None;
        }
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        self.end()?;
        self.join()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}

/// An object that fits in one part is sent in one request. Safe to cancel.
async fn upload(object: Object, mut parts: mpsc::UnboundedReceiver<Part>) -> io::Result<()> {
    let dropped = || io::Error::other("the upload was dropped");
    let first = parts.recv().await.ok_or_else(dropped)?;
    if first.is_last {
        let put = object.store.writes.put(&object.path, first.bytes.into()).await;
        return put.map(drop).map_err(describe);
    }
    let multipart = Multipart::create(object.clone()).await?;
    let (mut sending, mut arrived) = (JoinSet::new(), Vec::new());
    let mut next = Some(first);
    for index in 0.. {
        let Part { bytes, is_last, permit } = loop {
            if let Some(part) = next.take() {
                break part;
            }
            tokio::select! {
                part = parts.recv() => next = Some(part.ok_or_else(dropped)?),
                Some(part) = sending.join_next() => arrived.push(part??),
            }
        };
        let (Object { store, path, .. }, id) = (object.clone(), multipart.id.clone());
        sending.spawn(async move {
            let part = store.writes.put_part(&path, &id, index, bytes.into()).await;
            drop(permit);
            part.map(|part| (index, part)).map_err(describe)
        });
        if is_last {
            break;
        }
    }
    while let Some(part) = sending.join_next().await {
        arrived.push(part??);
    }
    arrived.sort_by_key(|part| part.0);
    multipart.complete(arrived.into_iter().map(|part| part.1).collect()).await
}

impl Multipart {
    /// Safe to cancel: the request runs to its end, so that its upload can be aborted.
    pub async fn create(object: Object) -> io::Result<Self> {
        let create = async move {
            let id = object.store.writes.create_multipart(&object.path).await.map_err(describe)?;
            Ok(Self { object, id, is_complete: false })
        };
        RUNTIME.spawn(create).await?
    }

    /// If it is cancelled, the object may appear or not.
    pub async fn complete(mut self, parts: Vec<PartId>) -> io::Result<()> {
        let Object { store, path, .. } = &self.object;
        store.writes.complete_multipart(path, &self.id, parts).await.map_err(describe)?;
        self.is_complete = true;
        Ok(())
    }
}

impl Drop for Multipart {
    fn drop(&mut self) {
        if !self.is_complete {
            let (Object { store, path, .. }, id) = (self.object.clone(), self.id.clone());
            RUNTIME.spawn(async move { store.writes.abort_multipart(&path, &id).await });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_that_a_store_allows_hold_500_gib() {
        assert!((0..MAX_PARTS).map(part_bytes).sum::<usize>() > 500 << 30);
        assert!((0..(39 << 30) / PART_BYTES).all(|index| part_bytes(index) == PART_BYTES));
    }
}
