//! All that a controller can want done.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_array::ArraySpec;
use byway_protocol::{
    CallbackMessage, CallbackQueueId, Command, Error, EventKind, Handle, KeptId, OpId, Program,
    ProgramId, Result, SessionId, Welcome, WorkerId,
};

use crate::{CodeDelivery, Incarnation, Process, RequestId, TeamDelivery, WorkerSet};
#[cfg(doc)]
use crate::{Controller, Event};

/// The output of [`Controller::poll`]. Actions must be carried out in their order.
#[derive(Debug)]
pub enum Action {
    /// Write this to each of these workers.
    Send(WorkerSet, Command),
    /// Write this to some workers by way of their leaders, and to the rest directly.
    Relay {
        /// The command.
        command: Command,
        /// The teams that get it as a shared command.
        teams: Vec<TeamDelivery>,
        /// The workers that get it as it is.
        direct: Vec<WorkerId>,
    },
    /// Write the code of this program, which has been announced, to each of these workers.
    SendCode(ProgramId, Arc<Program>, Vec<CodeDelivery>),
    /// Write what has been left for later to these workers now.
    Flush(Vec<WorkerId>),
    /// Tell the process that has asked to join that it is a spare, with heartbeats this far apart.
    Standby(RequestId, Duration),
    /// Tell a worker that has joined its place in the cluster.
    Welcome(Welcome),
    /// Answer the request with this number of a worker, if it is still connected.
    Answer(Incarnation, u64, Result<Bytes>),
    /// Answer a request of the caller's.
    Respond(RequestId, Result<Response>),
    /// Send each of these host buffers to its workers, as the parts of an upload in this order.
    /// Each ends in [`Event::PartSent`] or [`Event::UploadFailed`].
    Feed(SessionId, OpId, Vec<(Handle, WorkerSet)>, Feed),
    /// Drop the bytes of the uploads that began as these ops, and the shares of these buffers.
    Forget(SessionId, Vec<OpId>, Vec<KeptId>),
    /// Remove the files with these names from the snapshot folder at this location.
    RemoveFiles(String, Vec<String>),
    /// A session has begun to wait for a recovery, or no longer does.
    Recovering(SessionId, bool),
    /// Tell this session's script of a preemption.
    Preempt(SessionId),
    /// Take these host buffers from the client, and throw them away.
    Discard(SessionId, Vec<Handle>),
    /// Put this in a client's callback queue.
    Callback(CallbackQueueId, CallbackMessage),
    /// A worker has come or gone. The connection of one that is lost must be closed.
    Membership(MembershipChange),
    /// Tell the operator of this stall, and what the workers' threads are doing.
    Stalled(String),
    /// Tell the operator.
    Warn(String),
    /// Add this to the status's timeline.
    Record(EventKind, String),
}

/// Where the bytes of an upload come from, and what becomes of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feed {
    /// They come from the client, and only pass through.
    Once,
    /// They come from the client. The caller keeps them, under the op that the upload began as, and
    /// reads them to their end even if the op fails.
    Keep(OpId),
    /// They are those that have been kept, or are being read, under this op.
    Again(OpId),
}

/// A change in who the workers are.
#[derive(Debug, Clone)]
pub enum MembershipChange {
    /// Before the first welcome, each slot has been given to the process that was in the one named
    /// here. A slot keeps the number of its incarnation.
    Renumbered(Vec<WorkerId>),
    /// A process on this host has taken this slot.
    Joined(WorkerId, String),
    /// This worker can take work.
    Up(WorkerId),
    /// Every slot has had a worker that was up, so clients can be served from now on.
    Formed,
    /// A process has found no slot, and waits for one.
    SpareWaiting(Process),
    /// It no longer does, for this reason.
    SpareLost(Process, String),
    /// This worker has notice, and its supervisor is to start the process that will follow it.
    SuccessorWanted(Process),
    /// A process that had notice is no longer needed, and must be told to exit.
    Released {
        /// Its slot.
        worker: WorkerId,
        /// The process.
        process: Process,
        /// What the requests that it has not answered fail with.
        error: Error,
    },
    /// A process is no longer a worker.
    Lost {
        /// Its slot.
        worker: WorkerId,
        /// Its process id.
        pid: u32,
        /// The number of its supervisor.
        supervisor: Option<u32>,
        /// Why.
        cause: String,
        /// What everything that needed it fails with.
        error: Error,
        /// Whether it had come up.
        was_up: bool,
    },
}

/// What a request is answered with.
#[derive(Debug, PartialEq)]
pub enum Response {
    /// It has succeeded.
    Done,
    /// The process has this slot.
    Joined(Incarnation),
    /// The slot has gone to this process, which is up.
    Moved(Process),
    /// Whether the array was deleted or donated.
    Deleted(bool),
    /// The handle of the new executable.
    Loaded(Handle),
    /// The run is queued.
    Started {
        /// Its last op.
        op: Option<OpId>,
        /// The handles of its results, if the client has left the choice to the controller.
        handles: Option<Box<NewHandles>>,
    },
    /// The download is queued.
    Downloading {
        /// Its op.
        op: OpId,
        /// Whether it is small and waits for at most one brief program.
        is_imminent: bool,
    },
    /// For each task of a plan, the replies of its workers that were not empty.
    Replies(Vec<Vec<Bytes>>),
    /// A number.
    Count(u64),
    /// The wait for a script's effects is over.
    Finished {
        /// How many have not ended.
        unfinished: usize,
        /// The errors of colocated calls that the client has not been sent.
        errors: Vec<String>,
    },
}

/// What the controller has named for the first run of an executable.
#[derive(Debug, PartialEq)]
pub struct NewHandles {
    /// The results.
    pub results: Vec<(Handle, Arc<ArraySpec>)>,
    /// The run's status.
    pub status: Option<Handle>,
}
