//! What workers say to each other, and how a process lets another on its host read its memory.

use serde::{Deserialize, Serialize};

use crate::OpId;

/// Between workers. The one that needs the bytes connects and asks, so nothing arrives unwanted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum PeerMessage {
    /// Asks for the piece with this tag, whenever it is ready.
    Want(OpId, u64),
    /// Takes back a `Want`.
    Forget(OpId, u64),
    /// The payload is the piece with this tag.
    Piece(OpId, u64),
    /// The holder's first message, by which an asker finds out whether it can read its memory.
    Invite(ReadToken),
    /// The asker can, and wants large pieces lent.
    Accept,
    /// The piece with this tag lies in the holder's memory until it is returned.
    Lent {
        /// Its op.
        op: OpId,
        /// Its tag.
        tag: u64,
        /// Where it starts.
        address: usize,
        /// Its size.
        len: usize,
    },
    /// The asker has copied a piece that was lent.
    Return(OpId, u64),
}

/// A random number in a process's memory, by which a reader knows that it reads the right one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReadToken {
    /// Where the process id has its meaning.
    pub machine: String,
    /// The process.
    pub pid: u32,
    /// Where the number is.
    pub address: usize,
    /// The number.
    pub value: u64,
}
