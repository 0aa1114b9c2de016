//! The sending half of a connection.
//!
//! Small frames pile up in one buffer while the writer is busy, so batches grow under load and an
//! idle link flushes at once. Bulk frames wait in a second lane and let small ones pass between
//! them. The outbox has no bound of its own: the controller's windows bound the small frames, and
//! a bulk sender waits for its frame.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use byway_protocol::{Code, Error, Result};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, oneshot};

use crate::encode_frame;

/// A batch buffer that a large program has grown past this size is not kept for reuse.
const KEPT_BYTES: usize = 1 << 20;

/// Frames that may wait go out all the same once they have this many bytes.
const WAITING_BYTES: usize = 32 << 10;

/// Queues frames from any thread. The connection closes when the last clone is dropped.
#[derive(Clone)]
pub struct Outbox(Arc<Owner>);

struct Owner(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    wake: Notify,
    aborted: Notify,
}

#[derive(Default)]
struct Queue {
    /// Frames that other outboxes have too, each after the small ones that came before it.
    common: Vec<(Vec<u8>, Bytes)>,
    small: Vec<u8>,
    /// Whether anything in `small` must go out now.
    is_due: bool,
    bulk: VecDeque<Bulk>,
    closed: bool,
}

struct Bulk {
    header: Vec<u8>,
    payload: Bytes,
    written: oneshot::Sender<()>,
}

impl Outbox {
    /// Starts a task on the current runtime that writes to `writer`.
    pub fn new(writer: impl AsyncWrite + Send + Unpin + 'static) -> Self {
        let shared = Arc::new(Shared::default());
        let outbox = Self(Arc::new(Owner(shared.clone())));
        tokio::spawn(async move {
            // A failed write also fails the reading half, whose owner reports it.
            tokio::select! {
                _ = write_frames(&shared, writer) => {}
                () = shared.aborted.notified() => {}
            }
            *shared.queue.lock() = Queue { closed: true, ..Queue::default() };
        });
        outbox
    }

    /// Queues a message. On a broken connection it is dropped.
    pub fn send(&self, message: &impl Serialize) {
        self.send_with(message, &[]);
    }

    /// Queues a message with a copy of a small payload.
    pub fn send_with(&self, message: &impl Serialize, payload: &[u8]) {
        self.append(true, |Queue { small: out, .. }| {
            encode_frame(message, payload.len(), out);
            out.extend_from_slice(payload);
        });
    }

    /// Queues frames made by [`encode_frame`].
    pub fn send_encoded(&self, frames: &[u8]) {
        self.append(true, |queue| queue.small.extend_from_slice(frames));
    }

    /// Like [`send_encoded`](Self::send_encoded), without a copy.
    pub fn send_shared(&self, frames: Bytes) {
        self.append(true, |queue| queue.common.push((std::mem::take(&mut queue.small), frames)));
    }

    /// Queues a message that costs no write of its own: it goes out before the next one that does.
    pub fn send_later(&self, message: &impl Serialize) {
        self.append(false, |queue| encode_frame(message, 0, &mut queue.small));
    }

    /// Like [`send_later`](Self::send_later), for frames made by [`encode_frame`].
    pub fn send_encoded_later(&self, frames: &[u8]) {
        self.append(false, |queue| queue.small.extend_from_slice(frames));
    }

    /// Sends what was left for later.
    pub fn flush(&self) {
        self.send_encoded(&[]);
    }

    /// Queues a message with a large payload behind everything queued so far. The future resolves
    /// once it is written; dropping the future does not take the frame back.
    pub fn send_bulk<M: Serialize>(
        &self,
        message: &M,
        payload: Bytes,
    ) -> impl Future<Output = Result<()>> + use<M> {
        let (written, done) = oneshot::channel();
        let mut header = Vec::new();
        encode_frame(message, payload.len(), &mut header);
        let shared = &self.0.0;
        let mut queue = shared.queue.lock();
        if !queue.closed {
            queue.bulk.push_back(Bulk { header, payload, written });
            shared.wake.notify_one();
        }
        async { done.await.map_err(|_| Error::new(Code::Unavailable, "the connection closed")) }
    }

    /// Drops whatever is unsent and closes the connection, even if the peer has stopped reading.
    pub fn abort(&self) {
        self.0.0.aborted.notify_one();
    }

    fn append(&self, is_due: bool, write: impl FnOnce(&mut Queue)) {
        let shared = &self.0.0;
        let mut queue = shared.queue.lock();
        if queue.closed {
            return;
        }
        write(&mut queue);
        if !queue.is_due && (is_due || queue.small.len() >= WAITING_BYTES) {
            queue.is_due = true;
            drop(queue);
            shared.wake.notify_one();
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.queue.lock().closed = true;
        self.0.wake.notify_one();
    }
}

async fn write_frames(shared: &Shared, mut writer: impl AsyncWrite + Unpin) -> std::io::Result<()> {
    let mut batch = Vec::new();
    loop {
        let (common, bulk, closed) = {
            let mut queue = shared.queue.lock();
            if std::mem::take(&mut queue.is_due) || !queue.bulk.is_empty() || queue.closed {
                std::mem::swap(&mut batch, &mut queue.small);
            }
            (std::mem::take(&mut queue.common), queue.bulk.pop_front(), queue.closed)
        };
        let is_idle = common.is_empty() && batch.is_empty();
        for (small, frames) in common {
            writer.write_all_buf(&mut (&small[..]).chain(frames)).await?;
        }
        match bulk {
            Some(Bulk { header, payload, written }) => {
                writer.write_all_buf(&mut (&batch[..]).chain(&header[..]).chain(payload)).await?;
                let _ = written.send(());
            }
            None if !is_idle => writer.write_all(&batch).await?,
            None if closed => return writer.shutdown().await,
            None => shared.wake.notified().await,
        }
        writer.flush().await?;
        batch.clear();
        batch.shrink_to(KEPT_BYTES);
    }
}
