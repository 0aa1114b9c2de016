//! What a worker says to the controller.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    CallbackQueueId, Counters, Digest, Epoch, Error, Members, OpId, ProgramId, ReadToken, Result,
    SessionId, ShareChunk, WorkerId,
};
#[cfg(doc)]
use crate::{Command, Lead};

/// From a worker to the controller.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    /// It listens for its peers on this port. Always the first report.
    Listening(u16),
    /// The engine is up, or could not be made. The worker is sent no work before this.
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
    /// Answers a [`Command::Progress`]. It may leave out the ops that are blocked.
    Progress(Vec<crate::Progress>),
    /// Answers a [`Command::LaunchTimes`].
    LaunchTimes(Vec<crate::LaunchTimes>),
    /// Its process has had SIGTERM, and so is about to be ended.
    Notice,
    /// It has dropped all the shares that it held, since the arrays need their memory.
    Evicted,
    /// A download of this many bytes can be pulled. A small one is the payload instead.
    Offer(OpId, u64),
    /// The payload is the next stretch of a download.
    Chunk(OpId),
    /// Answers the [`Command::Request`] with this number.
    Response(u64, Result<Bytes>),
    /// Asks for a [`Command::Response`] with this number.
    Request(u64, ControllerRequest),
    /// An offered download lies at this address until it is pulled or declined.
    Lent(OpId, Box<ReadToken>, usize),
    /// All the code of an announced program has come.
    HasCode(ProgramId),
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
pub enum ControllerRequest {
    /// Enters a value in an epoch's rendezvous store.
    Put(Epoch, String, Bytes),
    /// Waits for a value in an epoch's rendezvous store.
    Get(Epoch, String),
    /// The `SocketAddr` of another worker.
    Locate(WorkerId),
    /// This worker's [`Allowlist`](crate::Allowlist).
    Allowlist,
    /// Permission to make the state that a session knows by this number. It fails with `DATA_LOSS`
    /// if a predecessor had made it, so that nothing silently starts afresh.
    Claim(SessionId, u64),
    /// Takes lines that a session's code has printed.
    Print(SessionId, Vec<String>),
    /// The list of each [`Import`](crate::Import) that is wanted now.
    Imports,
    /// Runs one of a program's Python callbacks in its client.
    Callback {
        /// The client's callback queue.
        queue: CallbackQueueId,
        /// The call, in a form that only the engine and the client package know.
        body: Bytes,
        /// Where it is made. A request for a module is made by no launch.
        site: Option<CallSite>,
    },
    /// Holds a chunk of a share.
    Deposit(ShareChunk, Bytes),
    /// Gives such a chunk back.
    Withdraw(ShareChunk),
}

/// What tells one call of a callback from the others, so that a replay does not make it again.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct CallSite {
    /// The [`launch_id`](crate::launch_id) of the launch that makes it.
    pub launch: i32,
    /// The callback's number within its program.
    pub index: u32,
    /// The hash of that number and of the arguments.
    pub digest: Digest,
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
    /// The most that each has held, with what its launches needed meanwhile.
    pub peak_device_bytes: Vec<u64>,
    /// The bytes of host memory in which it keeps snapshots and mirrors.
    pub snapshot_bytes: u64,
    /// The most bytes that it will hold.
    pub bytes_limit: u64,
    /// Launches that were aborted and whose threads have not come back.
    pub abandoned: u32,
    /// What it has counted since it started.
    pub counters: Counters,
}
