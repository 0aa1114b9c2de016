//! The controller's decisions, as a state machine without I/O or clock.
//!
//! Requests and reports come in as method calls, and [`Controller::poll`] hands back what to do.
//! Nothing is dispatched before a poll, so a caller that makes many calls first gets larger batches
//! and more buffers reused in place.
//!
//! Invariants:
//! 1. An op is sent to its workers only after every op that it waits for there has been sent, so
//!    the workers cannot deadlock.
//! 2. Launches reach all workers in one global order.
//! 3. The unfinished collective launches on a worker all span the same set of workers, so aborting
//!    that worker's collectives harms no launch of another group.
//! 4. Every op ends in success or an error, and an error reaches all that depends on it.

mod arrays;
mod buffers;
mod failure;
mod handles;
mod interrupt;
mod ops;
mod placement;
mod progress;
mod run_ahead;
mod schedule;
mod submit;
mod transfer;

use std::collections::VecDeque;

use byway_link::{Command, Epoch, Error, OpId, ProgramId, Result, SessionId, Topology, WorkerId};
use rustc_hash::FxHashMap;

pub use arrays::Array;
pub use failure::Explain;
pub use ops::{Activity, WaitId};
pub use placement::WorkerSet;
pub use progress::FrontLaunch;
pub use run_ahead::{Grant, MIN_LAUNCHES_AHEAD};
pub use submit::{Bodies, FeatureTask};

/// What the caller must do.
#[derive(Debug)]
pub enum Action {
    /// Send this to each of these workers that is connected.
    Send(WorkerSet, Command),
    /// Send this upload's chunks to its workers, then call [`Controller::fed`].
    Feed(OpId),
    /// This upload has failed, and the rest of its bytes are not wanted.
    Abandon(OpId),
    /// A wait has ended.
    Resolve(WaitId, Result<()>),
    /// This session, which was full, may submit again.
    Room(SessionId),
}

/// How far the controller lets work run ahead.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The unfinished ops at which a session counts as full.
    pub session_ops: usize,
    /// The estimated work that a worker may have queued, in microseconds. It is also about how long
    /// one session's launch waits behind those of another.
    pub window_micros: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { session_ops: 1024, window_micros: 30_000 }
    }
}

/// Knows where every shard is, orders all work, and decides what has failed.
pub struct Controller {
    limits: Limits,
    placements: placement::Placements,
    workers: Vec<Worker>,
    sessions: FxHashMap<SessionId, Session>,
    buffers: buffers::Buffers,
    programs: FxHashMap<ProgramId, schedule::LoadedProgram>,
    ops: ops::Ops,
    queue: schedule::Queue,
    suspects: failure::Suspects,
    epoch: Epoch,
    last_id: u64,
    actions: VecDeque<Action>,
}

#[derive(Clone)]
struct Worker {
    /// Why it cannot take work, unless it can.
    down: Option<Error>,
    /// The estimated microseconds of the launches that it has been sent and not finished.
    load: u64,
    /// The workers of its unfinished collective launches.
    group: Option<WorkerSet>,
}

#[derive(Default)]
struct Session {
    /// An array, the error that took its place, or `None` once it was deleted or donated.
    arrays: FxHashMap<byway_ifrt::Handle, Option<Result<Array>>>,
    /// Its newest launch on each worker that has not been sent yet.
    last_launch: FxHashMap<WorkerId, OpId>,
    /// Its newest task in each lane that has not been sent yet.
    last_in_lane: FxHashMap<u64, OpId>,
    unfinished: usize,
    full: bool,
}

impl Controller {
    /// A controller whose workers are all up.
    pub fn new(topology: Topology, limits: Limits) -> Self {
        Self {
            limits,
            workers: vec![Worker { down: None, load: 0, group: None }; topology.workers().len()],
            placements: placement::Placements::new(topology),
            sessions: FxHashMap::default(),
            buffers: buffers::Buffers::default(),
            programs: FxHashMap::default(),
            ops: ops::Ops::default(),
            queue: schedule::Queue::default(),
            suspects: failure::Suspects::default(),
            epoch: Epoch(0),
            last_id: 0,
            actions: VecDeque::new(),
        }
    }

    /// The next thing to do, if there is any.
    pub fn poll(&mut self) -> Option<Action> {
        if self.actions.is_empty() {
            self.dispatch();
            self.buffers.flush(&mut self.actions);
        }
        self.actions.pop_front()
    }

    /// Which worker holds which devices.
    pub fn topology(&self) -> &Topology {
        self.placements.topology()
    }

    /// The epoch of the launches that are sent from now on.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Opens a session without arrays.
    pub fn open_session(&mut self) -> SessionId {
        let id = SessionId(self.next_id());
        self.sessions.insert(id, Session::default());
        id
    }

    /// Whether the caller should take no more requests from a session until [`Action::Room`].
    pub fn is_full(&self, session: SessionId) -> bool {
        self.sessions.get(&session).is_some_and(|session| session.full)
    }

    /// How many arrays and unfinished ops a session has.
    pub fn session_size(&self, session: SessionId) -> (usize, usize) {
        self.sessions.get(&session).map_or((0, 0), |s| (s.arrays.len(), s.unfinished))
    }

    /// Whether nothing at all is left of past sessions and their work.
    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty()
            && self.buffers.is_empty()
            && self.programs.is_empty()
            && self.ops.is_empty()
            && self.suspects.is_empty()
            && self.workers.iter().all(|worker| worker.load == 0 && worker.group.is_none())
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn send(&mut self, workers: WorkerSet, command: Command) {
        self.actions.push_back(Action::Send(workers, command));
    }
}
