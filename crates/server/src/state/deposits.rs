//! The shares of snapshots that this process holds for a worker without a peer.

use bytes::Bytes;
use byway_protocol::{Code, Error, KeptId, Result, ShareChunk};
use rustc_hash::FxHashMap;

/// One session's.
#[derive(Default)]
pub struct Deposits(FxHashMap<KeptId, FxHashMap<ShareChunk, Bytes>>);

impl Deposits {
    pub fn put(&mut self, chunk: ShareChunk, bytes: Bytes) {
        self.0.entry(chunk.share.id).or_default().insert(chunk, bytes);
    }

    pub fn find(&self, chunk: &ShareChunk) -> Result<Bytes> {
        let bytes = self.0.get(&chunk.share.id).and_then(|chunks| chunks.get(chunk)).cloned();
        bytes.ok_or_else(|| Error::new(Code::Cancelled, "the controller has dropped this snapshot"))
    }

    pub fn forget(&mut self, ids: &[KeptId]) {
        ids.iter().for_each(|id| drop(self.0.remove(id)));
    }
}
