//! Requests from the `byway` command and the client package. They never wait behind a session.
//!
//! A connection carries one request at a time. The response is a `Result` of the encoded value
//! that the request names, or of `()`.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{CallbackQueueId, LogRequest, Output, Ticket, WorkerId};

/// What can be asked of a controller from outside a JAX session.
#[derive(Debug, Serialize, Deserialize)]
pub enum AdminRequest {
    /// Gives the [`Status`](crate::Status).
    Status,
    /// Gives the cluster's [`Readiness`]. It asks nothing of the workers.
    Readiness,
    /// Gives the text that says what every worker and its Python threads are doing.
    Stacks,
    /// Gives a device's bytes in use, their peak, and its part of the budget. Only its worker is asked.
    Memory(byway_array::DeviceId),
    /// Gives a worker notice, and waits for the end of its drain. Gives the host and process id of
    /// its successor, if it has one.
    Drain(WorkerId),
    /// Gives the name of the platform, once the cluster has formed.
    Platform,
    /// Gives the JSON that lists the tensors of the safetensors model at this location.
    DescribeSafetensors(String),
    /// Opens a calibration sink on every worker, which lasts as long as this connection.
    OpenCalibration {
        /// The sink's id in the programs that write to it.
        sink: u64,
    },
    /// Gives the encoded statistics of this connection's calibration.
    ReadCalibration,
    /// Gives the id of a new callback queue, which lasts as long as this connection.
    OpenCallbackQueue,
    /// Waits for the next [`CallbackMessage`] of a queue.
    TakeCallback(CallbackQueueId),
    /// Gives a worker the result of the call with this number.
    AnswerCallback(CallbackQueueId, u64, CallbackAnswer),
    /// Adds to a worker's log.
    WriteLogs(Output),
    /// Gives a list of [`LogLine`](crate::LogLine)s.
    ReadLogs(LogRequest),
    /// Waits for the next lines of the logs or the session that this connection follows. The list
    /// is empty at the end.
    NextLines,
    /// Starts a trace with these options in JSON, which lasts no longer than this connection.
    StartProfile(String),
    /// Ends this connection's trace, and gives its files and warnings.
    StopProfile,
    /// Gives the [`TraceClock`] of the newest trace.
    ProfileClock,
    /// A request about the session with this secret, which JAX knows as `byway_session`.
    Session(u64, SessionRequest),
}

/// Whether a new script would find all its workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Readiness {
    /// All are up, and none is about to leave.
    Whole,
    /// Some have yet to come or to be replaced.
    Incomplete,
    /// A supervisor has given up a slot, or the controller is about to be ended.
    Abandoned,
}

/// What the client package asks for its script.
#[derive(Debug, Serialize, Deserialize)]
pub enum SessionRequest {
    /// The client has the package, and so paces itself. This is its process id.
    Attach(u32),
    /// The script deals with lost workers itself, and wants their errors at once.
    DisableRecovery,
    /// Waits until the thread with this execution stream may launch again, and gives how often.
    Grant(u64),
    /// Waits for the callbacks, colocated calls and saves that have been started. Gives how many
    /// are unfinished, and the errors of colocated calls that the script has not seen.
    Finish {
        /// How long to wait at most.
        timeout: Option<Duration>,
        /// Only the colocated calls of this execution stream.
        stream: Option<u64>,
    },
    /// Gives shards of the array that a ticket stands for, in this order. Their bytes are the
    /// payloads of empty responses, and a response without a payload follows them.
    Download {
        /// The launch id of the run that was given the array.
        ticket: Ticket,
        /// The numbers of the shards.
        shards: Vec<u32>,
    },
    /// Announces the host buffers of an upload. After the response, each chunk follows as a payload
    /// of `Some(part)`, and then a `None`, which gets a second response.
    Upload {
        /// The launch id of the run that makes the array.
        ticket: Ticket,
        /// How many there are.
        parts: u32,
        /// The bytes of each.
        size: u64,
    },
    /// Sets the logging levels that go with each colocated call.
    SetLogging(Bytes),
    /// Has this connection follow what the workers print for the session.
    FollowOutput,
    /// Waits, but not for long, until what the workers have printed so far has been taken.
    DrainOutput,
    /// Names the queue through which the workers ask for the script's modules.
    ServeModules(CallbackQueueId),
    /// Imports a module on all workers, also on those that join later.
    Import(Bytes),
    /// Fails the requests that wait for a compiler.
    CancelCompiles,
    /// Gives whether the script has been given the error with this text, other than in a status.
    WasShown(String),
    /// A first Ctrl-C: notes which work is queued.
    Mark,
    /// Waits at most this long for the marked work, and gives how much of it is left.
    Settle(Option<Duration>),
    /// A second Ctrl-C: drops the queued work.
    Interrupt,
    /// Gives a worker's variables that concern XLA, as JSON.
    Environment,
    /// Gives how often a worker has come or gone, and whether all are up. It waits for as long as
    /// that count is the one given here.
    Membership(Option<u64>),
    /// Gives how often the script has been told of a preemption, once that is more than this.
    Preemptions(u64),
    /// Compiles a program again, and gives the name and contents of each file that XLA dumps.
    Dump {
        /// Its StableHLO.
        module: Bytes,
        /// Its compile options.
        options: Bytes,
        /// XLA's flags about what to dump.
        flags: Vec<(String, String)>,
    },
}

/// What a client finds in its callback queue.
#[derive(Debug, Serialize, Deserialize)]
pub enum CallbackMessage {
    /// A worker waits for the result of the call with this number.
    Call(u64, Bytes),
    /// The executable with this group of callbacks is gone, and its last launch has ended.
    Unloaded(u64),
}

/// What a client has made of a call.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CallbackAnswer {
    /// What the worker is told.
    pub body: Bytes,
    /// Whether the callback has succeeded and returned no arrays.
    pub is_void: bool,
}

/// What a client needs to line its own trace up with the cluster's.
#[derive(Debug, Serialize, Deserialize)]
pub struct TraceClock {
    /// The time on the controller's clock.
    pub now_ns: i64,
    /// When the trace began, by that clock.
    pub origin_ns: i64,
    /// The name of the trace's folder, if it has one yet.
    pub run: Option<String>,
}
