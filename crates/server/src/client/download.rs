//! Passes shards from the workers on to clients.
//!
//! A worker offers a shard once it is ready, and the client is told to look it up. A small one comes
//! with the offer. A large one stays on the worker and is pulled as fast as the client reads, on one
//! machine straight out of the worker's memory.

use std::ops::Range;

use bytes::Bytes;
use byway_controller::Incarnation;
use byway_protocol::{
    CHUNK_BYTES, Code, Command, Error, Handle, OpId, ReadToken, Result, SessionId,
};
use byway_transport::{AlignedBuf, remote_read};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::driver::Driver;
use crate::state::downloads::{Held, Offer, unoffered};

/// How many chunks of a download may be under way.
const WINDOW: u64 = 3;

/// A large download under way. Dropping it lets the worker free the rest.
struct Pull {
    driver: Driver,
    holder: Incarnation,
    op: OpId,
    chunks: mpsc::UnboundedReceiver<Result<Bytes>>,
    unasked: u64,
    unreceived: u64,
    /// What is left of it in the worker's memory, for as long as that can be read.
    lease: Option<(ReadToken, Range<usize>)>,
    /// The chunks that were read from there, which the worker would send all the same.
    copied: u64,
    _turn: Option<OwnedSemaphorePermit>,
}

/// The bytes of a finished download. They can be looked up once.
pub async fn lookup(
    driver: Driver,
    session: SessionId,
    handle: Handle,
) -> Result<BoxStream<'static, Result<Bytes>>> {
    let found = driver.update(|core| core.sessions.find(session).ok()?.offers.take(handle));
    let unknown = || Error::invalid(format!("this session has no host buffer {handle}"));
    let (mut offer, turns) = found.ok_or_else(unknown)?;
    let Held { holder, op, size, lease } = loop {
        match offer {
            Offer::Whole(bytes) => return Ok(stream::iter([Ok(bytes)]).boxed()),
            Offer::Held(held) => break held,
            Offer::Imminent(coming) => {
                offer = coming.await.map_err(|_| unoffered())?.map_err(abridge)?
            }
        }
    };
    let chunks = driver.update(|core| {
        core.controller().check_up(holder.worker)?;
        let lost = || Error::new(Code::DataLoss, format!("worker {} was lost", holder.worker));
        core.links.current(holder).ok_or_else(lost)?;
        Ok::<_, Error>(core.downloads.start_pull(op, holder.worker))
    })?;
    let count = size.div_ceil(CHUNK_BYTES as u64);
    let lease = lease.map(|(token, start)| (token, start..start.saturating_add(size as usize)));
    let (unasked, unreceived) = (count, count);
    let mut pull =
        Pull { driver, holder, op, chunks, unasked, unreceived, lease, copied: 0, _turn: None };
    pull._turn = turns.acquire_owned().await.ok();
    Ok(stream::unfold(pull, |mut pull| async { Some((pull.next().await?, pull)) }).boxed())
}

/// gRPC may drop a status of 8 KiB, in which a byte can take three.
fn abridge(error: Error) -> Error {
    let fits = |&(at, _): &(usize, char)| at < 2 << 10;
    let message: String = error.message.char_indices().take_while(fits).map(|c| c.1).collect();
    Error { message: message.into(), ..error }
}

impl Pull {
    async fn next(&mut self) -> Option<Result<Bytes>> {
        if let Some((token, rest)) = self.lease.take() {
            if rest.is_empty() {
                return None;
            }
            if let Ok(mut chunk) = AlignedBuf::to_overwrite(rest.len().min(CHUNK_BYTES))
                && remote_read::copy(&token, rest.start, &mut chunk)
            {
                self.lease = Some((token, rest.start + chunk.len()..rest.end));
                self.copied += 1;
                self.driver.update(|core| core.counters.relayed_bytes += chunk.len() as u64);
                return Some(Ok(chunk.freeze()));
            }
        }
        loop {
            match self.pull().await {
                Some(Ok(_)) if self.copied > 0 => self.copied -= 1,
                chunk => return chunk,
            }
        }
    }

    async fn pull(&mut self) -> Option<Result<Bytes>> {
        while self.unasked > 0 && self.unreceived - self.unasked < WINDOW {
            self.unasked -= 1;
            self.driver.read(|core| core.links.tell(self.holder, &Command::Pull(self.op)));
        }
        self.unreceived = self.unreceived.checked_sub(1)?;
        self.chunks.recv().await
    }
}

impl Drop for Pull {
    fn drop(&mut self) {
        self.driver.update(|core| {
            core.downloads.end_pull(self.op);
            core.links.tell(self.holder, &Command::Decline(self.op));
        });
    }
}
