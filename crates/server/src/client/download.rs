//! Passes shards from the workers on to clients.
//!
//! A worker offers a shard once it is ready, and the client is told to look it up. A small one comes
//! with the offer. A large one stays on the worker and is pulled as fast as the client reads, on one
//! machine straight out of the worker's memory. If that worker is lost meanwhile, the download goes
//! on where it was once the shard has been made again.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use byway_controller::{Incarnation, RecoveryMode};
use byway_protocol::{
    CHUNK_BYTES, Code, Command, Digest, Error, Handle, OpId, ReadToken, Result, SessionId, digest,
};
use byway_transport::{AlignedBuf, remote_read};
use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use futures_util::stream::{self, BoxStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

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
}

/// What a client has been sent of a large download.
struct Progress {
    driver: Driver,
    session: SessionId,
    /// The op that it began as.
    first: OpId,
    pull: Result<Pull>,
    chunks: u64,
    /// Of those chunks, unless recovery is off.
    digest: Option<Digest>,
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
    let (offer, turns) = found.ok_or_else(unknown)?;
    read(driver, session, offer, Some(turns)).await
}

/// The bytes of an offer. A large one is pulled once it has one of the `turns`.
pub async fn read(
    driver: Driver,
    session: SessionId,
    mut offer: Offer,
    turns: Option<Arc<Semaphore>>,
) -> Result<BoxStream<'static, Result<Bytes>>> {
    let held = loop {
        match offer {
            Offer::Whole(bytes) => return Ok(stream::iter([Ok(bytes)]).boxed()),
            Offer::Held(held) => break held,
            Offer::Imminent(coming) => {
                offer = coming.await.map_err(|_| unoffered())?.map_err(abridge)?
            }
        }
    };
    let digest = (driver.options().cluster.recovery.mode != RecoveryMode::Off).then_some(0);
    let (first, pull) = (held.first, Pull::start(&driver, held));
    let _turn = OptionFuture::from(turns.map(Semaphore::acquire_owned)).await.and_then(Result::ok);
    let progress = Progress { driver, session, first, pull, chunks: 0, digest, _turn };
    let step = async |mut progress: Progress| {
        Ok(progress.next().await.map_err(abridge)?.map(|chunk| (chunk, progress)))
    };
    Ok(stream::try_unfold(progress, step).boxed())
}

impl Progress {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            let chunk = match &mut self.pull {
                Ok(pull) => pull.next().await.transpose(),
                Err(error) => Err(error.clone()),
            };
            match chunk {
                Ok(None) => return Ok(None),
                Ok(Some(chunk)) => {
                    self.chunks += 1;
                    self.digest = self.digest.map(|before| extend(before, &chunk));
                    return Ok(Some(chunk));
                }
                Err(loss) if self.digest.is_none() => return Err(loss),
                Err(loss) => {
                    self.pull = Err(loss.clone());
                    self.resume(loss).await?
                }
            }
        }
    }

    /// Gets a new offer, and reads it as far as the client has come.
    async fn resume(&mut self, loss: Error) -> Result<()> {
        let coming = self.driver.update(|core| core.download_again(self.session, self.first));
        let held = match coming.await.map_err(|_| unoffered())? {
            Ok(Offer::Held(held)) => held,
            Ok(_) => return Err(unoffered()),
            Err(error) if error.code == Code::FailedPrecondition => return Err(loss),
            Err(error) => return Err(error),
        };
        let (chunks, mut digest) = (self.chunks, 0);
        let catch_up = async {
            let mut pull = Pull::start(&self.driver, held)?;
            for _ in 0..chunks {
                digest = extend(digest, &pull.next().await.ok_or_else(unoffered)??);
            }
            Ok(pull)
        };
        self.pull = catch_up.await;
        match self.pull.is_ok() && Some(digest) != self.digest {
            true => {
                Err(loss.context("an array was made again with other values while it was read"))
            }
            false => Ok(()),
        }
    }
}

fn extend(before: Digest, chunk: &[u8]) -> Digest {
    digest(&(before ^ digest(chunk)).to_le_bytes())
}

/// gRPC may drop a status of 8 KiB, in which a byte can take three.
fn abridge(error: Error) -> Error {
    let fits = |&(at, _): &(usize, char)| at < 2 << 10;
    let message: String = error.message.char_indices().take_while(fits).map(|c| c.1).collect();
    Error { message: message.into(), ..error }
}

impl Pull {
    fn start(driver: &Driver, Held { holder, op, size, lease, .. }: Held) -> Result<Self> {
        let chunks = driver.update(|core| {
            core.controller().check_up(holder.worker)?;
            let lost = || Error::new(Code::DataLoss, format!("worker {} was lost", holder.worker));
            core.links.current(holder).ok_or_else(lost)?;
            Ok::<_, Error>(core.downloads.start_pull(op, holder.worker))
        })?;
        let count = size.div_ceil(CHUNK_BYTES as u64);
        let lease = lease.map(|(token, start)| (token, start..start.saturating_add(size as usize)));
        let (driver, unasked, unreceived) = (driver.clone(), count, count);
        Ok(Self { driver, holder, op, chunks, unasked, unreceived, lease, copied: 0 })
    }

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
