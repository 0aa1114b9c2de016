//! What the controller says to a worker.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{DeviceId, runs};
use serde::{Deserialize, Serialize};

#[cfg(doc)]
use crate::Report;
use crate::{
    BufferId, CodeChunk, Epoch, Error, KeptId, Lead, OpId, Program, ProgramId, ReadToken, Result,
    SessionId, Shards, Shared, Task, WorkerId, XlaSource,
};

/// The number of the request that serves as a heartbeat. Others are numbered from 1.
pub const HEARTBEAT: u64 = 0;

/// From the controller to a worker. Ids are global, so one encoding serves all its workers.
///
/// A worker answers each launch and task with exactly one [`Report::Done`] or [`Report::Failed`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Command {
    /// Makes a program known, before its first launch.
    Load(ProgramId, Arc<Program>),
    /// The same without its code, which follows. Its first launch waits for that.
    Announce(ProgramId, Arc<Program>),
    /// Brings some of that code. Later commands may pass it, and it may come twice. The last chunk
    /// is answered with a [`Report::HasCode`].
    Code(CodeChunk),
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
    /// Drops all shares of these kept buffers.
    Forget(#[serde(with = "runs")] Vec<KeptId>),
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
    /// Asks for a [`Report::Progress`] of its tasks, and of the launch with this position.
    Progress(Option<(OpId, u64)>),
    /// Asks for a [`Report::LaunchTimes`].
    LaunchTimes,
    /// Connections to this worker will never carry anything again.
    PeerLost(WorkerId),
    /// Drops the shares of this session, and whatever features hold for it.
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
    /// Asks for a [`Report::Response`] with this number, outside every queue.
    Request(u64, WorkerRequest),
    /// Answers the [`Report::Request`] with this number.
    Response(u64, Result<Bytes>),
    /// It is no longer needed, and exits. Always the last command.
    Leave,
    /// Has it lead its team from now on.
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

/// XLA's id for the launch at this position. Gloo matches messages by it, and XLA takes 0 for "none".
pub fn launch_id(position: u64) -> i32 {
    (position % i32::MAX as u64) as i32 + 1
}

/// What the controller can ask of a worker at any time.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum WorkerRequest {
    /// Replies with [`Stats`](crate::Stats). Never touches the engine, so it serves as the heartbeat.
    Stats,
    /// Replies with a [`Compiled`](crate::Compiled).
    Compile(Box<XlaSource>),
    /// Replies with an [`Inspection`](crate::Inspection).
    Inspect(Arc<Program>),
    /// Replies with whatever the named feature does.
    Feature(String, Bytes),
    /// Fails unless the worker can write to the snapshot folder at this location.
    CheckSnapshotFolder(String),
    /// Copies what would be the payload of a [`Command::Chunk`] out of the controller's memory.
    /// Fails, and changes nothing, if it cannot.
    Borrow(Box<Lease>),
}

/// The next stretch of a part of an upload, which stays where it is until the reply.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lease {
    /// The controller's.
    pub token: ReadToken,
    /// The upload.
    pub op: OpId,
    /// The number of the part.
    pub part: u32,
    /// The size of the whole part.
    pub total: u64,
    /// The address and size of each piece of the stretch.
    pub pieces: Vec<(usize, usize)>,
}
