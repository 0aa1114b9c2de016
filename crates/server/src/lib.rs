//! The controller's I/O: gRPC for clients, links to workers, and status.
//!
//! One port serves everything; a connection's first bytes say what it is. All state sits behind one
//! lock, which is never held across an await.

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
mod mailboxes;
mod plan;
mod plugins;
mod profile;
mod rendezvous;
mod roster;
mod session;
mod stalls;
mod status;
mod tally;
mod uploads;
mod web;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use byway_link::{Address, Code, Error, MAGIC, Result, Role, WorkerId};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{broadcast, mpsc};

use crate::hub::Hub;

/// A connection that sends nothing for this long after it opens is dropped.
const GREETING: Duration = Duration::from_secs(10);

/// How to run a controller.
#[derive(Debug, Clone)]
pub struct Options {
    /// Where to listen. Port 0 picks a free one.
    pub listen: Address,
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
    /// Whether [`Server::process_ended`] will say why a worker's connection has closed.
    pub supervised: bool,
}

/// A change in the cluster.
#[derive(Debug, Clone)]
pub enum Event {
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
        let listen = &options.listen;
        let refuse =
            |error| Error::new(Code::Unavailable, format!("cannot listen on {listen}: {error}"));
        let listener =
            TcpListener::bind((listen.host.as_str(), listen.port)).await.map_err(refuse)?;
        let address = listener.local_addr()?;
        if !address.ip().is_loopback() {
            let message = format!(
                "cannot listen on {listen}: whoever connects can run code on the workers, \
                 so byway listens only on loopback"
            );
            return Err(Error::new(Code::PermissionDenied, message));
        }
        let hub = Arc::new(Hub::new(options));
        tokio::spawn(links::keep_time(hub.clone()));
        tokio::spawn(accept(hub.clone(), listener));
        Ok(Self { hub, address })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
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

async fn accept(hub: Arc<Hub>, listener: TcpListener) {
    let (grpc, connections) = mpsc::unbounded_channel();
    tokio::spawn(grpc::serve(hub.clone(), connections));
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(route(hub.clone(), stream, grpc.clone()))),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn route(hub: Arc<Hub>, stream: TcpStream, grpc: mpsc::UnboundedSender<TcpStream>) {
    let mut first = [0; 2];
    let peeked = tokio::time::timeout(GREETING, stream.peek(&mut first)).await;
    let Ok(Ok(count @ 1..)) = peeked else { return };
    if web::is_http(&first[..count]) {
        return web::serve(hub, stream).await;
    }
    if first[0] != MAGIC[0] {
        let _ = stream.set_nodelay(true);
        let _ = grpc.send(stream);
        return;
    }
    match byway_link::accept(stream).await {
        Ok((Role::Worker, inbox, outbox)) => links::serve(hub, inbox, outbox).await,
        Ok((Role::Client, inbox, outbox)) => calls::serve(hub, inbox, outbox).await,
        Ok((Role::Peer, ..)) => {}
        Err(error) => tracing::warn!("refused a connection: {error}"),
    }
}
