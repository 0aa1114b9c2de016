//! The server's shared state, and the loop that carries out the controller's actions.

mod scheduled;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::Bytes;
use byway_controller::{Action, Controller, Limits, WaitId};
use byway_ifrt::Cluster;
use byway_link::{Code, Command, Error, OpId, Query, Result, SessionId, Topology, WorkerId};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use tokio::sync::{oneshot, watch};

use crate::session::Session;
use crate::{Options, compile, downloads, mailboxes, rendezvous, roster, teams, uploads};

pub struct Hub {
    pub options: Options,
    pub cache: compile::Cache,
    /// Set once every worker has been up.
    pub cluster: watch::Sender<Option<Arc<Cluster>>>,
    pub trace: crate::profile::Slot,
    state: Mutex<State>,
}

pub struct State {
    /// Has no devices until every worker has joined.
    pub controller: Controller,
    pub roster: roster::Roster,
    pub teams: teams::Teams,
    pub sessions: FxHashMap<SessionId, Session>,
    /// The sessions by the secret that their host buffers come with.
    pub secrets: FxHashMap<u64, SessionId>,
    pub uploads: uploads::Uploads,
    pub downloads: downloads::Downloads,
    pub store: rendezvous::Store,
    pub mailboxes: mailboxes::Mailboxes,
    pub logs: crate::logs::Logs,
    pub imports: crate::script::Imports,
    pub stalls: crate::stalls::Stalls,
    pub committers: crate::plugins::persistence::Committers,
    /// What the workers have replied to the tasks of unfinished plans.
    pub replies: FxHashMap<OpId, Vec<(WorkerId, Bytes)>>,
    /// The array bytes that have passed through this process.
    pub relayed_bytes: u64,
    pub tally: crate::tally::Tally,
    waits: FxHashMap<WaitId, Continuation>,
}

type Continuation = Box<dyn FnOnce(&mut State, Result<()>) + Send>;

/// The locked state. The controller's actions are carried out when it is dropped, so whatever is
/// done under one lock goes out as one batch.
pub struct Locked<'a>(MutexGuard<'a, State>);

impl Hub {
    pub fn new(options: Options, team_size: Option<u32>) -> Self {
        let state = State {
            controller: Controller::new(Topology::new([]), Limits::default()),
            roster: roster::Roster::new(options.workers, options.slices),
            teams: teams::Teams::new(options.workers, team_size),
            sessions: FxHashMap::default(),
            secrets: FxHashMap::default(),
            uploads: uploads::Uploads::default(),
            downloads: downloads::Downloads::default(),
            store: rendezvous::Store::default(),
            mailboxes: mailboxes::Mailboxes::default(),
            logs: Default::default(),
            imports: Default::default(),
            stalls: Default::default(),
            committers: Default::default(),
            replies: FxHashMap::default(),
            relayed_bytes: 0,
            tally: crate::tally::Tally::new(options.workers),
            waits: FxHashMap::default(),
        };
        let cache = compile::Cache::new(options.cache_dir.clone());
        Self {
            options,
            cache,
            cluster: watch::Sender::new(None),
            trace: Default::default(),
            state: Mutex::new(state),
        }
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked(self.state.lock())
    }

    /// Waits until every worker has been up once.
    pub async fn cluster(&self) -> Arc<Cluster> {
        let mut changes = self.cluster.subscribe();
        let formed = changes.wait_for(Option::is_some).await.expect("the hub holds the sender");
        formed.clone().expect("it was waited for")
    }

    /// Asks a worker outside every queue. The query is sent at once, and fails if the worker is lost.
    pub fn query(
        &self,
        worker: WorkerId,
        query: Query,
    ) -> impl Future<Output = Result<Bytes>> + use<> {
        let reply = self.lock().roster.query(worker, query);
        async move { reply.await.unwrap_or_else(|_| Err(Error::new(Code::Unavailable, "no reply"))) }
    }
}

impl State {
    /// Calls `next` when a wait of the controller ends.
    pub fn then(
        &mut self,
        wait: WaitId,
        next: impl FnOnce(&mut State, Result<()>) + Send + 'static,
    ) {
        self.waits.insert(wait, Box::new(next));
    }

    /// A wait of the controller as a future.
    pub fn outcome(&mut self, wait: WaitId) -> impl Future<Output = Result<()>> + use<> {
        let (sender, outcome) = oneshot::channel();
        self.then(wait, |_, result| drop(sender.send(result)));
        async { outcome.await.expect("every wait is resolved") }
    }

    /// Encodes a command once for all these workers.
    pub fn send(&mut self, workers: &[WorkerId], command: &Command, payload: &[u8]) {
        if let Command::Launch(launch) = command {
            byway_spans::advance(launch.op.0, byway_spans::Track::Launch);
        }
        self.teams.send(&self.roster, workers, command, payload);
    }

    fn act(&mut self) {
        while let Some(action) = self.controller.poll() {
            match action {
                Action::Send(workers, command) => {
                    if let Command::Unload(program) = command {
                        self.mailboxes.unloaded(program);
                    }
                    self.send(&workers, &command, &[]);
                }
                Action::Feed(upload) => self.feed(upload),
                Action::Abandon(upload) => self.abandon(upload),
                Action::Resolve(wait, result) => {
                    if let Some(next) = self.waits.remove(&wait) {
                        next(self, result);
                    }
                }
                Action::Room(session) => {
                    if let Some(session) = self.sessions.get(&session) {
                        session.room.notify_waiters();
                    }
                }
            }
        }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.0.act();
    }
}

/// A number that nobody can guess.
pub fn secret() -> u64 {
    getrandom::u64().expect("the system has no source of randomness")
}
