//! The controller, the tables that its actions need, and who waits for each of its responses.

use std::sync::Arc;
use std::time::Instant;

use byway_array::DeviceList;
use byway_controller::{Controller, Event, Incarnation, Request, RequestId, Response, WorkerSet};
use byway_ifrt::ReplyTo;
use byway_protocol::{Handle, OpId, Result, SessionId, WorkerId};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use crate::logs::{self, Logs};
use crate::options::Options;
use crate::state::callbacks::CallbackQueues;
use crate::state::counters::Counters;
use crate::state::downloads::{Downloads, Offer};
use crate::state::imports::Imports;
use crate::state::links::{Link, Links};
use crate::state::membership::Membership;
use crate::state::rendezvous::Rendezvous;
use crate::state::sessions::Sessions;

pub struct Core {
    pub links: Links,
    pub sessions: Sessions,
    pub downloads: Downloads,
    pub callbacks: CallbackQueues,
    pub imports: Imports,
    pub membership: Membership,
    pub counters: Counters,
    pub logs: Logs,
    pub(super) stall_reported: Arc<tokio::sync::Notify>,
    pub(super) rendezvous: Rendezvous,
    pub(super) controller: Controller,
    pub(super) now: Instant,
    pub(super) waiters: FxHashMap<RequestId, Waiter>,
    last_request: u64,
}

/// A request of a JAX client that has yet to be answered.
#[derive(Clone, Copy)]
pub struct Caller {
    pub session: SessionId,
    pub reply_to: ReplyTo,
    /// Whether the client goes on without the answer.
    pub is_streamed: bool,
}

/// What becomes of a response of the controller.
pub enum Waiter {
    Nobody,
    Task(oneshot::Sender<Result<Response>>),
    Client(Caller),
    /// A run's status. The client fetches it unasked, so its error may never reach the script.
    Status(Caller),
    /// A launch of the program with this name, whose time in the queue goes into a trace.
    TracedLaunch(Caller, Arc<str>),
    EndOfSpan(OpId),
    /// A download into this host buffer is to be queued.
    Download(Caller, Handle),
    /// Its op is to end, and the client to be told then.
    Offer(Caller, Handle, OpId),
    /// Its op is to end, and the client has been told already.
    Lookup(OpId, oneshot::Sender<Result<Offer>>),
    /// A direct download is to be queued.
    Direct(SessionId, oneshot::Sender<Result<Offer>>),
    Join(Box<Link>, oneshot::Sender<Incarnation>),
}

impl Core {
    pub(super) fn new(options: &Options) -> Self {
        let (now, cluster) = (Instant::now(), &options.cluster);
        Self {
            links: Links::new(cluster.workers),
            sessions: Sessions::default(),
            downloads: Downloads::default(),
            callbacks: CallbackQueues::default(),
            imports: Imports::new(&options.imports),
            membership: Membership::new(cluster.clone()),
            counters: Counters::new(cluster.workers),
            logs: Logs::default(),
            stall_reported: Arc::default(),
            rendezvous: Rendezvous::default(),
            controller: Controller::new(cluster.clone(), now),
            now,
            waiters: FxHashMap::default(),
            last_request: 0,
        }
    }

    pub fn controller(&self) -> &Controller {
        &self.controller
    }

    pub fn workers_of(&mut self, devices: &DeviceList) -> Result<WorkerSet> {
        self.controller.workers_of(devices)
    }

    pub fn handle(&mut self, event: Event) {
        self.controller.handle(self.now, event);
    }

    /// An id whose response goes to this waiter.
    pub fn expect(&mut self, waiter: Waiter) -> RequestId {
        self.last_request += 1;
        self.waiters.insert(RequestId(self.last_request), waiter);
        RequestId(self.last_request)
    }

    pub fn request(&mut self, session: SessionId, request: Request, waiter: Waiter) {
        let id = self.expect(waiter);
        self.handle(Event::Request { session, id, request });
    }

    /// Answers a JAX client, unless its session has ended.
    pub fn respond(&mut self, caller: Caller, result: Result<byway_ifrt::Response<'_>>) {
        if let Err(error) = &result {
            self.handle(Event::ErrorShown(caller.session, error.clone()));
        }
        self.send_response(caller, result);
    }

    pub(super) fn send_response(
        &mut self,
        caller: Caller,
        result: Result<byway_ifrt::Response<'_>>,
    ) {
        if let Ok(session) = self.sessions.find(caller.session) {
            session.responses.push(caller.reply_to, result, caller.is_streamed);
        }
    }

    /// Takes a line that a worker has printed, for one session or for none in particular.
    pub fn log(&mut self, worker: WorkerId, pid: u32, session: Option<SessionId>, text: &str) {
        if session.is_some() || !logs::is_noise(text) {
            self.handle(Event::Printed { worker, pid, line: text.into() });
            self.logs.print(worker, session, text);
        }
    }
}
