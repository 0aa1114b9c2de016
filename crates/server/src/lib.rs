//! The controller's I/O: gRPC for clients, links to workers, and status.
//!
//! One port serves everything; a connection's first bytes say what it is. All state sits behind one
//! lock, which is never held across an await.

mod accepted;
mod batches;
mod calibration;
mod calls;
mod compile;
mod disk_cache;
mod downloads;
mod execute;
mod grpc;
mod hashes;
mod hub;
mod links;
mod logs;
mod mailboxes;
mod plan;
mod plugins;
mod profile;
mod reach;
mod refusal;
mod rendezvous;
mod replies;
mod roster;
mod script;
mod session;
mod stalls;
mod status;
mod tally;
mod teams;
mod tunnel;
mod uploads;
mod web;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use byway_link::{Address, Arrival, Credentials, Gate, Protocol, Result, Role, Stranger, WorkerId};
use tokio::sync::{broadcast, mpsc};

use crate::accepted::Accepted;
use crate::hub::Hub;

pub use logs::LogFolder;
pub use teams::LARGEST_TEAM;
pub use tunnel::open_tunnel;

/// How to run a controller.
#[derive(Debug, Clone)]
pub struct Options {
    /// Where to listen. Port 0 picks a free one.
    pub listen: Address,
    /// What others may prove themselves with. Any address but loopback takes them.
    pub credentials: Option<Credentials>,
    /// How many workers make the cluster.
    pub workers: u32,
    /// Into how many equal slices they are grouped.
    pub slices: u32,
    /// A worker that is silent for this long is lost.
    pub heartbeat_timeout: Duration,
    /// A launch that has been first in line for this long is reported as stalled.
    pub stall_warning: Duration,
    /// One that has been for this long fails.
    pub launch_deadline: Option<Duration>,
    /// A callback fails if its client has not answered for this long while other clients wait.
    pub client_timeout: Duration,
    /// Where compiled programs are kept between runs.
    pub cache_dir: Option<PathBuf>,
}

impl Options {
    /// How long a connection to another machine may be silent. The heartbeats give up first, since
    /// they can say which worker is to blame.
    fn patience(&self) -> Duration {
        (3 * self.heartbeat_timeout).max(Duration::from_secs(10))
    }
}

/// A change in the cluster.
#[derive(Debug, Clone)]
pub enum Event {
    /// A process on this host has taken this slot.
    Joined(WorkerId, String),
    /// This worker can take work.
    Up(WorkerId),
    /// The process with this id is no longer this worker, for this reason.
    Lost(WorkerId, u32, String),
}

/// A running controller. It serves until its runtime ends.
#[derive(Clone)]
pub struct Server {
    hub: Arc<Hub>,
    address: SocketAddr,
}

impl Server {
    /// Starts listening on the current runtime.
    pub async fn start(options: Options) -> Result<Self> {
        Self::start_with_teams(options, None).await
    }

    /// Like [`start`](Self::start), with so many workers behind each one that passes commands on.
    pub async fn start_with_teams(options: Options, team_size: Option<u32>) -> Result<Self> {
        let gate = Gate::open(&options.listen, options.credentials.clone(), options.patience());
        let gate = gate.await?;
        let (address, hub) = (gate.address(), Arc::new(Hub::new(options, team_size)));
        let (grpc, connections) = mpsc::unbounded_channel();
        tokio::spawn(links::keep_time(hub.clone()));
        tokio::spawn(grpc::serve(hub.clone(), connections));
        let routed = hub.clone();
        tokio::spawn(gate.serve(move |arrival| route(routed.clone(), arrival, grpc.clone())));
        Ok(Self { hub, address })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The credentials that a worker on this machine needs in order to join.
    pub fn local_credentials(&self) -> Option<&Credentials> {
        self.hub.options.credentials.as_ref().filter(|_| !self.address.ip().is_loopback())
    }

    /// The slots that have no worker.
    pub fn missing(&self) -> Vec<WorkerId> {
        self.hub.lock().roster.missing().collect()
    }

    /// Waits until every worker has been up once, from when on clients are served.
    pub async fn formed(&self) {
        self.hub.cluster().await;
    }

    /// The changes from now on.
    pub fn events(&self) -> broadcast::Receiver<Event> {
        self.hub.lock().roster.events.subscribe()
    }

    /// Notes that the workers are about to be ended, so that their loss is no news.
    pub fn stop(&self) {
        self.hub.lock().roster.is_stopping = true;
    }

    /// Declares a worker lost, if this process still is that worker. `cause` is shown to users.
    pub fn process_ended(&self, worker: WorkerId, pid: u32, cause: &str) {
        let mut state = self.hub.lock();
        if let Some(incarnation) = state.roster.incarnation_of(worker, pid) {
            state.lose(worker, incarnation, cause);
        }
    }
}

async fn route(hub: Arc<Hub>, arrival: Arrival, grpc: mpsc::UnboundedSender<Accepted>) {
    let (role, stream) = match arrival {
        Arrival::Stranger(Stranger { protocol: Protocol::Http, stream, why }) => {
            return web::serve(hub, stream, Err(why)).await;
        }
        Arrival::Stranger(Stranger { protocol, stream, why }) => {
            return refusal::refuse(protocol, stream, why).await;
        }
        Arrival::Owner(Protocol::Grpc, stream) => (Role::Grpc, stream),
        Arrival::Owner(Protocol::Http, stream) => (Role::Http, stream),
        Arrival::Link(knock) => match (knock.role, knock.admit().await) {
            (role, Ok(stream)) => (role, stream),
            (_, Err(_)) => return,
        },
    };
    match role {
        Role::Grpc => drop(grpc.send(Accepted(stream))),
        Role::Http => web::serve(hub, stream, Ok(())).await,
        Role::Worker => links::serve(hub, stream).await,
        Role::Client => {
            let (inbox, outbox) = stream.into_link();
            calls::serve(hub, inbox, outbox).await
        }
        Role::Peer | Role::Leader => {}
    }
}
