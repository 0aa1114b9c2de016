//! Features: work other than XLA programs that runs where the shards are.

pub mod checkpoint;
pub mod hash;
pub mod packing;
mod profile;
pub mod reduction;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use byway_array::{DeviceId, ShardSpec};
use byway_protocol::{Code, Counters, Error, OpId, Result, SessionId, WorkerId};
use futures_util::future::BoxFuture;

use crate::buffers::buffer::Buffer;
use crate::launch::Launcher;
use crate::peers::Peers;
use crate::{Input, Rendezvous, Setup};

/// The features of a worker, by the names that the server's plugins use.
pub type Features = BTreeMap<&'static str, Arc<dyn Feature>>;

/// The worker's half of a plugin.
///
/// Its methods are called on the network thread, and so are its futures polled: anything slow, and
/// anything that needs Python, belongs in [`blocking`](crate::blocking).
pub trait Feature: Send + Sync {
    /// Learns the worker's place in the cluster, before any other call. A feature that needs an XLA
    /// client of its own can open a rendezvous store for it, whose keys outlast all epochs.
    fn start(&self, _setup: &Setup, _open_store: &dyn Fn() -> Result<Rendezvous>) -> Result<()> {
        Ok(())
    }

    /// Runs once the engine is up. The worker takes no work before it has succeeded.
    fn prepare(self: Arc<Self>) -> BoxFuture<'static, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// The shards, by input and device, that a task would read on the host and hold for long. If it
    /// names them, it gets no others, and holds none in a device's own memory.
    fn host_copies(&self, _body: &Bytes) -> Option<Vec<(usize, DeviceId)>> {
        None
    }

    /// Does this worker's share of a task, whose inputs are ready. The future is dropped if the
    /// task fails elsewhere or its session ends.
    fn run(self: Arc<Self>, _task: Context, _body: Bytes) -> BoxFuture<'static, Result<Outcome>> {
        Box::pin(async { Err(Error::new(Code::Unimplemented, "this feature takes no tasks")) })
    }

    /// Answers a query, which waits in no queue.
    fn query(self: Arc<Self>, _body: Bytes) -> BoxFuture<'static, Result<Bytes>> {
        Box::pin(async { Err(Error::new(Code::Unimplemented, "this feature takes no queries")) })
    }

    /// Drops what it holds for a session.
    fn end_session(self: Arc<Self>, _session: SessionId) {}

    /// Fills in what it counts for the status.
    fn count(&self, _counters: &mut Counters) {}
}

/// One task on one worker. The next task in its lane starts when this is dropped.
pub struct Context {
    /// The task's op.
    pub op: OpId,
    /// The session that asked for it.
    pub session: SessionId,
    /// How often it has been started before. A loss has interrupted each of those attempts.
    pub attempt: u32,
    /// This worker.
    pub worker: WorkerId,
    /// What it reads.
    pub inputs: Vec<Input>,
    /// What it must make.
    pub outputs: Vec<Output>,
    /// A way to make outputs one by one.
    pub sinks: Sinks,
    /// A task that may take long shows here that it is not stuck.
    pub progress: crate::TaskProgress,
    pub(crate) peers: Arc<Peers>,
    pub(crate) _turn: Option<crate::tasks::Turn>,
}

/// This worker's shards of one output. There may be none.
#[derive(Debug, Clone)]
pub struct Output {
    /// The devices of the shards, in the array's order.
    pub devices: Arc<[DeviceId]>,
    /// The type of each.
    pub spec: ShardSpec,
}

/// Takes a task's outputs while it is still running.
#[derive(Clone)]
pub struct Sinks {
    pub(crate) buffers: Arc<[Weak<Buffer>]>,
    pub(crate) launcher: Arc<Launcher>,
}

/// What a task has made.
#[derive(Debug, Default)]
pub struct Outcome {
    /// For each output, the dense, row-major bytes of each shard. The engine adopts those of an
    /// [`AlignedBuf`](byway_transport::AlignedBuf) without a copy. One that went to [`Sinks`] is empty.
    pub outputs: Vec<Vec<Bytes>>,
    /// A message for the plugin's final step.
    pub reply: Bytes,
}

impl Context {
    /// Hands a piece to the one other worker that [`fetch`](Self::fetch)es this tag. `piece` is
    /// polled only once that worker has asked.
    pub async fn offer(&self, tag: u64, piece: impl Future<Output = Result<Bytes>>) -> Result<()> {
        self.progress.waiting(self.peers.offer(self.op, tag, piece)).await
    }

    /// Takes the piece that another worker of this task [`offer`](Self::offer)s under this tag.
    pub async fn fetch(&self, from: WorkerId, tag: u64) -> Result<Bytes> {
        let span = byway_spans::scope(byway_spans::Track::Peer, || format!("from worker {from}"));
        let piece = self.progress.waiting(self.peers.fetch(from, self.op, tag)).await?;
        span.stat("bytes", || piece.len() as u64);
        Ok(piece)
    }
}

impl byway_transport::Peers for Context {
    async fn offer(&self, tag: u64, message: impl Future<Output = Result<Bytes>>) -> Result<()> {
        self.offer(tag, message).await
    }

    async fn fetch(&self, from: WorkerId, tag: u64) -> Result<Bytes> {
        self.fetch(from, tag).await
    }
}

impl Sinks {
    /// Whether outputs leave the host's memory.
    pub fn move_to_devices(&self) -> bool {
        self.launcher.table.budget.has_own_memory
    }

    /// Gives an output its shards, whose memory nothing else refers to. If its devices have memory
    /// of their own, it is there when this returns. Blocks.
    pub fn put(&self, output: usize, shards: Vec<Bytes>) -> Result<()> {
        let buffer = self.buffers.get(output).and_then(Weak::upgrade);
        let Some(buffer) = buffer.filter(|buffer| !buffer.devices.is_empty()) else {
            return Ok(());
        };
        crate::tasks::check_shards(&buffer, &shards)?;
        buffer.fill_exclusive(shards);
        if !buffer.is_on_device() {
            return Ok(());
        }
        let engine = self.launcher.epochs.engine();
        engine.wait_for_array(&buffer.array(&engine)?)
    }
}
