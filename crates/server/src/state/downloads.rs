//! The shards that workers have offered, until their clients have looked them up.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use byway_controller::Incarnation;
use byway_ifrt::ReplyTo;
use byway_protocol::{Command, Error, Handle, OpId, ReadToken, Result, WorkerId};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::links::Links;

/// How many large downloads of one session are pulled at a time.
const PARALLEL_LOOKUPS: usize = 8;

/// The client starts a thread for each offer that it is told of, so it is told of few at a time.
const ANNOUNCED_OFFERS: usize = 64;

#[derive(Default)]
pub struct Downloads {
    /// The unfinished downloads, by the ops that they began as, with their offers once those have come.
    expected: FxHashMap<OpId, Option<Offer>>,
    pulling: FxHashMap<OpId, (WorkerId, mpsc::UnboundedSender<Result<Bytes>>)>,
}

/// A session's offers, by the handles of their host buffers.
pub struct Offers {
    offers: FxHashMap<Handle, Offer>,
    /// The op that each download began as, unless its bytes have all come with its offer.
    downloads: FxHashMap<Handle, OpId>,
    announced: FxHashSet<Handle>,
    /// The requests whose offers have come, and that wait for their answers.
    unannounced: VecDeque<(Handle, ReplyTo)>,
    lookups: Arc<Semaphore>,
}

pub enum Offer {
    Whole(Bytes),
    Held(Held),
    Imminent(oneshot::Receiver<Result<Offer>>),
}

/// A large shard that waits on its worker.
pub struct Held {
    pub holder: Incarnation,
    pub op: OpId,
    /// The op that its download began as.
    pub first: OpId,
    pub size: u64,
    /// Its address, if this process may be able to read it there.
    pub lease: Option<(ReadToken, usize)>,
}

impl Offer {
    /// Lets the worker free it.
    pub fn decline(self, links: &Links) {
        match self {
            Self::Whole(_) => {}
            Self::Held(Held { holder, op, .. }) => links.tell(holder, &Command::Decline(op)),
            Self::Imminent(mut offer) => {
                offer.try_recv().into_iter().flatten().for_each(|offer| offer.decline(links))
            }
        }
    }
}

impl Downloads {
    pub fn expect(&mut self, op: OpId) {
        self.expected.insert(op, None);
    }

    pub fn offered(
        &mut self,
        holder: Incarnation,
        (first, op): (OpId, OpId),
        size: u64,
        bytes: Bytes,
        links: &Links,
    ) {
        let offer = match bytes.len() as u64 == size {
            true => Offer::Whole(bytes),
            false => Offer::Held(Held { holder, op, first, size, lease: None }),
        };
        let unwanted = match self.expected.get_mut(&first) {
            Some(expected) => expected.replace(offer),
            None => Some(offer),
        };
        unwanted.into_iter().for_each(|offer| offer.decline(links));
    }

    pub fn lent(&mut self, first: OpId, op: OpId, token: ReadToken, address: usize) {
        if let Some(Some(Offer::Held(held))) = self.expected.get_mut(&first)
            && held.op == op
        {
            held.lease = Some((token, address));
        }
    }

    /// The offer of an op that has ended like this.
    pub fn finish(&mut self, op: OpId, outcome: Result<()>, links: &Links) -> Result<Offer> {
        let mut offer = self.expected.remove(&op).flatten();
        let taken = outcome.and_then(|()| offer.take().ok_or_else(unoffered));
        offer.into_iter().for_each(|offer| offer.decline(links));
        taken
    }

    /// The chunks that will be pulled from a worker, and its loss.
    pub fn start_pull(
        &mut self,
        op: OpId,
        from: WorkerId,
    ) -> mpsc::UnboundedReceiver<Result<Bytes>> {
        let (sender, chunks) = mpsc::unbounded_channel();
        self.pulling.insert(op, (from, sender));
        chunks
    }

    pub fn pulled(&self, op: OpId, chunk: Bytes) {
        if let Some((_, chunks)) = self.pulling.get(&op) {
            let _ = chunks.send(Ok(chunk));
        }
    }

    pub fn end_pull(&mut self, op: OpId) {
        self.pulling.remove(&op);
    }

    pub fn lose(&mut self, worker: WorkerId, error: &Error) {
        for (_, (_, chunks)) in self.pulling.extract_if(|_, pull| pull.0 == worker) {
            let _ = chunks.send(Err(error.clone()));
        }
    }
}

impl Default for Offers {
    fn default() -> Self {
        let (offers, downloads, announced, unannounced) = Default::default();
        let lookups = Arc::new(Semaphore::new(PARALLEL_LOOKUPS));
        Self { offers, downloads, announced, unannounced, lookups }
    }
}

impl Offers {
    /// Gives the offer that had this handle before.
    pub fn add(
        &mut self,
        handle: Handle,
        reply_to: ReplyTo,
        op: OpId,
        offer: Offer,
    ) -> Option<Offer> {
        self.downloads.extend((!matches!(offer, Offer::Whole(_))).then_some((handle, op)));
        self.unannounced.push_back((handle, reply_to));
        self.offers.insert(handle, offer)
    }

    pub fn next_to_announce(&mut self) -> Option<ReplyTo> {
        let has_room = self.announced.len() < ANNOUNCED_OFFERS;
        let (handle, reply_to) = has_room.then(|| self.unannounced.pop_front())??;
        self.announced.insert(handle);
        Some(reply_to)
    }

    /// An offer, and the turns at pulling a large one.
    pub fn take(&mut self, handle: Handle) -> Option<(Offer, Arc<Semaphore>)> {
        Some((self.offers.remove(&handle)?, self.lookups.clone()))
    }

    /// Makes room for another announcement. Gives the offer if it was never taken, and the op of a
    /// download that may have been large.
    pub fn forget(&mut self, handle: Handle) -> (Option<Offer>, Option<OpId>) {
        self.announced.remove(&handle);
        (self.offers.remove(&handle), self.downloads.remove(&handle))
    }

    pub fn decline_all(self, links: &Links) {
        self.offers.into_values().for_each(|offer| offer.decline(links));
    }
}

pub fn unoffered() -> Error {
    Error::invalid("a download has ended without its bytes")
}
