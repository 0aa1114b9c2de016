//! Passes shards from the workers on to clients.
//!
//! A worker offers a shard once it is ready, and the client is told to look it up. A small one comes
//! with the offer. A large one stays on the worker and is pulled as fast as the client reads, on one
//! machine straight out of the worker's memory.
//!
//! If the offer is imminent the client is told at once, so that its lookup is set up meanwhile. That
//! is not done for any other: a lookup holds one of its threads, and has no room for a long error.
//!
//! The client starts a thread for each offer that it is told of, so it is told of few at a time.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use byway_ifrt::{Handle, Ticket};
use byway_link::{
    AlignedBuf, CHUNK_BYTES, Command, Error, INLINE_BYTES, OpId, Result, Seal, SessionId, WorkerId,
};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::hub::{Hub, State};

/// How many large downloads of one session are pulled at a time.
const PARALLEL_LOOKUPS: usize = 8;

/// How many offers a client may have been told of and not have taken.
const ANNOUNCED_OFFERS: usize = 64;

/// How many chunks of each may be under way.
const WINDOW: u64 = 3;

#[derive(Default)]
pub struct Downloads {
    /// The unfinished download ops, with their offers once those have come.
    expected: FxHashMap<OpId, Option<Offer>>,
    pulling: FxHashMap<OpId, (WorkerId, mpsc::UnboundedSender<Result<Bytes>>)>,
}

/// A session's offers, by the handles of their host buffers.
pub struct Outbound {
    offers: FxHashMap<Handle, Offer>,
    announced: FxHashSet<Handle>,
    /// The requests whose offers have come, and that wait for their answers.
    unannounced: VecDeque<(Handle, Ticket)>,
    lookups: Arc<Semaphore>,
}

impl Default for Outbound {
    fn default() -> Self {
        let (offers, announced, unannounced) = Default::default();
        Self { offers, announced, unannounced, lookups: Arc::new(Semaphore::new(PARALLEL_LOOKUPS)) }
    }
}

impl Outbound {
    pub fn into_offers(self) -> impl Iterator<Item = Offer> {
        self.offers.into_values()
    }
}

pub enum Offer {
    Whole(Bytes),
    Held { worker: WorkerId, incarnation: u64, op: OpId, size: u64, loan: Option<(Seal, usize)> },
    Imminent(oneshot::Receiver<Result<Offer>>),
}

impl Downloads {
    pub fn lent(&mut self, op: OpId, seal: Seal, address: usize) {
        if let Some(Some(Offer::Held { loan, .. })) = self.expected.get_mut(&op) {
            *loan = Some((seal, address));
        }
    }

    pub fn lose(&mut self, worker: WorkerId, error: &Error) {
        for (_, (_, chunks)) in self.pulling.extract_if(|_, pull| pull.0 == worker) {
            let _ = chunks.send(Err(error.clone()));
        }
    }
}

impl State {
    /// Queues a download, and answers the request when the client can look the bytes up.
    pub fn download(
        &mut self,
        id: SessionId,
        ticket: Ticket,
        array: Handle,
        host_buffer: Handle,
        strides: Option<Vec<usize>>,
    ) -> Result<()> {
        let array = self.controller.arrays(id, &[array])?.remove(0);
        let is_small = array.spec().shard_spec().is_ok_and(|shard| shard.bytes() <= INLINE_BYTES);
        let is_imminent = is_small && self.controller.is_nearly_idle(id);
        let op = self.controller.download(id, &array, strides)?;
        self.downloads.expected.insert(op, None);
        let wait = self.controller.wait_for_ops(&[op]);
        if is_imminent && !self.controller.has_failed(op) {
            let (sender, offer) = oneshot::channel();
            self.offer_to_client(id, host_buffer, ticket, Offer::Imminent(offer));
            self.then(wait, move |state, result| state.hand_to_lookup(op, result, sender));
            return Ok(());
        }
        self.then(wait, move |state, result| {
            let offer = state.downloads.expected.remove(&op).flatten();
            match (offer, result) {
                (Some(offer), Ok(())) => state.offer_to_client(id, host_buffer, ticket, offer),
                (offer, result) => {
                    offer.into_iter().for_each(|offer| state.decline(offer));
                    state.acknowledge(id, ticket, result);
                }
            }
        });
        Ok(())
    }

    pub fn offered(
        &mut self,
        (worker, incarnation): (WorkerId, u64),
        op: OpId,
        size: u64,
        bytes: Bytes,
    ) {
        self.relayed_bytes += bytes.len() as u64;
        let offer = match bytes.len() as u64 == size {
            true => Offer::Whole(bytes),
            false => Offer::Held { worker, incarnation, op, size, loan: None },
        };
        match self.downloads.expected.get_mut(&op) {
            Some(expected) => *expected = Some(offer),
            None => self.decline(offer),
        }
    }

    pub fn pulled(&mut self, op: OpId, chunk: Bytes) {
        self.relayed_bytes += chunk.len() as u64;
        if let Some((_, chunks)) = self.downloads.pulling.get(&op) {
            let _ = chunks.send(Ok(chunk));
        }
    }

    pub fn forget_download(&mut self, id: SessionId, handle: Handle) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        session.outbound.announced.remove(&handle);
        session.outbound.offers.remove(&handle).into_iter().for_each(|offer| self.decline(offer));
        self.announce_offers(id);
    }

    pub fn decline(&mut self, offer: Offer) {
        match offer {
            Offer::Whole(_) => {}
            Offer::Held { worker, op, .. } => self.send(&[worker], &Command::Decline(op), &[]),
            Offer::Imminent(mut offer) => {
                offer.try_recv().into_iter().flatten().for_each(|offer| self.decline(offer))
            }
        }
    }

    fn offer_to_client(&mut self, id: SessionId, handle: Handle, ticket: Ticket, offer: Offer) {
        let Some(session) = self.sessions.get_mut(&id) else { return self.decline(offer) };
        session.outbound.unannounced.push_back((handle, ticket));
        let displaced = session.outbound.offers.insert(handle, offer);
        displaced.into_iter().for_each(|offer| self.decline(offer));
        self.announce_offers(id);
    }

    fn announce_offers(&mut self, id: SessionId) {
        while let outbound = &mut self.session(id).outbound
            && outbound.announced.len() < ANNOUNCED_OFFERS
            && let Some((handle, ticket)) = outbound.unannounced.pop_front()
        {
            outbound.announced.insert(handle);
            self.acknowledge(id, ticket, Ok(()));
        }
    }

    fn hand_to_lookup(&mut self, op: OpId, result: Result<()>, to: oneshot::Sender<Result<Offer>>) {
        let mut offer = self.downloads.expected.remove(&op).flatten();
        let taken = result.and_then(|()| offer.take().ok_or_else(unoffered));
        let refused = to.send(taken.map_err(abridge)).err().and_then(Result::ok);
        offer.or(refused).into_iter().for_each(|offer| self.decline(offer));
    }
}

fn unoffered() -> Error {
    Error::invalid("a download has ended without its bytes")
}

/// gRPC may drop a status of 8 KiB, in which a byte can take three.
fn abridge(error: Error) -> Error {
    let fits = |&(at, _): &(usize, char)| at < 2 << 10;
    let message: String = error.message.char_indices().take_while(fits).map(|c| c.1).collect();
    Error { message: message.into(), ..error }
}

/// A large download under way. Dropping it lets the worker free the rest.
struct Pull {
    hub: Arc<Hub>,
    worker: WorkerId,
    op: OpId,
    chunks: mpsc::UnboundedReceiver<Result<Bytes>>,
    unasked: u64,
    unreceived: u64,
    /// What is left of it in the worker's memory, for as long as that can be read.
    loan: Option<(Seal, Range<usize>)>,
    /// The chunks that were read from there, which the worker would send all the same.
    copied: u64,
    _turn: Option<OwnedSemaphorePermit>,
}

/// The bytes of a finished download. They can be looked up once.
pub async fn lookup(
    hub: Arc<Hub>,
    id: SessionId,
    handle: Handle,
) -> Result<BoxStream<'static, Result<Bytes>>> {
    let found =
        hub.lock().sessions.get_mut(&id).map(|session| &mut session.outbound).and_then(
            |outbound| Some((outbound.offers.remove(&handle)?, outbound.lookups.clone())),
        );
    let unknown = || Error::invalid(format!("this session has no host buffer {handle}"));
    let (mut offer, turns) = found.ok_or_else(unknown)?;
    let (worker, incarnation, op, size, loan) = loop {
        match offer {
            Offer::Whole(bytes) => return Ok(stream::iter([Ok(bytes)]).boxed()),
            Offer::Held { worker, incarnation, op, size, loan } => {
                break (worker, incarnation, op, size, loan);
            }
            Offer::Imminent(coming) => offer = coming.await.map_err(|_| unoffered())??,
        }
    };
    let ((sender, chunks), count) = (mpsc::unbounded_channel(), size.div_ceil(CHUNK_BYTES as u64));
    let mut pull = Pull {
        hub: hub.clone(),
        worker,
        op,
        chunks,
        unasked: count,
        unreceived: count,
        loan: loan.map(|(seal, start)| (seal, start..start.saturating_add(size as usize))),
        copied: 0,
        _turn: None,
    };
    pull._turn = turns.acquire_owned().await.ok();
    {
        let mut state = hub.lock();
        if state.roster.occupant(worker, incarnation).is_none() {
            return Err(state.roster.absence(worker));
        }
        state.downloads.pulling.insert(op, (worker, sender));
    }
    Ok(stream::unfold(pull, |mut pull| async { Some((pull.next().await?, pull)) }).boxed())
}

impl Pull {
    async fn next(&mut self) -> Option<Result<Bytes>> {
        if let Some((seal, rest)) = self.loan.take() {
            if rest.is_empty() {
                return None;
            }
            if let Ok(mut chunk) = AlignedBuf::to_overwrite(rest.len().min(CHUNK_BYTES))
                && seal.copy(rest.start, &mut chunk)
            {
                self.loan = Some((seal, rest.start + chunk.len()..rest.end));
                self.copied += 1;
                self.hub.lock().relayed_bytes += chunk.len() as u64;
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
            self.hub.lock().send(&[self.worker], &Command::Pull(self.op), &[]);
        }
        self.unreceived = self.unreceived.checked_sub(1)?;
        self.chunks.recv().await
    }
}

impl Drop for Pull {
    fn drop(&mut self) {
        let mut state = self.hub.lock();
        state.downloads.pulling.remove(&self.op);
        state.send(&[self.worker], &Command::Decline(self.op), &[]);
    }
}
