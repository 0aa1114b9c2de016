//! The worker's half of checkpoints: runs its part of a save or a restore, and measures it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_array::DeviceId;
use byway_checkpoint::{
    Awaited, CheckpointTask, Io, Load, Part, REPORT_BYTES, Save, Share, TensorFile, Work, Writer,
};
use byway_protocol::{Code, Counters, Error, IoCounters, IoTotals, Result, WorkerId, decode};
use futures_util::future::{BoxFuture, try_join, try_join_all};
use parking_lot::Mutex;

pub use byway_checkpoint::FEATURE as CHECKPOINT;

use crate::{Context, Feature, Outcome, blocking};

/// A restore onto devices with their own memory has two batches of this size on the host at most.
const BATCH_BYTES: usize = 512 << 20;

/// Saves and restores arrays, and keeps the totals for the worker's status.
#[derive(Default)]
pub struct Checkpoints {
    read: Mutex<IoTotals>,
    written: Mutex<IoTotals>,
}

/// Stops the threads of a task when its future is dropped.
struct Running(Arc<Io>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Feature for Checkpoints {
    /// Safetensors are saved while the script waits, so their shards are copied one at a time.
    fn host_copies(&self, body: &Bytes) -> Option<Vec<(usize, DeviceId)>> {
        let CheckpointTask {
            work: Work::Save(Save { share: Share::Chunks(shards, _), .. }), ..
        } = decode(body).ok()?
        else {
            return None;
        };
        Some(shards.iter().map(|shard| (shard.input, shard.device)).collect())
    }

    fn run(self: Arc<Self>, context: Context, body: Bytes) -> BoxFuture<'static, Result<Outcome>> {
        Box::pin(async move {
            let CheckpointTask { location, timeout, report, work } = decode(&body)?;
            let running = Running(Arc::default());
            let io = running.0.clone();
            context.progress.follow_io(io.clone());
            let totals = if matches!(work, Work::Load(_)) { &self.read } else { &self.written };
            let awaited = Awaited::default();
            let work = async {
                match work {
                    Work::Save(task) => {
                        let task = task.retried(context.attempt);
                        Ok((Vec::new(), save(&context, location, task, io, &awaited).await?))
                    }
                    Work::Load(task) => {
                        let outputs = vec![Vec::new(); task.arrays.len()];
                        Ok::<_, Error>((outputs, restore(&context, location, task, io).await?))
                    }
                }
            };
            let late = |_| {
                let others = awaited
                    .lock()
                    .iter()
                    .map(|w| format!(", waiting for worker {w}"))
                    .take(4)
                    .collect::<String>();
                Error::new(Code::Aborted, format!("it timed out after {timeout:?}{others}"))
            };
            let (mut outputs, time) = tokio::time::timeout(timeout, work).await.map_err(late)??;
            add(&mut totals.lock(), &running.0, time);
            if let Some(output) = context.outputs.last().filter(|_| report) {
                let shard = |_| describe(context.worker, &running.0, time);
                outputs.push(output.devices.iter().map(shard).collect());
            }
            Ok(Outcome { outputs, ..Outcome::default() })
        })
    }

    /// Lists the tensors of the safetensors model at a location.
    fn query(self: Arc<Self>, body: Bytes) -> BoxFuture<'static, Result<Bytes>> {
        Box::pin(blocking(move || byway_checkpoint::describe(&String::from_utf8_lossy(&body))))
    }

    fn count(&self, counters: &mut Counters) {
        counters.io = IoCounters { read: *self.read.lock(), write: *self.written.lock() };
    }
}

fn add(totals: &mut IoTotals, io: &Io, time: Duration) {
    totals.requested_bytes += io.requested_bytes();
    totals.raw_bytes += io.raw_bytes();
    totals.seconds += time.as_secs_f64();
}

fn describe(worker: WorkerId, io: &Io, time: Duration) -> Bytes {
    let (requested, raw, seconds) = (io.requested_bytes(), io.raw_bytes(), time.as_secs_f64());
    let zstd = io.zstd().map_or("null".into(), |level| level.to_string());
    let text = format!(
        r#"{{"worker":{worker},"requested_bytes":{requested},"raw_bytes":{raw},"seconds":{seconds},"zstd":{zstd}}}"#
    );
    format!("{text:REPORT_BYTES$}").into()
}

/// Gives the time that it took.
async fn restore(context: &Context, location: String, load: Load, io: Arc<Io>) -> Result<Duration> {
    let (start, sinks) = (Instant::now(), context.sinks.clone());
    let batch_bytes = if sinks.move_to_devices() { BATCH_BYTES } else { usize::MAX };
    let put = move |output, shards| sinks.put(output, shards);
    blocking(move || byway_checkpoint::load_in_batches(&location, &load, io, batch_bytes, put))
        .await?;
    Ok(start.elapsed())
}

/// Gives the time that this worker's own part took, without its wait for the others to finish.
async fn save(
    context: &Context,
    location: String,
    save: Save,
    io: Arc<Io>,
    awaited: &Awaited,
) -> Result<Duration> {
    let (start, me, save) = (Instant::now(), context.worker, Arc::new(save));
    let (task, inputs) = (save.clone(), context.inputs.clone());
    let writer = blocking(move || {
        let writer = Writer::open(&location, &task, me, io)?;
        if let Share::Chunks(shards, zstd) = &task.share {
            writer.write_chunks(shards, *zstd, |s| inputs[s.input].read_blocking(s.device))?;
        }
        Ok(writer)
    })
    .await?;
    if let Share::Tensors(files) = &save.share {
        exchange(context, files, &writer).await?;
    }
    let written = start.elapsed();
    Ok(written + writer.finish_save(save, me, context, awaited).await?)
}

/// Writes this worker's safetensors files one after the other, and feeds those of the others.
async fn exchange(context: &Context, files: &[TensorFile], writer: &Arc<Writer>) -> Result<()> {
    let (own, others): (Vec<_>, Vec<_>) =
        files.iter().zip(0..).partition(|(file, _)| file.owner == context.worker);
    let write = async {
        for (file, number) in own {
            gather(context, file, number, writer.clone()).await?;
        }
        Ok(())
    };
    let feed = try_join_all(others.into_iter().map(|(file, number)| feed(context, file, number)));
    try_join(write, feed).await.map(drop)
}

fn part_tag(file: u64, block: u64, part: u64) -> u64 {
    file << 44 | block << 18 | part
}

async fn gather(
    context: &Context,
    file: &TensorFile,
    number: u64,
    writer: Arc<Writer>,
) -> Result<()> {
    let header = file.header.clone();
    let mut output = blocking(move || {
        let mut output = writer.create()?;
        output.append(&header, 0).map(|()| output)
    })
    .await?;
    let shards = &Shards::default();
    for (block, n) in file.blocks().zip(0..) {
        let input = block.input;
        let get = |(part, m): (Part, u64)| async move {
            match part.worker == context.worker {
                true => shards.cut(context, input, part).await,
                false => context.fetch(part.worker, part_tag(number, n, m)).await,
            }
        };
        let parts = try_join_all(block.parts.clone().into_iter().zip(0..).map(get)).await?;
        output = blocking(move || {
            let bytes = block.join(&parts)?;
            output.append(&bytes, bytes.len()).map(|()| output)
        })
        .await?;
    }
    output.end_value(&file.key);
    blocking(move || output.finish()).await
}

async fn feed(context: &Context, file: &TensorFile, number: u64) -> Result<()> {
    let shards = Shards::default();
    for (block, n) in file.blocks().zip(0..) {
        for (part, m) in block.parts.into_iter().zip(0..) {
            if part.worker == context.worker {
                context
                    .offer(part_tag(number, n, m), shards.cut(context, block.input, part))
                    .await?;
            }
        }
    }
    Ok(())
}

/// The shards of the tensor in hand, so that each is copied off its device only once.
#[derive(Default)]
struct Shards(Mutex<HashMap<(usize, DeviceId), Bytes>>);

impl Shards {
    async fn cut(&self, context: &Context, input: usize, part: Part) -> Result<Bytes> {
        self.0.lock().retain(|held, _| held.0 == input);
        let known = self.0.lock().get(&(input, part.device)).cloned();
        let shard = match known {
            Some(shard) => shard,
            None => context.inputs[input].read(part.device).await?,
        };
        self.0.lock().insert((input, part.device), shard.clone());
        blocking(move || part.cut(&shard)).await
    }
}
