//! The shares of snapshots that this process holds for a worker without a peer.

use bytes::Bytes;
use byway_protocol::{Code, Digest, Error, KeptId, Result, ShareChunk};
use rustc_hash::FxHashMap;

/// One session's.
#[derive(Default)]
pub struct Deposits(FxHashMap<KeptId, FxHashMap<Key, Bytes>>);

/// What tells the chunks of one kept buffer apart: the share's hash, the piece and the number.
type Key = (Digest, u32, u32);

impl Deposits {
    pub fn put(&mut self, chunk: ShareChunk, bytes: Bytes) {
        self.0.entry(chunk.share.id).or_default().insert(key(&chunk), bytes);
    }

    pub fn find(&self, chunk: &ShareChunk) -> Result<Bytes> {
        let bytes = self.0.get(&chunk.share.id).and_then(|chunks| chunks.get(&key(chunk))).cloned();
        bytes.ok_or_else(|| Error::new(Code::Cancelled, "the controller has dropped this snapshot"))
    }

    pub fn forget(&mut self, ids: &[KeptId]) {
        ids.iter().for_each(|id| drop(self.0.remove(id)));
    }
}

fn key(chunk: &ShareChunk) -> Key {
    (chunk.share.digest, chunk.piece, chunk.number)
}
