//! Passes host buffers from clients on to the workers.
//!
//! A buffer races the request that uses it. A small one that wins is kept until then. A large one
//! is not read until the controller has sent its upload to the workers, and then only as fast as
//! they take it, so uploads pass in request order. This process holds a chunk or two of each, unless
//! the controller wants it kept for a replay.

use std::sync::Once;

use bytes::Bytes;
use byway_controller::Event;
use byway_protocol::{
    CHUNK_BYTES, Error, Handle, INLINE_BYTES, Lease, Result, SessionId, WorkerId, WorkerRequest,
};
use byway_transport::{FRAGMENT_BYTES, Outbox, remote_read};
use futures_util::future::{OptionFuture, join_all};
use futures_util::{Stream, TryStreamExt};
use tokio::sync::watch;

use crate::driver::Driver;
use crate::state::sessions::ended;
use crate::state::uploads::{Kept, Route};

/// Takes one host buffer of `size` bytes. Each chunk may lie in several places.
pub async fn store(
    driver: Driver,
    session: SessionId,
    handle: Handle,
    size: u64,
    mut chunks: impl Stream<Item = Result<Vec<Bytes>>> + Unpin,
) -> Result<()> {
    let mut small = None;
    if size <= INLINE_BYTES as u64 {
        let mut pieces = Vec::new();
        let read = relay(size, &mut chunks, |chunk| {
            pieces.extend(chunk);
            std::future::ready(())
        })
        .await;
        small =
            Some(read.map(|()| {
                if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() }
            }));
    }
    let whole = small.as_ref().and_then(|small| small.as_ref().ok());
    let called = driver.update(|core| {
        core.sessions.find(session).map_or(Ok(None), |own| own.uploads.arrive(handle, whole))
    });
    let Some(called) = called? else { return Ok(()) };
    let route = called.await.map_err(|_| ended())?;
    let outcome = match (&route, small) {
        (None, Some(_)) => Ok(()),
        (None, None) => relay(size, &mut chunks, |_| std::future::ready(())).await,
        (Some(route), Some(bytes)) => {
            bytes.map(|bytes| driver.update(|core| core.send_part(route, &bytes)))
        }
        (Some(route), None) => {
            let mut kept = Vec::new();
            let pass = |chunk: Vec<Bytes>| {
                kept.extend(route.copy.is_some().then(|| chunk.clone()));
                forward(&driver, route, size, chunk)
            };
            relay(size, &mut chunks, pass).await.map(|()| {
                route.keep(|| Ok(kept));
                driver.handle(Event::PartSent(route.op))
            })
        }
    };
    // The array holds the error. Failing the call as well would end the whole session.
    if let (Some(route), Err(error)) = (route, outcome) {
        route.keep(|| Err(error.clone()));
        driver.handle(Event::UploadFailed(route.op, error));
    }
    Ok(())
}

/// Sends a kept host buffer again.
pub async fn repeat(driver: &Driver, route: Route, mut kept: watch::Receiver<Kept>) {
    let whole = kept.wait_for(Option::is_some).await.map(|kept| kept.clone());
    let chunks = match whole.ok().flatten().unwrap_or_else(|| Err(ended())) {
        Ok(chunks) => chunks,
        Err(error) => return driver.handle(Event::UploadFailed(route.op, error)),
    };
    let size = chunks.iter().map(|chunk| bytes_in(chunk)).sum();
    if size <= INLINE_BYTES as u64 {
        return driver.update(|core| core.send_part(&route, &chunks[0][0]));
    }
    for chunk in chunks.iter() {
        forward(driver, &route, size, chunk.clone()).await;
    }
    driver.handle(Event::PartSent(route.op));
}

/// Hands on each chunk, and fails unless they add up to `size`.
async fn relay<F: Future<Output = ()>>(
    size: u64,
    chunks: &mut (impl Stream<Item = Result<Vec<Bytes>>> + Unpin),
    mut take: impl FnMut(Vec<Bytes>) -> F,
) -> Result<()> {
    let mut seen = 0;
    while let Some(chunk) = chunks.try_next().await? {
        seen += bytes_in(&chunk);
        if seen > size {
            break;
        }
        if !chunk.is_empty() {
            take(chunk).await;
        }
    }
    match seen == size {
        true => Ok(()),
        false => Err(Error::invalid(format!("a host buffer of {size} bytes came with {seen}"))),
    }
}

fn bytes_in(chunk: &[Bytes]) -> u64 {
    chunk.iter().map(|piece| piece.len() as u64).sum()
}

/// Waits until each worker has the chunk on its way, or is lost.
async fn forward(driver: &Driver, route: &Route, total: u64, chunk: Vec<Bytes>) {
    driver.update(|core| core.counters.relayed_bytes += bytes_in(&chunk));
    let pass = async |&worker: &WorkerId| {
        // For a single chunk, the wait for the reply would cost more.
        if total <= CHUNK_BYTES as u64 || !lend(driver, worker, route, total, &chunk).await {
            let send = |outbox: &Outbox| {
                let header = route.chunk(total);
                // The worker reads a piece straight into its shard only if it comes whole.
                let pieces = chunk.iter().flat_map(|piece| {
                    piece.chunks(FRAGMENT_BYTES).map(|bytes| piece.slice_ref(bytes))
                });
                join_all(pieces.map(|piece| outbox.send_bulk(&header, piece)))
            };
            let sent = driver.read(|core| core.links.outbox(worker).map(send));
            OptionFuture::from(sent).await;
        }
    };
    join_all(route.workers.iter().map(pass)).await;
}

/// Has a worker of this machine copy a chunk from where it is, which saves a copy and most of the
/// kernel's work. Returns false if it cannot.
async fn lend(
    driver: &Driver,
    worker: WorkerId,
    route: &Route,
    total: u64,
    chunk: &[Bytes],
) -> bool {
    static ADMITTED: Once = Once::new();
    ADMITTED.call_once(|| remote_read::admit_readers(std::process::id()));
    let reader = driver.read(|core| {
        core.links.find(worker).filter(|(_, link)| link.is_same_host).map(|(reader, _)| reader)
    });
    let Some((reader, token)) = reader.zip(remote_read::process_token()) else { return false };
    let pieces = chunk.iter().map(|piece| (piece.as_ptr().expose_provenance(), piece.len()));
    let lease = Lease { token, op: route.op, part: route.part, total, pieces: pieces.collect() };
    let is_taken = driver.ask(worker, WorkerRequest::Borrow(Box::new(lease))).await.is_ok();
    if !is_taken {
        driver.update(|core| core.links.current(reader).map(|link| link.is_same_host = false));
    }
    is_taken
}
