//! Starts, finishes and cancels tasks.

pub mod host_io;
pub mod progress;
mod snapshot;
pub mod snapshot_files;
mod transfer;

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_array::{DType, DeviceId};
use byway_protocol::{
    Code, Error, Lease, NewBuffer, OpId, Origin, Progress, Result, SessionId, ShardLayout,
    SnapshotWork, Task, Work,
};
use byway_spans::{Scope, Track};
use byway_transport::Inbox;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::oneshot;

use self::host_io::{Arrivals, Chunk, Intake};
use crate::buffers::buffer::{Buffer, SETTLING};
use crate::buffers::imports::Import;
use crate::dispatch::Worker;
use crate::reporter::Reporter;
use crate::{Context, Input, Outcome, Output, Sinks, TaskProgress};

/// The most tasks whose progress is reported, which must fit an urgent frame.
const MOST_REPORTED: usize = 1024;

#[derive(Default)]
pub struct Tasks {
    running: Mutex<FxHashMap<OpId, Running>>,
    /// The cancelled tasks whose threads may not have returned.
    cancelled: Mutex<Vec<(OpId, TaskProgress)>>,
    /// For each lane, the end of its newest task.
    lanes: Mutex<FxHashMap<(SessionId, u64), oneshot::Receiver<Before>>>,
}

struct Running {
    reporter: Arc<Reporter>,
    abort: tokio::task::AbortHandle,
    intake: Option<Intake>,
    progress: TaskProgress,
}

/// What a task that ended before its turn was still waiting for.
struct Before(Option<oneshot::Receiver<Before>>);

/// A task's place in its lane.
pub struct Turn {
    before: Option<oneshot::Receiver<Before>>,
    next: Option<oneshot::Sender<Before>>,
}

impl Turn {
    async fn wait(&mut self) {
        while let Some(before) = &mut self.before {
            self.before = before.await.ok().and_then(|before| before.0);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.next.take().map(|next| next.send(Before(self.before.take())));
    }
}

impl Tasks {
    /// Returns false if no such task is running.
    pub fn cancel(&self, op: OpId, error: &Error) -> bool {
        let Some(running) = self.running.lock().remove(&op) else { return false };
        running.reporter.fail(error.clone());
        running.abort.abort();
        let mut cancelled = self.cancelled.lock();
        cancelled.retain(|(_, progress)| progress.is_shared());
        cancelled.push((op, running.progress));
        true
    }

    /// Reads a chunk from the controller's link, and throws it away if its upload has ended.
    pub async fn feed(&self, op: OpId, chunk: Chunk, inbox: &mut Inbox) -> Result<()> {
        let intake = self.running.lock().get_mut(&op).and_then(|running| running.intake.take());
        let Some(mut intake) = intake else { return inbox.payload(chunk.len).await.map(drop) };
        intake.read(chunk, inbox).await?;
        if let Some(running) = self.running.lock().get_mut(&op) {
            running.intake = Some(intake);
        }
        Ok(())
    }

    /// Like [`feed`](Self::feed), for a chunk in the controller's memory.
    pub fn borrow(&self, Lease { token, op, part, total, pieces }: Lease) -> Result<()> {
        let len = pieces.iter().fold(0, |sum: usize, piece| sum.saturating_add(piece.1));
        match self.running.lock().get_mut(&op).map(|running| &mut running.intake) {
            Some(Some(intake)) => intake.borrow(Chunk { part, total, len }, &token, &pieces),
            Some(None) => Err(Error::new(Code::Unavailable, "another part is being read")),
            None => Ok(()),
        }
    }

    /// Of the oldest tasks that have their inputs, also those that go on after they were cancelled.
    pub fn progress(&self) -> Vec<Progress> {
        let running = self.running.lock();
        let mut all =
            Vec::from_iter(running.iter().filter_map(|(&op, task)| task.progress.read(op)));
        let cancelled = self.cancelled.lock();
        let left = cancelled.iter().filter(|(_, progress)| progress.is_shared());
        all.extend(left.filter_map(|(op, progress)| progress.read(*op)));
        all.sort_unstable_by_key(|task| task.op);
        all.truncate(MOST_REPORTED);
        all
    }

    pub fn end_session(&self, session: SessionId) {
        self.lanes.lock().retain(|lane, _| lane.0 != session);
    }

    fn turn(&self, session: SessionId, lane: u64) -> Turn {
        let (next, end) = oneshot::channel();
        Turn { before: self.lanes.lock().insert((session, lane), end), next: Some(next) }
    }
}

impl Worker {
    pub fn start_task(self: &Arc<Self>, task: Task) {
        let Task { op, session, attempt, inputs, first_output, outputs, work } = task;
        let table = &self.launcher.table;
        // A task may have thousands of outputs, of a few types and mostly on other workers.
        let mut models = FxHashMap::<_, Arc<Buffer>>::default();
        let create = |(n, output): (usize, &Arc<NewBuffer>)| {
            let id = first_output.nth(n);
            match models.entry(Arc::as_ptr(output)) {
                Entry::Occupied(model) => match model.get() {
                    empty if empty.devices.is_empty() => empty.clone(),
                    model => table.create(id, model.devices.clone(), model.port.clone()),
                },
                Entry::Vacant(first) => {
                    let port = Arc::new(ShardLayout { spec: output.spec.clone(), layout: None });
                    first.insert(table.create(id, table.local(&output.devices), port)).clone()
                }
            }
        };
        let buffers: Vec<_> = outputs.iter().enumerate().map(create).collect();
        let reporter =
            Reporter::new(op, buffers.iter().map(Arc::downgrade).collect(), self.uplink.clone());
        let open = |inputs: Vec<Input>| match &work {
            Work::Snapshot(work) => {
                snapshot::open(&table.budget, session, work, &inputs, &buffers).map(|()| inputs)
            }
            _ => Ok(inputs),
        };
        let inputs = match inputs
            .iter()
            .map(|input| table.input(input))
            .collect::<Result<_>>()
            .and_then(open)
        {
            Ok(inputs) if self.launcher.try_copy(&reporter, &work, &inputs, &buffers) => return,
            Ok(inputs) if table.budget.has_own_memory => self.off_devices(inputs, &work, &buffers),
            Ok(inputs) => inputs,
            Err(error) => {
                let name = if matches!(work, Work::Snapshot(_)) { "a snapshot" } else { "a task" };
                return reporter.fail(self.uplink.blame(name, error));
            }
        };
        let output = |buffer: &Arc<Buffer>| Output {
            devices: buffer.devices.clone(),
            spec: buffer.port.spec.clone(),
        };
        let progress = TaskProgress::default();
        let context = Context {
            progress: progress.clone(),
            op,
            session,
            attempt,
            worker: self.uplink.worker(),
            inputs,
            outputs: buffers.iter().map(output).collect(),
            sinks: Sinks {
                buffers: reporter.outputs.as_slice().into(),
                launcher: self.launcher.clone(),
            },
            peers: self.peers.clone(),
            _turn: match work {
                Work::Feature { lane: Some(lane), .. } => Some(self.tasks.turn(session, lane)),
                _ => None,
            },
        };
        let (intake, fed) = matches!(work, Work::Upload { .. }).then(Intake::new).unzip();
        let fill = if intake.is_some() { Buffer::fill_exclusive } else { Buffer::fill };
        let (node, answer) = (self.clone(), reporter.clone());
        let running = tokio::spawn(async move {
            let run = std::panic::AssertUnwindSafe(node.run_task(context, work, &buffers, fed));
            let panicked = |_| Err(Error::new(Code::Unknown, "a bug in byway: a task panicked"));
            match run.catch_unwind().await.unwrap_or_else(panicked) {
                Ok((outcome, import)) => {
                    let settling = SETTLING.read();
                    import.into_iter().for_each(|import| node.imports.settle(import));
                    buffers
                        .into_iter()
                        .zip(outcome.outputs)
                        .for_each(|(buffer, shards)| fill(&buffer, shards));
                    drop(settling);
                    answer.succeed(Duration::ZERO, &outcome.reply);
                }
                Err(error) => answer.fail(error),
            }
            node.tasks.running.lock().remove(&op);
            node.launcher.collect_garbage();
            node.launcher.flush();
        });
        self.tasks
            .running
            .lock()
            .insert(op, Running { reporter, abort: running.abort_handle(), intake, progress });
    }

    /// Gives a task copies on the host, if all it does with its inputs is to take them there.
    fn off_devices(&self, inputs: Vec<Input>, work: &Work, outputs: &[Arc<Buffer>]) -> Vec<Input> {
        let wanted: Option<FxHashSet<(usize, DeviceId)>> = match work {
            Work::Feature { name, body, .. } => {
                self.feature(name).ok().and_then(|f| f.host_copies(body)).map(FxHashSet::from_iter)
            }
            Work::Transfer { sends, builds }
                if !outputs.iter().any(|buffer| buffer.is_on_device()) =>
            {
                let pieces = builds.iter().flat_map(|build| &build.pieces);
                let kept = pieces.filter_map(|(origin, _)| match origin {
                    Origin::Local { device, .. } => Some(*device),
                    Origin::Remote { .. } => None,
                });
                Some(kept.chain(sends.iter().map(|send| send.device)).map(|d| (0, d)).collect())
            }
            Work::Snapshot(_) => {
                return inputs.iter().map(|input| self.host_copies.of(input, |_| true)).collect();
            }
            _ => None,
        };
        let Some(wanted) = wanted else { return inputs };
        let copy = |(n, input)| self.host_copies.of(input, |device| wanted.contains(&(n, device)));
        inputs.iter().enumerate().map(copy).collect()
    }

    async fn run_task(
        &self,
        mut context: Context,
        work: Work,
        buffers: &[Arc<Buffer>],
        arrivals: Option<Arrivals>,
    ) -> Result<(Outcome, Option<Import>)> {
        // An input's error passes on as it is: it already names where it arose.
        for input in context.inputs.iter().filter(|_| !matches!(work, Work::Snapshot(_))) {
            input.ready().await?;
        }
        // An upload's input is its client's bytes, and a snapshot waits for its inputs itself.
        let progress = context.progress.clone();
        if !matches!(work, Work::Upload { .. } | Work::Snapshot(SnapshotWork::Keep(_))) {
            progress.note_inputs();
        }
        if let Some(turn) = &mut context._turn {
            turn.wait().await;
        }
        let _span = span(&context, &work, buffers);
        // What a feature makes may be meant for the next feature, which reads it on the host.
        let is_imported = !matches!(work, Work::Feature { .. });
        let (name, work): (String, BoxFuture<'_, _>) = match (work, arrivals) {
            (Work::Upload { parts }, Some(arrivals)) => {
                ("an upload".into(), host_io::upload(context, parts, arrivals).boxed())
            }
            (Work::Download { strides }, _) => {
                let download =
                    host_io::download(context, strides, &self.offers, self.uplink.outbox());
                ("a download".into(), download.boxed())
            }
            (Work::Transfer { sends, builds }, _) => {
                ("a transfer".into(), transfer::run(context, sends, builds).boxed())
            }
            (Work::Feature { name, body, .. }, _) => {
                let run = self.feature(&name)?.run(context, body);
                (name, run)
            }
            (Work::Snapshot(work), _) => {
                let run = snapshot::run(context, work, &self.launcher.table.budget, &self.uplink);
                ("a snapshot".into(), run.boxed())
            }
            (Work::Upload { .. }, None) => unreachable!("an upload has a channel"),
        };
        let checked = async {
            let bytes = buffers.iter().map(|buffer| buffer.cost()).fold(0, u64::saturating_add);
            self.launcher.table.budget.admit(bytes)?;
            buffers.iter().for_each(|buffer| buffer.charge());
            let outcome = check(work.await?, buffers)?;
            progress.note_inputs();
            let import = match (buffers, &outcome.outputs[..]) {
                ([buffer], [shards]) if is_imported => {
                    self.imports.start(self.launcher.epochs.engine(), buffer, shards).await?
                }
                _ => None,
            };
            Ok((outcome, import))
        };
        checked.await.map_err(|error| self.uplink.blame(&name, error))
    }
}

/// A task on the timeline of a profile, with the bytes of this worker's shards.
fn span(task: &Context, work: &Work, outputs: &[Arc<Buffer>]) -> Scope {
    let (track, name) = match work {
        Work::Upload { .. } => (Track::Transfer, "upload"),
        Work::Download { .. } => (Track::Transfer, "download"),
        Work::Transfer { .. } => (Track::Transfer, "transfer"),
        Work::Feature { name, .. } => (Track::Task, name.as_str()),
        Work::Snapshot(SnapshotWork::Keep(_)) => (Track::Queue, "snapshot"),
        Work::Snapshot(SnapshotWork::Mirror { .. }) => (Track::Transfer, "mirror snapshot"),
        Work::Snapshot(SnapshotWork::Restore(_)) => (Track::Task, "restore snapshot"),
    };
    let span = byway_spans::scope(track, || name.into());
    let inputs = task.inputs.iter().flat_map(|input| input.shards());
    span.stat("op", || task.op.0);
    span.stat("input_bytes", || inputs.map(|(buffer, _)| buffer.port.spec.bytes() as u64).sum());
    span.stat("output_bytes", || {
        outputs.iter().map(|buffer| buffer.bytes()).fold(0, u64::saturating_add)
    });
    span
}

fn check(outcome: Outcome, buffers: &[Arc<Buffer>]) -> Result<Outcome> {
    if outcome.outputs.len() != buffers.len() {
        return Err(mistyped());
    }
    for (buffer, shards) in
        buffers.iter().zip(&outcome.outputs).filter(|(buffer, _)| !buffer.is_ready())
    {
        check_shards(buffer, shards)?;
    }
    Ok(outcome)
}

/// The engine would read past the end of a shard that is too short.
pub fn check_shards(buffer: &Buffer, shards: &[Bytes]) -> Result<()> {
    let spec = &buffer.port.spec;
    let fit = spec.dtype == DType::String || shards.iter().all(|s| s.len() == spec.bytes());
    if fit && shards.len() == buffer.devices.len() { Ok(()) } else { Err(mistyped()) }
}

fn mistyped() -> Error {
    Error::invalid("its results do not have the declared types")
}
