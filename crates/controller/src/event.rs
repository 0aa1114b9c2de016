//! All that can happen to a controller.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_array::ArraySpec;
use byway_protocol::{
    CallbackAnswer, CallbackQueueId, Error, Execute, Handle, OpId, Program, Registration, Regroup,
    Report, Result, SessionId, Upload, WorkerId,
};

#[cfg(doc)]
use crate::{Action, Controller, Response};
use crate::{Incarnation, Plan, Process};

/// The caller's name for a request, which its [`Action::Respond`] carries. No two may have the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// The input of [`Controller::handle`].
#[derive(Debug)]
pub enum Event {
    /// The time of [`Controller::next_timer`] has come.
    Timer,
    /// A process wants to be a worker. It is answered with [`Response::Joined`] or a refusal. Until
    /// then it is a spare.
    Join {
        /// Names the response.
        id: RequestId,
        /// What it says about itself.
        registration: Box<Registration>,
        /// The controller's end of its connection.
        local_ip: IpAddr,
    },
    /// A worker has sent a report.
    Report {
        /// The worker.
        from: Incarnation,
        /// The report.
        report: Report,
        /// The bytes that came with it.
        payload: Bytes,
    },
    /// A worker has sent something that the caller deals with itself, and so is alive.
    Heard(Incarnation),
    /// A worker's connection has closed, for this reason.
    Disconnected(Incarnation, String),
    /// A process that is or was a worker has ended.
    ProcessEnded {
        /// Its slot.
        worker: WorkerId,
        /// Its process id.
        pid: u32,
        /// How it ended, for the user.
        cause: String,
    },
    /// Whoever starts the workers of this slot has stopped trying.
    NoReplacement(WorkerId),
    /// The spare whose [`Join`](Self::Join) had this id has sent a heartbeat.
    SpareHeard(RequestId),
    /// Its connection has closed.
    SpareLeft(RequestId),
    /// A user wants a worker moved. It is answered with [`Response::Moved`], or with
    /// [`Response::Done`] if the worker has left without a successor.
    Drain(RequestId, WorkerId),
    /// The supervisor of this process cannot start the successor that it was asked for.
    NoSuccessor(Process),
    /// A worker has not answered a request outside all queues by the deadline, for this reason. It
    /// is replaced if no session would lose an array by that.
    Stuck(WorkerId, String),
    /// The controller's own process has notice, and so the whole job is about to be ended.
    Preempted,
    /// A worker's process has printed a line. The last few are shown if it is lost.
    Printed {
        /// Its slot.
        worker: WorkerId,
        /// Its process id.
        pid: u32,
        /// The line.
        line: String,
    },
    /// There is a folder for snapshots at this location, so the cluster can be suspended.
    SnapshotFolder(String),
    /// A client has connected, after the cluster has formed. No earlier session had this id.
    OpenSession(SessionId),
    /// A client has gone.
    CloseSession(SessionId),
    /// A client asks for something. A session's requests take effect in the order of these events.
    Request {
        /// Its session.
        session: SessionId,
        /// Names the response.
        id: RequestId,
        /// What it asks for.
        request: Request,
    },
    /// A client has been sent this error, and need not be reminded of it.
    ErrorShown(SessionId, Error),
    /// All bytes of one part of an upload are on their way to its workers.
    PartSent(OpId),
    /// The bytes of an upload will not come.
    UploadFailed(OpId, Error),
    /// The client has taken all bytes of the download that began as this op, or wants no more.
    DownloadEnded(SessionId, OpId),
    /// All workers have answered in a round of collecting counts.
    Collected(Box<crate::Collection>),
    /// The caller has done its own part of a [`Request::ExecutePlan`], and this is the run's status.
    PlanFinished(RequestId, Result<()>),
    /// A client is ready to run callbacks.
    OpenCallbackQueue(CallbackQueueId),
    /// It no longer is.
    CloseCallbackQueue(CallbackQueueId),
    /// A client has run a callback.
    CallbackAnswered {
        /// Its queue.
        queue: CallbackQueueId,
        /// The number of the call.
        number: u64,
        /// What it has made of it.
        answer: CallbackAnswer,
    },
}

/// What a session can ask for. The response is [`Response::Done`], unless another is named.
#[derive(Debug)]
pub enum Request {
    /// Makes arrays from host buffers, which [`Action::Feed`] calls for later.
    Upload(Vec<Upload>),
    /// Has a worker offer a single shard, or one replica. Gives [`Response::Downloading`].
    Download {
        /// The array.
        array: Handle,
        /// The number of the shard, which a partitioned array needs.
        shard: Option<u32>,
        /// The byte strides that the client wants.
        strides: Option<Vec<usize>>,
    },
    /// Has the download that began as this op offered again, since its worker was lost before the
    /// client had all its bytes. Responds when that has ended.
    DownloadAgain(OpId),
    /// Makes arrays from other arrays.
    Regroup {
        /// The old arrays.
        inputs: Vec<Handle>,
        /// The new ones.
        results: Vec<Handle>,
        /// Whether the old ones count as deleted afterwards.
        donate: bool,
        /// What to make.
        how: Regroup,
    },
    /// Makes arrays that hold an error, and fails with it.
    Fail(Vec<Handle>, Error),
    /// Responds when these arrays have their values, or one has failed.
    Wait(Vec<Handle>),
    /// Responds when an op has ended. It must follow the response that names the op at once.
    WaitForOp(OpId),
    /// Frees these arrays' data, and keeps their handles.
    Delete(Vec<Handle>),
    /// Forgets these handles.
    Destruct(Vec<Handle>),
    /// Gives [`Response::Deleted`].
    IsDeleted(Handle),
    /// Gives [`Response::Loaded`].
    Load(Executable),
    /// Forgets an executable. Its queued runs still take place.
    Unload(Handle),
    /// Queues a run of an XLA program, and gives [`Response::Started`] at once.
    Execute(Execute),
    /// The same for a plugin program, unless no plan could be made for it. The second id gets
    /// [`Response::Replies`] when the plan's work has ended, and [`Event::PlanFinished`] must follow.
    ExecutePlan(Execute, Result<(Box<Plan>, RequestId)>),
    /// Runs a plan on these arrays, and gives [`Response::Replies`] when its work has ended.
    RunPlan(Vec<Handle>, Box<Plan>),
    /// Responds when the run with this status handle has ended.
    FetchStatus(Handle),
    /// Responds when the session's next batch of requests may be read.
    Read,
    /// The client paces itself with [`Grant`](Self::Grant), so it is read for longer.
    Paced,
    /// The session gets the errors of lost workers at once from now on.
    DisableRecovery,
    /// Responds when the thread with this execution stream may launch again, with
    /// [`Response::Count`] of launches.
    Grant(u64),
    /// Names the queue through which the workers ask the client for its modules.
    ServeModules(CallbackQueueId),
    /// Waits for the callbacks, colocated calls and saves so far. Gives [`Response::Finished`].
    Finish {
        /// How long to wait at most.
        timeout: Option<Duration>,
        /// Only the colocated calls of this execution stream.
        stream: Option<u64>,
    },
    /// A first Ctrl-C: notes which work is queued.
    Mark,
    /// Waits at most this long for the marked work. Gives [`Response::Count`] of what is left.
    Settle(Option<Duration>),
    /// A second Ctrl-C: fails the ops that have not been sent, and the marked launches, with this.
    /// It also gives up a recovery.
    Interrupt(Error),
}

/// What a session can run.
#[derive(Debug)]
pub enum Executable {
    /// A compiled program, with the types of its results.
    Xla(Arc<Program>, Arc<[Arc<ArraySpec>]>),
    /// A program whose runs come with a plan.
    Plugin {
        /// The arguments that a run consumes.
        donated: Vec<u32>,
    },
}
