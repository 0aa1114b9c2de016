//! A worker: runs the controller's commands on an [`Engine`], holds buffers, and moves shards.
//!
//! One thread serves the network and never calls the engine, so a worker that is busy still
//! answers. Launches run in order on a second thread, which can be abandoned when a collective
//! hangs. Tasks wait only for their inputs.

mod checkpoint;
mod engine;
mod epochs;
mod feature;
mod hash;
mod host_io;
mod launch;
mod meter;
mod node;
mod peers;
mod programs;
mod reduction;
mod slot;
mod store;
mod table;
mod tasks;
mod ticket;
mod transfer;
mod uplink;

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use byway_link::{
    Address, Code, Command, Error, Inbox, Outbox, Registration, Report, Result, Role, Welcome,
    WorkerId,
};
use tokio::net::{TcpListener, UdpSocket, lookup_host};

use crate::node::Node;

pub use checkpoint::{CHECKPOINT, Checkpoints};
pub use engine::{Engine, Handle, Platform, Setup, Started};
pub use feature::{Context, Feature, Features, Outcome, Output, blocking};
pub use hash::Hasher;
pub use reduction::Reduction;
pub use store::Store;
pub use table::Input;
pub use uplink::Uplink;

const RETRY: Duration = Duration::from_millis(500);

/// How to run a worker.
#[derive(Debug, Clone)]
pub struct Options {
    /// The controller to join.
    pub controller: Address,
    /// The slot to take, or `None` for any free one.
    pub slot: Option<WorkerId>,
    /// The most bytes of arrays that it may hold.
    pub memory: u64,
    /// How long to keep trying while nothing listens at the controller's address.
    pub patience: Duration,
}

/// Joins the cluster and serves it. Returns why that ended; threads may still be in the engine.
pub async fn run(options: Options, platform: Arc<dyn Platform>, features: Features) -> Error {
    let serve = async {
        let (mut inbox, outbox) = connect(&options).await?;
        let ip = own_ip(&options.controller).await?;
        let peers = TcpListener::bind((ip, 0)).await?;
        outbox.send(&Registration {
            slot: options.slot,
            devices: platform.device_count(),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
            pid: std::process::id(),
            peer_address: Address::from(peers.local_addr()?).to_string(),
            engine: platform.name(),
        });
        let welcome = inbox.next::<Result<Welcome>>().await.map_err(lost_controller)?.message?;
        let uplink = Uplink::new(welcome.worker, outbox.clone());
        let node = OnceLock::new();
        // The engine asks the controller while it starts, so answers must be read from the first.
        let start = async {
            let started =
                Node::start(welcome, ip, options.memory, uplink.clone(), platform, features);
            let ready = started.await.map(|(started, info)| {
                tokio::spawn(started.peers.clone().serve(peers));
                let _ = node.set(started);
                info
            });
            outbox.send(&Report::Ready(ready));
            std::future::pending().await
        };
        tokio::select! {
            ended = read_commands(inbox, &uplink, &node) => ended.map_err(lost_controller),
            never = start => never,
        }
    };
    let Err(error): Result<Infallible> = serve.await;
    error
}

async fn read_commands(
    mut inbox: Inbox,
    uplink: &Uplink,
    node: &OnceLock<Arc<Node>>,
) -> Result<Infallible> {
    loop {
        let frame = inbox.next().await?;
        let is_bulk = frame.payload.len() > byway_link::INLINE_BYTES;
        match (frame.message, node.get()) {
            (Command::Answer(number, answer), _) => uplink.answered(number, answer),
            (command, Some(node)) => node.obey(command, frame.payload),
            (_, None) => {}
        }
        // The launch thread is woken once for a whole batch.
        if let Some(node) = node.get().filter(|_| !inbox.has_frame()) {
            node.launcher.flush();
        }
        // Let the upload take its chunk, or chunks would pile up as fast as they can be read.
        if is_bulk {
            tokio::task::yield_now().await;
        }
    }
}

async fn connect(options: &Options) -> Result<(Inbox, Outbox)> {
    let deadline = tokio::time::Instant::now() + options.patience;
    loop {
        match byway_link::connect(&options.controller, Role::Worker).await {
            Err(error)
                if error.code == Code::Unavailable && tokio::time::Instant::now() < deadline =>
            {
                tracing::info!("{error}; trying again");
                tokio::time::sleep(RETRY).await;
            }
            outcome => return outcome,
        }
    }
}

/// The address from which this machine reaches the controller. Connecting a UDP socket sends nothing.
async fn own_ip(controller: &Address) -> Result<IpAddr> {
    let targets = lookup_host((controller.host.as_str(), controller.port)).await?;
    let target = targets.min_by_key(SocketAddr::is_ipv6);
    let target = target.ok_or_else(|| Error::invalid(format!("{controller} has no IP address")))?;
    let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await?;
    socket.connect(target).await?;
    Ok(socket.local_addr()?.ip())
}

fn lost_controller(error: Error) -> Error {
    error.context("lost the controller")
}
