//! What the controller and the workers say to each other.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{DeviceId, runs};
use serde::{Deserialize, Serialize};

use crate::{
    BufferId, Epoch, Error, Lead, Members, OpId, Program, ProgramId, Result, Seal, SessionId,
    Shards, Shared, Source, Task, WorkerId,
};

/// From the controller to a worker. Ids are global, so one encoding serves all its workers.
///
/// A worker answers each launch and task with exactly one [`Report::Done`] or [`Report::Failed`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Command {
    /// Makes a program known, before its first launch.
    Load(ProgramId, Arc<Program>),
    /// No later launch will name this program.
    Unload(ProgramId),
    /// Runs a program, after all earlier launches have started.
    Launch(Launch),
    /// Starts a task.
    Task(Box<Task>),
    /// No later command will name these buffers.
    Free(#[serde(with = "runs")] Vec<BufferId>),
    /// No later command will name these shards of a buffer.
    Trim(BufferId, Vec<DeviceId>),
    /// The op has failed elsewhere: do not start it, or stop waiting for it.
    Cancel(OpId, Error),
    /// Ends the pause that follows a failed collective launch. A collective launch that is still
    /// running is aborted.
    Resume {
        /// The position of the last of the failed launches.
        through: u64,
        /// The least epoch for collective launches from now on.
        epoch: Epoch,
    },
    /// Asks for a [`Report::Alive`] with this number.
    Probe(u64),
    /// Connections to this worker will never carry anything again.
    PeerLost(WorkerId),
    /// Drops whatever features hold for this session.
    EndSession(SessionId),
    /// The payload is the next stretch of a part of an upload.
    Chunk {
        /// The upload.
        op: OpId,
        /// The number of the part.
        part: u32,
        /// The size of the whole part.
        total: u64,
    },
    /// Asks for the next [`Report::Chunk`] of an offered download.
    Pull(OpId),
    /// The rest of an offered download is not wanted.
    Decline(OpId),
    /// Asks for a [`Report::Reply`] with this number, outside every queue.
    Query(u64, Query),
    /// Answers the [`Report::Ask`] with this number.
    Answer(u64, Result<Bytes>),
    /// Has it lead its [`Team`](crate::Team) from now on.
    Lead(Lead),
    /// Wraps a command that may also come through the team's leader.
    Shared(Shared),
}

/// One run of a program.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    /// Its op.
    pub op: OpId,
    /// Its place in the global order, from 1. Its workers derive XLA's launch id from it.
    pub position: u64,
    /// What to run.
    pub program: ProgramId,
    /// The least epoch to run it in, if it is collective.
    pub epoch: Epoch,
    /// Its arguments.
    #[serde(with = "runs")]
    pub args: Vec<Shards>,
    /// The id of its first result.
    pub first_output: BufferId,
    /// The arguments that no later command will name. Only these may be overwritten in place.
    #[serde(with = "runs")]
    pub free: Vec<BufferId>,
}

/// What the controller can ask of a worker at any time.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Query {
    /// Replies with [`Stats`]. Never touches the engine, so it serves as the heartbeat.
    Stats,
    /// Replies with a [`Compiled`](crate::Compiled).
    Compile(Box<Source>),
    /// Replies with an [`Inspection`](crate::Inspection).
    Inspect(Arc<Program>),
    /// Replies with whatever the named feature does.
    Feature(String, Bytes),
    /// Copies what would be the payload of a [`Command::Chunk`] out of the controller's memory.
    /// Fails, and changes nothing, if it cannot.
    Borrow(Box<Loan>),
}

/// The next stretch of a part of an upload, which stays where it is until the reply.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Loan {
    /// The controller's.
    pub seal: Seal,
    /// The upload.
    pub op: OpId,
    /// The number of the part.
    pub part: u32,
    /// The size of the whole part.
    pub total: u64,
    /// The address and size of each piece of the stretch.
    pub pieces: Vec<(usize, usize)>,
}

/// From a worker to the controller.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    /// The engine is up, or could not be made. Always the first report.
    Ready(Result<DeviceInfo>),
    /// The worker's share of an op is complete. A task's reply is the payload.
    Done {
        /// The op.
        op: OpId,
        /// How long a launch kept its devices busy.
        micros: u32,
    },
    /// The worker's share of an op has failed.
    Failed(OpId, Error),
    /// Answers a [`Command::Probe`].
    Alive(u64),
    /// A download of this many bytes can be pulled. A small one is the payload instead.
    Offer(OpId, u64),
    /// The payload is the next stretch of a download.
    Chunk(OpId),
    /// Answers the [`Command::Query`] with this number.
    Reply(u64, Result<Bytes>),
    /// Asks for a [`Command::Answer`] with this number.
    Ask(u64, Question),
    /// An offered download lies at this address until it is pulled or declined.
    Lent(OpId, Box<Seal>, usize),
    /// A leader has links to these members now.
    Reaches {
        /// That of its [`Lead`].
        term: u64,
        /// The members.
        members: Members,
    },
    /// These members of a leader's team are done with a launch. Each says so too, but later.
    Gathered {
        /// The launch.
        op: OpId,
        /// The members.
        members: Members,
        /// The longest that it kept one of them busy.
        micros: u32,
    },
}

/// What a worker can ask of the controller.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Question {
    /// Enters a value in an epoch's rendezvous store.
    Put(Epoch, String, Bytes),
    /// Waits for a value in an epoch's rendezvous store.
    Get(Epoch, String),
    /// The address of another worker, as text.
    Locate(WorkerId),
    /// Permission to make the state that a session knows by this number. It fails with `DATA_LOSS`
    /// if a predecessor had made it, so that nothing silently starts afresh.
    Claim(SessionId, u64),
    /// Takes lines that a session's code has printed.
    Print(SessionId, Vec<String>),
    /// The list of each [`Import`](crate::Import) that is wanted now.
    Imports,
    /// Runs one of a program's Python callbacks in its client.
    Callback {
        /// The client's mailbox.
        mailbox: u64,
        /// The call, in a form that only the engine and the client package know.
        body: Bytes,
    },
}

/// How a worker's engine describes its devices.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DeviceInfo {
    /// The platform whose lowering rules JAX must use, such as `cpu`.
    pub platform: String,
    /// The platform's version, as the engine states it.
    pub platform_version: String,
    /// The kind of each of its devices.
    pub kind: String,
    /// Whatever else changes the code that it compiles: flags, and the features of the processor.
    pub target: String,
    /// What programs read from its devices, such as `compute_capability`.
    pub attributes: Vec<(String, Attribute)>,
}

/// The value of a device's attribute.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Attribute {
    /// A string.
    Text(String),
    /// An integer.
    Number(i64),
}

/// A worker's present state.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Stats {
    /// The bytes of the shards on each of its devices.
    pub device_bytes: Vec<u64>,
    /// The most bytes that it will hold.
    pub bytes_limit: u64,
    /// Launches that were aborted and whose threads have not come back.
    pub abandoned: u32,
    /// Counters that features keep, under dotted names such as `io.read.raw_bytes`.
    pub counters: Vec<(String, f64)>,
}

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
    Invite(Seal),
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
