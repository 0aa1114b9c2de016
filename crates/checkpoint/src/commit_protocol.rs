//! How the workers of a save agree that it is complete.
//!
//! Each hands the receipt for its files to the committer, which puts them all in place and then
//! tells the others. From the moment that it hands its receipt over, a worker removes no file that
//! an index might name, whatever happens to its task.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_protocol::{Error, Result, WorkerId, decode, encode};
use byway_transport::{Peers, blocking};
use futures_util::future::try_join_all;
use parking_lot::Mutex;

use crate::{Save, Writer};

// The tags of the messages, beside a worker's id. Lower ones are parts of tensors.
const RECEIPT: u64 = 1 << 63;
const COMMITTED: u64 = 3 << 62;

/// The workers that a save waits for, having done its own part.
pub type Awaited = Mutex<BTreeSet<WorkerId>>;

impl Writer {
    /// Returns once the save is committed, with the time that this worker spent on the commit
    /// itself. Safe to cancel.
    pub async fn finish_save(
        self: Arc<Self>,
        save: Arc<Save>,
        me: WorkerId,
        peers: &impl Peers,
        awaited: &Awaited,
    ) -> Result<Duration> {
        let receipt = self.receipt();
        if me != save.committer {
            awaited.lock().insert(save.committer);
            let hand_over = async {
                self.hand_over();
                Ok(encode(&receipt))
            };
            peers.offer(tag(RECEIPT, me), hand_over).await?;
            peers.fetch(save.committer, tag(COMMITTED, me)).await?;
            self.keep();
            return Ok(Duration::ZERO);
        }
        let others = Vec::from_iter(save.workers.iter().copied().filter(|&worker| worker != me));
        awaited.lock().extend(&others);
        let writer = &self;
        let fetch = |worker| async move {
            let receipt = decode(&peers.fetch(worker, tag(RECEIPT, worker)).await?)?;
            writer.adopt(&receipt);
            awaited.lock().remove(&worker);
            Ok::<_, Error>((worker, receipt))
        };
        let mut receipts = try_join_all(others.iter().copied().map(fetch)).await?;
        receipts.push((me, receipt));
        let start = Instant::now();
        blocking(move || self.commit(&save, &receipts)).await?;
        let time = start.elapsed();
        let tell = |worker| peers.offer(tag(COMMITTED, worker), async { Ok(Bytes::new()) });
        try_join_all(others.into_iter().map(tell)).await?;
        Ok(time)
    }
}

fn tag(kind: u64, worker: WorkerId) -> u64 {
    kind | u64::from(worker.0)
}
