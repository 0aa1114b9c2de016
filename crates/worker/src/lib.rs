//! A worker: runs the controller's commands on an [`Engine`], holds buffers, and moves shards.
//!
//! One thread serves the network and never calls the engine, so a worker that is busy still
//! answers. Launches run in order on a second thread, which can be abandoned when a collective
//! hangs. Tasks wait only for their inputs.

mod buffers;
mod dispatch;
mod engine;
mod features;
mod join;
mod launch;
mod peers;
mod reporter;
mod tasks;
mod uplink;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use byway_protocol::{CodeChunk, Command, Error, Report, Result, WorkerId};
use byway_transport::{Address, Credentials, Inbox, Listener};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::dispatch::Worker;
use crate::engine::on_host_thread;
use crate::tasks::host_io::Chunk;

pub use buffers::table::Input;
pub use byway_transport::blocking;
pub use engine::rendezvous::Rendezvous;
pub use engine::{Engine, EngineObject, NewShard, Platform, Setup, ShardPiece, Started, gloo};
pub use features::checkpoint::{CHECKPOINT, Checkpoints};
pub use features::hash::Hasher;
pub use features::packing::Packing;
pub use features::reduction::Reduction;
pub use features::{Context, Feature, Features, Outcome, Output, Sinks};
pub use tasks::progress::TaskProgress;
pub use uplink::Uplink;

/// How long the controller gets to hear why an engine did not start.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// How to run a worker.
#[derive(Debug, Clone)]
pub struct Options {
    /// The controller to join.
    pub controller: Address,
    /// What it proves itself with, and checks the controller and its peers by.
    pub credentials: Option<Credentials>,
    /// The name, address or interface at which its peers reach it, if not the one from which it
    /// reaches the controller.
    pub advertise: Option<String>,
    /// The slot to take, or `None` for any free one.
    pub slot: Option<WorkerId>,
    /// The slot that it had before it lost its controller.
    pub former_slot: Option<WorkerId>,
    /// Whether it leaves the slots to others until the cluster has had all its workers.
    pub is_spare: bool,
    /// Whether it takes the GPUs of the worker that it follows on its machine.
    pub takes_any_gpus: bool,
    /// The number of its supervisor.
    pub supervisor: Option<u32>,
    /// The most bytes of arrays that it may hold.
    pub memory: u64,
    /// The most bytes of snapshots that it may hold, if its devices have memory of their own.
    pub snapshot_memory: u64,
    /// What it may be lost together with, if not with its machine.
    pub failure_domain: Option<String>,
    /// How long to keep trying while nothing listens at the controller's address.
    pub join_timeout: Duration,
    /// Called as soon as it has a slot.
    pub on_join: fn(WorkerId),
    /// Becomes true when the process is about to be ended.
    pub notice: watch::Receiver<bool>,
}

/// Why a worker has stopped serving.
#[derive(Debug)]
pub enum End {
    /// It could not join, or could not start.
    Failed(Error),
    /// It had this slot and has lost its controller. A new process could join again.
    Orphaned(WorkerId, Error),
    /// It had notice, and nobody needs it any more.
    Released,
}

/// Joins the cluster and serves it. When that ends, threads may still be in the engine.
pub async fn run(options: Options, platform: Arc<dyn Platform>, features: Features) -> End {
    gloo::admission::install();
    gloo::waits::install();
    let serve = async {
        let (inbox, outbox, welcome) = tokio::select! {
            biased;
            () = noticed(options.notice.clone()) => return Ok(End::Released),
            joined = join::join(&options, &*platform) => joined?,
        };
        let (worker, credentials) = (welcome.worker, options.credentials.clone());
        (options.on_join)(worker);
        let own = SocketAddr::new(welcome.ip, 0).into();
        let listener = Listener::open(&own, credentials.clone(), welcome.silence_timeout).await?;
        outbox.send(&Report::Listening(listener.address().port()));
        let uplink =
            Uplink::new(worker, welcome.silence_timeout, outbox.clone(), credentials.clone());
        let (node, failure) = (OnceLock::new(), OnceLock::new());
        // The engine asks the controller while it starts, so answers must be read from the first.
        let start = async {
            let started =
                Worker::start(welcome, &options, uplink.clone(), platform, features).await;
            let ready = started.map(|(started, info)| {
                let host = started.clone();
                tokio::spawn(listener.serve(move |incoming| host.clone().greet(incoming)));
                let _ = node.set(started);
                info
            });
            outbox.send(&Report::Ready(ready.clone()));
            let Err(error) = ready else { return std::future::pending().await };
            let error = failure.get_or_init(|| error.context("the engine did not start")).clone();
            sleep(REPORT_TIMEOUT).await;
            error
        };
        let report_notice = async {
            noticed(options.notice.clone()).await;
            outbox.send_urgent(&Report::Notice);
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = read_commands(inbox, &uplink, &node) => outcome,
            error = start => Err(error),
            never = report_notice => never,
        };
        // The controller may still be reading a download, whose memory is about to be freed.
        byway_transport::remote_read::revoke_process_token();
        match (failure.into_inner(), outcome) {
            (Some(failure), _) => Err(failure),
            (None, Err(error)) if !*options.notice.borrow() => {
                Ok(End::Orphaned(worker, error.context("lost the controller")))
            }
            (None, _) => Ok(End::Released),
        }
    };
    serve.await.unwrap_or_else(End::Failed)
}

async fn noticed(mut notice: watch::Receiver<bool>) {
    if notice.wait_for(|has_come| *has_come).await.is_err() {
        std::future::pending().await
    }
}

/// Returns when the worker is told to leave.
async fn read_commands(
    mut inbox: Inbox,
    uplink: &Uplink,
    node: &OnceLock<Arc<Worker>>,
) -> Result<()> {
    loop {
        let (command, len) = inbox.message().await?;
        match (command, node.get()) {
            (Command::Chunk { op, part, total }, Some(node)) => {
                node.tasks.feed(op, Chunk { part, total, len }, &mut inbox).await?
            }
            (Command::Code(chunk), Some(node)) => {
                let chunk = CodeChunk { bytes: inbox.payload(len).await?, ..chunk };
                uplink.team().take(Command::Code(chunk), |command| node.handle_command(command))?
            }
            (Command::Leave, _) => return Ok(()),
            (Command::Response(number, answer), _) => uplink.answered(number, answer),
            (Command::Cancel(op, error), Some(node)) => {
                match inbox.was_urgent() {
                    true => uplink.keep_cancellation(op, error.clone()),
                    // The second copy comes after the op, if the op comes at all.
                    false => drop(uplink.cancellation(op)),
                }
                node.handle_command(Command::Cancel(op, error));
            }
            (command, Some(node)) => {
                uplink.team().take(command, |command| node.handle_command(command))?
            }
            (_, None) => drop(inbox.payload(len).await?),
        }
        // The launch thread is woken once for a whole batch.
        if let Some(node) = node.get().filter(|_| !inbox.has_frame()) {
            node.launcher.flush();
        }
        // An upload must not keep this thread from its other work.
        if len > byway_protocol::INLINE_BYTES {
            tokio::task::yield_now().await;
        }
    }
}
