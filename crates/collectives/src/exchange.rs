//! Carries out one worker's orders.
//!
//! Terms are on offer, and results asked for, from the start. So an owner never waits for another
//! owner's progress, and the few batches that it works on at a time bound the bytes under way.

use std::borrow::Cow;

use bytes::Bytes;
use byway_protocol::Result;
use byway_transport::{AlignedBuf, Peers};
use futures_util::future::{try_join_all, try_join3};
use parking_lot::Mutex;

use crate::WorkerPlan;
use crate::plan::{Batch, Offer, Place, Receipt, Term, outside};

/// The batches that an owner works on at a time: while it adds one, the others travel.
const BATCHES_AT_ONCE: usize = 4;

/// Does a worker's share of a pack, given the bytes of its [`reads`](WorkerPlan::reads), and returns the
/// buffers that its [`results`](WorkerPlan::results) name. Safe to cancel.
///
/// It computes on the thread that polls it, while the bytes are in that core's cache, and yields
/// after each batch.
pub async fn exchange(
    orders: &WorkerPlan,
    shards: &[Bytes],
    peers: &impl Peers,
) -> Result<Vec<Bytes>> {
    let buffers = Mutex::new(orders.buffers.iter().map(|_| None).collect());
    let run = Run { orders, shards, peers, buffers, batches: Mutex::new(orders.batches.iter()) };
    let owning: Vec<_> = (0..BATCHES_AT_ONCE).map(|_| run.own_batches()).collect();
    let receiving: Vec<_> = orders.receipts.iter().map(|receipt| run.receive(receipt)).collect();
    let offering = run.offer(&orders.offers, shards);
    try_join3(try_join_all(owning), offering, try_join_all(receiving)).await?;
    let finish = |(buffer, &bytes): (Option<_>, _)| {
        buffer.map_or_else(|| AlignedBuf::zeroed(bytes), Ok).map(AlignedBuf::freeze)
    };
    run.buffers.into_inner().into_iter().zip(&orders.buffers).map(finish).collect()
}

struct Run<'a, P> {
    orders: &'a WorkerPlan,
    shards: &'a [Bytes],
    peers: &'a P,
    /// Each is made when its first bytes come, so that it is touched only once.
    buffers: Mutex<Vec<Option<AlignedBuf>>>,
    /// Those that have not been started.
    batches: Mutex<std::slice::Iter<'a, Batch>>,
}

impl<P: Peers> Run<'_, P> {
    async fn own_batches(&self) -> Result<()> {
        let next = || self.batches.lock().next();
        while let Some(batch) = next() {
            let fetches = batch.fetches.iter().map(|&(from, tag)| self.peers.fetch(from, tag));
            let fetches: Vec<_> = fetches.collect();
            let results = self.reduce(batch, &try_join_all(fetches).await?)?;
            self.place(&batch.places, &results)?;
            self.offer(&batch.offers, &[results]).await?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn offer(&self, offers: &[Offer], sources: &[Bytes]) -> Result<()> {
        let mut pending = Vec::with_capacity(offers.len());
        for offer in offers {
            pending.push(self.peers.offer(offer.tag, async move { gather(offer, sources) }));
        }
        try_join_all(pending).await.map(drop)
    }

    async fn receive(&self, receipt: &Receipt) -> Result<()> {
        self.place(&receipt.places, &self.peers.fetch(receipt.from, receipt.tag).await?)
    }

    fn reduce(&self, batch: &Batch, messages: &[Bytes]) -> Result<Bytes> {
        let size = batch.parts.iter().map(|part| part.1).fold(0, usize::saturating_add);
        let mut results = AlignedBuf::to_overwrite(size)?;
        let mut rest = &mut results[..];
        for (terms, bytes) in &batch.parts {
            let terms = terms.iter().map(|term| match term {
                Term::Local(window) => window.read(self.shards),
                Term::Fetched(window) => window.read(messages),
            });
            let terms = terms.collect::<Result<Vec<_>>>()?;
            let terms: Vec<&[u8]> = terms.iter().map(|term| &term[..]).collect();
            let out = rest.split_off_mut(..*bytes).ok_or_else(outside)?;
            self.orders.arithmetic.apply(self.orders.dtype, &terms, out)?;
        }
        Ok(results.freeze())
    }

    fn place(&self, places: &[Place], results: &[u8]) -> Result<()> {
        let mut buffers = self.buffers.lock();
        places.iter().try_for_each(|(offset, window)| {
            let buffer = buffers.get_mut(window.source).ok_or_else(outside)?;
            let size = self.orders.buffers[window.source];
            let dense = results.get(*offset..).ok_or_else(outside)?;
            match buffer {
                Some(buffer) => window.write(buffer, dense),
                None if window.is_all_of(size) => {
                    *buffer = Some(AlignedBuf::copy_of(dense.get(..size).ok_or_else(outside)?)?);
                    Ok(())
                }
                None => window.write(buffer.insert(AlignedBuf::to_overwrite(size)?), dense),
            }
        })
    }
}

/// An offer's message, which is no copy if it is one window without gaps.
fn gather(offer: &Offer, sources: &[Bytes]) -> Result<Bytes> {
    let pieces = offer.windows.iter().map(|window| window.read(sources));
    let mut pieces = pieces.collect::<Result<Vec<_>>>()?;
    Ok(match &mut pieces[..] {
        [Cow::Borrowed(only)] => sources[offer.windows[0].source].slice_ref(only),
        [Cow::Owned(only)] => std::mem::take(only).into(),
        several => {
            let mut message = AlignedBuf::to_overwrite(several.iter().map(|p| p.len()).sum())?;
            let mut rest = &mut message[..];
            for piece in several {
                rest.split_off_mut(..piece.len()).ok_or_else(outside)?.copy_from_slice(piece);
            }
            message.freeze()
        }
    })
}
