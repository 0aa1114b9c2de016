//! The sending half of a connection.
//!
//! Small frames pile up in one buffer while the writer is busy, so batches grow under load and an
//! idle link flushes at once. Bulk frames wait in a second lane and let small ones pass between
//! them. The outbox has no bound of its own: the controller's windows bound the small frames, and
//! a bulk sender waits for its frame.
//!
//! The link between the controller and a worker has a third lane, for heartbeats and aborts. Its
//! other frames are written a fragment at a time, and the urgent ones pass them all.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use byway_protocol::{Code, Error, Result};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, oneshot};

use crate::encode_frame;
use crate::frame::{Kind, PREFIX, Prefix};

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
    /// The most that is written between two looks at the urgent lane, if there is one.
    fragment_bytes: Option<usize>,
    queue: Mutex<Queue>,
    wake: Notify,
    aborted: Notify,
}

#[derive(Default)]
struct Queue {
    urgent: Vec<u8>,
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
        Self::start(writer, None)
    }

    /// Like [`new`](Self::new), with a lane for urgent frames. One of those waits only for the
    /// write that is under way, which carries about `fragment_bytes` at most.
    pub fn with_urgent_lane(
        writer: impl AsyncWrite + Send + Unpin + 'static,
        fragment_bytes: usize,
    ) -> Self {
        assert!(fragment_bytes > 0, "a fragment has bytes");
        Self::start(writer, Some(fragment_bytes))
    }

    pub(crate) fn start(
        writer: impl AsyncWrite + Send + Unpin + 'static,
        fragment_bytes: Option<usize>,
    ) -> Self {
        let shared = Arc::new(Shared { fragment_bytes, ..Shared::default() });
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

    /// Queues a small message ahead of all that is unsent, but behind earlier urgent ones. Without
    /// an urgent lane it keeps its place in line.
    pub fn send_urgent(&self, message: &impl Serialize) {
        let has_lane = self.0.0.fragment_bytes.is_some();
        self.append(true, |queue| {
            let out = if has_lane { &mut queue.urgent } else { &mut queue.small };
            let start = out.len();
            encode_frame(message, 0, out);
            let prefix = Prefix { kind: Kind::Urgent, ..own_prefix(&out[start..]) };
            out[start..][..PREFIX].copy_from_slice(&prefix.encode());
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

async fn write_frames(shared: &Shared, stream: impl AsyncWrite + Unpin) -> io::Result<()> {
    let fragment_bytes = shared.fragment_bytes.unwrap_or(usize::MAX);
    let (mut writer, mut batch) = (Writer { shared, stream, fragment_bytes }, Vec::new());
    loop {
        let (common, bulk, is_idle, closed) = {
            let mut queue = shared.queue.lock();
            if std::mem::take(&mut queue.is_due) || !queue.bulk.is_empty() || queue.closed {
                std::mem::swap(&mut batch, &mut queue.small);
            }
            let is_idle = queue.common.is_empty() && batch.is_empty() && queue.urgent.is_empty();
            (std::mem::take(&mut queue.common), queue.bulk.pop_front(), is_idle, queue.closed)
        };
        for (small, frames) in common {
            writer.frames(&small, &frames, &[]).await?;
        }
        match bulk {
            Some(Bulk { header, payload, written }) => {
                writer.frames(&batch, &header, &payload).await?;
                let _ = written.send(());
            }
            None if !is_idle => writer.frames(&batch, &[], &[]).await?,
            None if closed => return writer.stream.shutdown().await,
            None => shared.wake.notified().await,
        }
        writer.stream.flush().await?;
        batch.clear();
        batch.shrink_to(KEPT_BYTES);
    }
}

struct Writer<'a, W> {
    shared: &'a Shared,
    stream: W,
    fragment_bytes: usize,
}

impl<W: AsyncWrite + Unpin> Writer<'_, W> {
    /// Writes two runs of frames. If there is a `payload`, it completes the one frame in `second`.
    async fn frames(&mut self, first: &[u8], second: &[u8], payload: &[u8]) -> io::Result<()> {
        if first.len() + second.len() + payload.len() <= self.fragment_bytes {
            return self.write(first.chain(second).chain(payload)).await;
        }
        self.run(first).await?;
        if payload.is_empty() { self.run(second).await } else { self.frame(second, payload).await }
    }

    /// Writes whole frames, as many at a time as fit a fragment.
    async fn run(&mut self, mut frames: &[u8]) -> io::Result<()> {
        while !frames.is_empty() {
            let mut len = own_prefix(frames).frame_bytes();
            if len > self.fragment_bytes {
                let (header, payload) = frames[..len].split_at(PREFIX + own_prefix(frames).header);
                self.frame(header, payload).await?;
            } else {
                while len < frames.len()
                    && let more = len + own_prefix(&frames[len..]).frame_bytes()
                    && more <= self.fragment_bytes
                {
                    len = more;
                }
                self.write(&frames[..len]).await?;
            }
            frames.advance(len);
        }
        Ok(())
    }

    /// Writes one frame, in fragments unless each of its two parts fits one.
    async fn frame(&mut self, start: &[u8], payload: &[u8]) -> io::Result<()> {
        let (header, size) = (&start[PREFIX..], self.fragment_bytes);
        if header.len().max(payload.len()) <= size {
            return self.write(start.chain(payload)).await;
        }
        self.write(&Prefix { kind: Kind::Fragmented, ..own_prefix(start) }.encode()[..]).await?;
        let of_header = header.chunks(size).map(|bytes| (bytes, bytes.len(), 0));
        let of_payload = payload.chunks(size).map(|bytes| (bytes, 0, bytes.len()));
        for (bytes, header, payload) in Vec::from_iter(of_header.chain(of_payload)) {
            let prefix = Prefix { kind: Kind::Fragment, header, payload }.encode();
            self.write((&prefix[..]).chain(bytes)).await?;
        }
        Ok(())
    }

    /// Writes whatever is urgent by now, and then these bytes.
    async fn write(&mut self, bytes: impl Buf) -> io::Result<()> {
        let urgent = std::mem::take(&mut self.shared.queue.lock().urgent);
        self.stream.write_all_buf(&mut (&urgent[..]).chain(bytes)).await
    }
}

fn own_prefix(frames: &[u8]) -> Prefix {
    Prefix::decode(frames).expect("this process has encoded it")
}
