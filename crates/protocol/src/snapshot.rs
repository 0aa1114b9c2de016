//! What the controller and the workers say to each other about snapshots.
//!
//! A buffer is *kept* when each of its workers holds its shards as host bytes. One worker's shards
//! of one kept buffer are a *share*. A *mirror* is a copy of a share in another process.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::{Error, KeptId, Result, SessionId, WorkerId};

/// The hash by which two values are compared without moving them.
pub type Digest = u128;

/// Hashes some bytes. It is made for speed, and not to withstand an attacker.
pub fn digest(bytes: &[u8]) -> Digest {
    XxHash3_128::oneshot(bytes)
}

/// Names a share. Workers whose shards of a buffer are equal have the same share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Share {
    /// The kept buffer.
    pub id: KeptId,
    /// The hash of its shards, in the buffer's order.
    pub digest: Digest,
}

/// What can hold a share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Holder {
    /// A worker.
    Worker(WorkerId),
    /// The controller, which stands in when a worker has no peer.
    Controller,
    /// A file in the snapshot folder. The number tells it from other tries at writing the share.
    Storage(u64),
}

impl Share {
    /// The name of the file in which this holder has the share, if that is storage.
    pub fn file_name(self, holder: Holder) -> Option<String> {
        let Holder::Storage(number) = holder else { return None };
        Some(format!("{}-{:032x}-{number}", self.id, self.digest))
    }
}

/// A task on the shares that a worker holds.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum SnapshotWork {
    /// Keeps each input, under consecutive ids from this one. Replies with a [`KeepReply`].
    Keep(KeptId),
    /// Copies shares to and from other holders.
    Mirror {
        /// What others take from this worker.
        sends: Vec<ShareCopy>,
        /// What this worker takes from others.
        fetches: Vec<ShareCopy>,
        /// The location of the snapshot folder, if a copy goes there or comes from there.
        folder: Option<String>,
    },
    /// Fills each output from a share. There is none for an output without shards on this worker.
    Restore(Vec<Option<Share>>),
}

/// One share on its way between two holders.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ShareCopy {
    /// The share.
    pub share: Share,
    /// Its size.
    pub bytes: u64,
    /// The other holder.
    pub peer: Holder,
    /// The number of this copy within its op.
    pub tag: u32,
}

/// What a worker has kept.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct KeepReply {
    /// How much time this takes from the worker's programs.
    pub cost: Duration,
    /// For each input, the hash and size of its share, unless it has no shards here or has failed.
    pub shares: Vec<Option<(Digest, u64)>>,
}

impl KeepReply {
    /// The cost in an encoded reply, and its shares as they are encoded.
    pub fn split(reply: &[u8]) -> Result<(Duration, &[u8])> {
        postcard::take_from_bytes(reply).map_err(|_| Error::invalid("malformed reply"))
    }
}

/// A stretch of a share that the controller holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ShareChunk {
    /// Whose it is.
    pub session: SessionId,
    /// The share.
    pub share: Share,
    /// The number of one of the share's pieces.
    pub piece: u32,
    /// The number of the chunk within that piece.
    pub number: u32,
}
