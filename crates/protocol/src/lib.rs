//! The messages between byway's own processes, as plain data. Nothing here does I/O.
//!
//! Both ends of a connection must be the same version of byway, so the encoding may change freely
//! between releases.

mod admin;
mod client;
mod codec;
mod colocated;
mod command;
mod error;
mod ids;
mod join;
mod logs;
mod peer;
mod program;
mod progress;
mod report;
mod shared;
mod snapshot;
mod status;
mod task;
mod team;

pub use admin::Readiness;
pub use admin::{AdminRequest, CallbackAnswer, CallbackMessage, SessionRequest, TraceClock};
pub use client::{Execute, FIRST_SERVER_HANDLE, HostPart, Regroup, Ticket, Upload};
pub use codec::{decode, encode};
pub use colocated::{COLOCATED, ColocatedCall, ColocatedRequest, HOST, HostRequest, Import};
pub use command::{Command, HEARTBEAT, Launch, Lease, WorkerRequest, launch_id};
pub use error::{Code, Error, Result};
pub use ids::{
    BufferId, CallbackQueueId, Epoch, Handle, KeptId, OpId, ProgramId, SessionId, Topology,
    WorkerId,
};
pub use join::{Admission, Allowlist, Machine, Registration, Welcome};
pub use logs::{LogLine, LogRequest, Output};
pub use peer::{PeerMessage, ReadToken};
pub use program::{
    CALLBACK_STREAM, Callbacks, CodeChunk, Compiled, FIRST_PREFETCH_STREAM, Inspection, Program,
    ShardLayout, Signature, XlaSource,
};
pub use progress::{LaunchTimes, Phase, Progress, STACKS, Threads, name_workers};
pub use report::{Attribute, CallSite, ControllerRequest, DeviceInfo, Report, Stats};
pub use snapshot::{Digest, Holder, KeepReply, Share, ShareChunk, ShareCopy, SnapshotWork, digest};
pub use status::{
    ClientStatus, CollectiveCounters, ControllerStatus, Counters, EventKind, Failure, IoCounters,
    IoTotals, ProgramCounts, Protection, RecoveryStatus, RepeatedError, SpareStatus, Status,
    TimelineEvent, TraceStatus, WorkerState, WorkerStatus,
};
pub use task::{
    Build, CHUNK_BYTES, HASH, HashTask, INLINE_BYTES, NewBuffer, Origin, OutgoingPiece, PACKING,
    PackingTask, Part, ShardRef, Shards, Task, Work,
};
pub use team::{Lead, Members, Shared};

/// The version of byway. Both ends of a connection must have the same.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
