//! The rendezvous store as an engine sees it: a private socket, through which its calls go to the
//! controller.
//!
//! An engine that lasts through epochs watches it as XLA's list of tasks. In each epoch all tasks
//! have new incarnations, and XLA aborts the communicators of the old ones.

use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use byway_protocol::{ControllerRequest, Epoch, Result};
use byway_transport::HANDSHAKE_TIMEOUT;
use tokio::net::unix::UCred;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};

use crate::{Platform, Setup};

#[allow(missing_docs, clippy::all)]
mod proto {
    tonic::include_proto!("xla.coordination");
}

use proto::coordination_service_server::{CoordinationService, CoordinationServiceServer};

/// XLA's `TaskState` of a task that runs.
const CONNECTED: i32 = 3;

/// How long an engine may take to abort its communicators.
const ABORTING: Duration = Duration::from_secs(30);

/// Serves until it is dropped, which also fails the calls that still wait.
pub struct Rendezvous {
    /// The socket as a gRPC target.
    pub target: String,
    epoch: watch::Sender<Epoch>,
    /// The version of the list of tasks that the engine has acted on, if it has peers to watch.
    watched: Option<watch::Receiver<i64>>,
    runtime: tokio::runtime::Handle,
}

struct Service {
    epoch: watch::Receiver<Epoch>,
    watched: watch::Sender<i64>,
    setup: Setup,
    platform: Arc<dyn Platform>,
    /// Whether the engines gather the topology themselves.
    is_founding: bool,
}

impl Rendezvous {
    /// Must be called within the runtime.
    pub(crate) fn open(epoch: Epoch, setup: Setup, platform: Arc<dyn Platform>) -> Result<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        // The engine keeps gRPC from sending this name to an `http_proxy` by its ending.
        // An abstract name leaves no file behind. The clock keeps it apart from those of
        // containers that share the network but have their own process ids.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name =
            format!("{}-{}-{now}.byway-store", std::process::id(), OPENED.fetch_add(1, Relaxed));
        let listener = net::UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true)?;
        let connections = UnixListenerStream::new(UnixListener::from_std(listener)?);
        let is_founding = platform.keeps_engine() && epoch < Epoch::FOUNDING;
        let ((epoch, mut open), watched) = (watch::channel(epoch), watch::Sender::new(0));
        let receiver = (setup.topology.workers().len() > 1).then(|| watched.subscribe());
        let service = Service { epoch: open.clone(), watched, setup, platform, is_founding };
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming_shutdown(
            CoordinationServiceServer::with_interceptor(service, admit),
            connections.filter(|connection| connection.as_ref().is_ok_and(may_stay)),
            async move { _ = open.wait_for(|_| false).await },
        ));
        let (target, runtime) =
            (format!("unix-abstract:{name}"), tokio::runtime::Handle::current());
        Ok(Self { target, epoch, watched: receiver, runtime })
    }

    /// Moves to the keys of a later epoch, and blocks until the engine has dropped what it had.
    pub(crate) fn advance(&self, epoch: Epoch) {
        self.epoch.send_replace(epoch);
        let Some(mut watched) = self.watched.clone() else { return };
        let acted = async {
            let acted = watched.wait_for(|&seen| seen >= version(epoch));
            tokio::time::timeout(ABORTING, acted).await.is_ok()
        };
        if !self.runtime.block_on(acted) {
            tracing::warn!("the engine has not aborted the collectives before epoch {epoch}");
        }
    }
}

/// The version of the list of tasks. An engine that has seen none says 0 or less.
fn version(epoch: Epoch) -> i64 {
    (epoch.0 as i64).saturating_add(1)
}

fn is_own_process(peer: Option<UCred>) -> bool {
    peer.is_some_and(|peer| peer.pid() == Some(std::process::id() as i32))
}

fn admit(request: Request<()>) -> Result<Request<()>, Status> {
    if is_own_process(request.extensions().get::<UdsConnectInfo>().and_then(|c| c.peer_cred)) {
        return Ok(request);
    }
    Err(Status::permission_denied("a worker's rendezvous store serves that worker alone"))
}

/// A few peers of other users may stay for long enough to hear why they are refused.
fn may_stay(connection: &UnixStream) -> bool {
    static REFUSED: Semaphore = Semaphore::const_new(16);
    if is_own_process(connection.peer_cred().ok()) {
        return true;
    }
    let (Ok(place), Ok(socket)) = (REFUSED.try_acquire(), connection.as_fd().try_clone_to_owned())
    else {
        return false;
    };
    tokio::spawn(async move {
        tokio::time::sleep(HANDSHAKE_TIMEOUT).await;
        let _ = net::UnixStream::from(socket).shutdown(std::net::Shutdown::Both);
        drop(place);
    });
    true
}

impl Service {
    async fn ask(
        &self,
        key: &str,
        question: impl FnOnce(Epoch, String) -> ControllerRequest,
    ) -> Result<bytes::Bytes, Status> {
        let mut open = self.epoch.clone();
        let epoch = *open.borrow_and_update();
        let space = if self.founds(key) { Epoch::FOUNDING } else { epoch };
        let answer = self.setup.uplink.ask(question(space, key.into()));
        tokio::select! {
            answer = answer => answer.map_err(|e| Status::aborted(&*e.message)),
            _ = open.changed() => Err(ended()),
        }
    }

    fn founds(&self, key: &str) -> bool {
        self.is_founding && key.contains("_topology/")
    }

    fn tasks(&self, epoch: Epoch) -> impl Iterator<Item = proto::Task> {
        self.setup.topology.workers().map(move |worker| proto::Task {
            task_id: worker.0 as i32,
            state: CONNECTED,
            incarnation: (version(epoch) as u64) << 32 | u64::from(worker.0),
        })
    }
}

fn ended() -> Status {
    Status::aborted("the epoch has ended")
}

#[tonic::async_trait]
impl CoordinationService for Service {
    async fn insert_key_value(
        &self,
        request: Request<proto::InsertRequest>,
    ) -> Result<Response<proto::InsertResponse>, Status> {
        let proto::Entry { key, value } = request.into_inner().kv.unwrap_or_default();
        let refreshed = crate::gloo::admission::refresh(&self.setup.uplink).await;
        refreshed.map_err(|error| Status::aborted(&*error.message))?;
        self.ask(&key, |epoch, key| ControllerRequest::Put(epoch, key, value)).await?;
        Ok(Response::new(proto::InsertResponse {}))
    }

    async fn get_key_value(
        &self,
        request: Request<proto::GetRequest>,
    ) -> Result<Response<proto::GetResponse>, Status> {
        let key = request.into_inner().key;
        let value = match self.platform.preset(&key, &self.setup.topology) {
            Some(value) if !self.founds(&key) => value,
            _ => self.ask(&key, ControllerRequest::Get).await?,
        };
        Ok(Response::new(proto::GetResponse { kv: Some(proto::Entry { key, value }) }))
    }

    async fn watch_tasks(
        &self,
        request: Request<proto::WatchRequest>,
    ) -> Result<Response<proto::WatchResponse>, Status> {
        let (seen, mut epoch) = (request.into_inner().version_number, self.epoch.clone());
        self.watched.send_replace(seen);
        let epoch = *epoch.wait_for(|&epoch| version(epoch) > seen).await.map_err(|_| ended())?;
        let task_state = self.tasks(epoch).collect();
        Ok(Response::new(proto::WatchResponse { task_state, version_number: version(epoch) }))
    }

    async fn get_alive_tasks(
        &self,
        _: Request<proto::AliveRequest>,
    ) -> Result<Response<proto::AliveResponse>, Status> {
        let tasks = self.tasks(*self.epoch.borrow()).map(|task| (task.task_id, task.incarnation));
        let (alive_task_ids, incarnations) = tasks.unzip();
        Ok(Response::new(proto::AliveResponse { alive_task_ids, incarnations }))
    }
}
