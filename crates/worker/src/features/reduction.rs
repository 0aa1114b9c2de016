//! The worker's half of `byway.collectives`: one task is its share of one pack.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use byway_array::DeviceId;
use byway_collectives::{Peers, WorkerPlan, exchange};
use byway_protocol::{Counters, Result, WorkerId, decode};
use futures_util::future::BoxFuture;

use crate::buffers::table::missing;
use crate::{Context, Feature, Input, Outcome, Output, Platform, on_host_thread};

/// Reduces packs together with other workers, and counts the bytes that it exchanges with them.
pub struct Reduction {
    platform: Arc<dyn Platform>,
    sent: AtomicU64,
    received: AtomicU64,
}

impl Reduction {
    /// The name to register it under.
    pub const NAME: &str = byway_collectives::FEATURE;

    /// The feature for a worker whose engines come from this platform.
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self { platform, sent: 0.into(), received: 0.into() }
    }

    /// Reads a whole pack in one trip to another thread at most, since it may have thousands of shards.
    async fn read(&self, inputs: Vec<Input>, reads: Vec<(usize, DeviceId)>) -> Result<Vec<Bytes>> {
        let at_hand = |&(input, device): &(usize, _)| inputs.get(input)?.try_glance(device);
        if let Some(shards) = reads.iter().map(at_hand).collect() {
            return Ok(shards);
        }
        let read = move |(input, device): (usize, _)| {
            inputs.get(input).ok_or_else(missing)?.glance(device)
        };
        on_host_thread(self.platform.clone(), move || reads.into_iter().map(read).collect()).await
    }
}

impl Feature for Reduction {
    fn run(self: Arc<Self>, mut task: Context, body: Bytes) -> BoxFuture<'static, Result<Outcome>> {
        Box::pin(async move {
            let mut orders: WorkerPlan = decode(&body)?;
            let (inputs, reads) = (take(&mut task.inputs), take(&mut orders.reads));
            let shards = self.read(inputs, reads).await?;
            let buffers = exchange(&orders, &shards, &Counted(&self, &task)).await?;
            let mut results = orders.results.iter().filter_map(|&n| buffers.get(n).cloned());
            let shards_of = |output: &Output| results.by_ref().take(output.devices.len()).collect();
            let outputs = task.outputs.iter().map(shards_of).collect();
            // Freeing thousands of small things can wait until the controller has been told.
            tokio::spawn(async move {
                tokio::task::yield_now().await;
                drop((shards, buffers, orders, task));
            });
            Ok(Outcome { outputs, ..Outcome::default() })
        })
    }

    fn count(&self, counters: &mut Counters) {
        counters.collectives.sent_bytes = self.sent.load(Relaxed);
        counters.collectives.received_bytes = self.received.load(Relaxed);
    }
}

struct Counted<'a>(&'a Reduction, &'a Context);

impl Peers for Counted<'_> {
    async fn offer(&self, tag: u64, message: impl Future<Output = Result<Bytes>>) -> Result<()> {
        let count = |bytes: &Bytes| _ = self.0.sent.fetch_add(bytes.len() as u64, Relaxed);
        self.1.offer(tag, async { message.await.inspect(count) }).await
    }

    async fn fetch(&self, from: WorkerId, tag: u64) -> Result<Bytes> {
        let count = |bytes: &Bytes| _ = self.0.received.fetch_add(bytes.len() as u64, Relaxed);
        self.1.fetch(from, tag).await.inspect(count)
    }
}
