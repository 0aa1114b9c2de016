//! This worker's part in keeping, mirroring and restoring buffers.
//!
//! Where a device's memory is the host's, keeping a buffer copies nothing. It pins the memory, so
//! the next launch that is donated the buffer gets a copy. Elsewhere the task is given
//! [copies on the host](crate::buffers::host_copies), and takes none of the device's memory.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_protocol::{
    CHUNK_BYTES, Code, ControllerRequest, Digest, Error, Holder, KeepReply, KeptId, Result,
    SessionId, Share, ShareChunk, ShareCopy, SnapshotWork, decode, digest, encode,
};
use byway_transport::AlignedBuf;
use futures_util::future::{try_join, try_join_all, try_join4};
use futures_util::stream::{FuturesUnordered, TryStreamExt};
use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;

use super::snapshot_files::{is_loaded, load, store};
use crate::buffers::budget::MemoryBudget;
use crate::buffers::buffer::Buffer;
use crate::buffers::shares::{Contents, Shares};
use crate::{Context, Input, Outcome, Uplink, blocking};

/// How fast a launch is taken to copy a pinned argument, in bytes a second.
const COPY_RATE: f64 = 2e9;

/// How many chunks travel to or from the controller at a time.
const DEPOSITS_AT_ONCE: usize = 4;

/// The first piece of a share that is sent: the hash and size of each other piece, and their order.
pub type Header = (Vec<(Digest, usize)>, Vec<usize>);

/// One end of a share's way.
struct Channel<'a> {
    task: &'a Context,
    uplink: &'a Uplink,
    turns: &'a Semaphore,
    copy: ShareCopy,
}

/// What must be done when the command arrives, before any later one.
pub fn open(
    budget: &MemoryBudget,
    session: SessionId,
    work: &SnapshotWork,
    inputs: &[Input],
    outputs: &[Arc<Buffer>],
) -> Result<()> {
    match work {
        SnapshotWork::Keep(first) => {
            let shards = || inputs.iter().flat_map(Input::shards).map(|(buffer, _)| buffer);
            let copied =
                shards().filter(|_| budget.has_own_memory).map(|b| b.port.spec.bytes() as u64);
            budget.admit_shares(copied.sum())?;
            shards().for_each(|buffer| buffer.mark_kept());
            (0..inputs.len()).for_each(|n| budget.shares.open(session, first.nth(n)));
        }
        SnapshotWork::Mirror { fetches, .. } => {
            let new = fetches.iter().filter(|copy| !is_loaded(copy, &budget.shares));
            budget.admit_shares(new.map(|copy| copy.bytes).sum())?;
            fetches.iter().for_each(|copy| budget.shares.open(session, copy.share.id));
        }
        SnapshotWork::Restore(shares) => {
            for (share, output) in shares.iter().zip(outputs) {
                output.mark_kept();
                let pair = |contents: &mut Contents| contents.twin = twin(budget, output);
                share.iter().try_for_each(|&share| budget.shares.find(share, pair).map(drop))?;
            }
        }
    }
    Ok(())
}

pub async fn run(
    task: Context,
    work: SnapshotWork,
    budget: &Arc<MemoryBudget>,
    uplink: &Uplink,
) -> Result<Outcome> {
    match work {
        SnapshotWork::Keep(first) => keep(task, first, budget).await,
        SnapshotWork::Mirror { mut sends, mut fetches, folder } => {
            let is_file = |copy: &mut ShareCopy| matches!(copy.peer, Holder::Storage(_));
            let folder = &folder.unwrap_or_default();
            let stored = store(
                folder,
                sends.extract_if(.., is_file).collect(),
                &budget.shares,
                &task.progress,
            );
            let loaded = load(
                folder,
                fetches.extract_if(.., is_file).collect(),
                &budget.shares,
                &task.progress,
            );
            let (shares, turns) = (&budget.shares, &Semaphore::new(DEPOSITS_AT_ONCE));
            let channel = |copy| Channel { task: &task, uplink, turns, copy };
            let sent = move_all(sends, |copy| channel(copy).send(shares));
            let fetched = move_all(fetches, |copy| channel(copy).receive(shares));
            try_join4(sent, fetched, stored, loaded).await?;
            Ok(Outcome::default())
        }
        SnapshotWork::Restore(shares) => {
            let find = |share: Option<Share>| share.map(|share| budget.shares.find(share, |_| {}));
            let found: Result<Vec<_>> = shares.into_iter().map(|s| find(s).transpose()).collect();
            blocking(move || {
                let shards = |contents: Option<Contents>| {
                    task.progress.step();
                    contents.as_ref().map_or(Ok(Vec::new()), checked_shards)
                };
                let outputs = found?.into_iter().map(shards).collect::<Result<_>>()?;
                Ok(Outcome { outputs, ..Outcome::default() })
            })
            .await
        }
    }
}

/// Copies between workers all begin at once, since each may wait for its other end. Those to or from
/// the controller begin in turn, so that thousands of them take no memory while they wait.
async fn move_all<F: Future<Output = Result<()>>>(
    copies: Vec<ShareCopy>,
    begin: impl Fn(ShareCopy) -> F,
) -> Result<()> {
    let (with_controller, with_peers): (Vec<_>, Vec<_>) =
        copies.into_iter().partition(|copy| copy.peer == Holder::Controller);
    let at_once = try_join_all(Vec::from_iter(with_peers.into_iter().map(&begin)));
    let mut waiting = with_controller.into_iter().map(begin);
    let in_turn = async move {
        let mut moving = FuturesUnordered::from_iter(waiting.by_ref().take(DEPOSITS_AT_ONCE));
        while moving.try_next().await?.is_some() {
            moving.extend(waiting.next());
        }
        Ok(())
    };
    try_join(at_once, in_turn).await.map(drop)
}

/// A share may have lain in memory for hours, and may be the very memory that launches read. Blocks.
fn checked_shards(contents: &Contents) -> Result<Vec<Bytes>> {
    let is_intact = contents.pieces.iter().all(|(wanted, piece)| digest(piece) == *wanted);
    is_intact.then(|| contents.shards()).ok_or_else(damaged)
}

/// An input that has failed is passed over, since its error is all that is left of it.
async fn keep(task: Context, first: KeptId, budget: &Arc<MemoryBudget>) -> Result<Outcome> {
    let mut inputs = Vec::with_capacity(task.inputs.len());
    for input in task.inputs {
        let is_sound = input.ready().await.is_ok();
        inputs.push(Some(input).filter(|input| is_sound && input.shards().next().is_some()));
    }
    let mut delays = FxHashMap::<_, Duration>::default();
    for (buffer, shard) in inputs.iter().flatten().flat_map(Input::shards) {
        *delays.entry(buffer.devices[shard]).or_default() += buffer.delay();
    }
    let (budget, progress) = (budget.clone(), task.progress);
    progress.note_inputs();
    blocking(move || {
        let _span = byway_spans::scope(byway_spans::Track::Task, || "snapshot".into());
        let (began, mut reply, mut copied) = (Instant::now(), KeepReply::default(), 0);
        for (n, input) in inputs.into_iter().enumerate() {
            let Some(input) = input else {
                reply.shares.push(None);
                continue;
            };
            let contents = read(&input, &budget)?;
            progress.step();
            let digest =
                share_digest(contents.pieces.iter().map(|piece| piece.0), &contents.order)?;
            copied += contents.shards().iter().map(Bytes::len).sum::<usize>();
            reply.shares.push(Some((digest, contents.bytes())));
            budget.shares.put(Share { id: first.nth(n), digest }, contents);
        }
        reply.cost = match budget.has_own_memory {
            // Such devices copy side by side, and the hashing takes nothing from them. Their time is
            // dear, so it counts twice, which makes snapshots half as frequent.
            true => 2 * delays.into_values().max().unwrap_or_default(),
            false => began.elapsed() + Duration::from_secs_f64(copied as f64 / COPY_RATE),
        };
        Ok(Outcome { reply: encode(&reply), ..Outcome::default() })
    })
    .await
}

/// Blocks.
fn read(input: &Input, budget: &MemoryBudget) -> Result<Contents> {
    let twin = input.shards().next().and_then(|(buffer, _)| twin(budget, buffer));
    let mut contents = Contents { pieces: Vec::with_capacity(1), order: Vec::new(), twin };
    for (buffer, shard) in input.shards() {
        let bytes = buffer.read(shard)?;
        let digest = digest(&bytes);
        let known = contents.pieces.iter().position(|piece| piece.0 == digest);
        contents.order.push(known.unwrap_or(contents.pieces.len()));
        contents.pieces.extend(known.is_none().then_some((digest, bytes)));
    }
    Ok(contents)
}

fn twin(
    budget: &MemoryBudget,
    buffer: &Arc<Buffer>,
) -> Option<Weak<dyn std::any::Any + Send + Sync>> {
    let twin: Weak<Buffer> = Arc::downgrade(buffer);
    (!budget.has_own_memory).then_some(twin)
}

pub fn share_digest(pieces: impl Iterator<Item = Digest>, order: &[usize]) -> Result<Digest> {
    let pieces = Vec::from_iter(pieces);
    let shards = order.iter().map(|&piece| pieces.get(piece).copied().ok_or_else(damaged));
    Ok(digest(&encode(&shards.collect::<Result<Vec<_>>>()?)))
}

/// A share as it travels: its header, and then its different shards.
pub fn into_pieces(contents: Contents) -> Vec<Bytes> {
    let sizes = contents.pieces.iter().map(|(digest, piece)| (*digest, piece.len())).collect();
    let header: Header = (sizes, contents.order);
    [encode(&header)]
        .into_iter()
        .chain(contents.pieces.into_iter().map(|(_, piece)| piece))
        .collect()
}

fn damaged() -> Error {
    Error::new(Code::Unknown, "a part of the snapshot does not match its hash")
}

impl Channel<'_> {
    async fn send(self, shares: &Shares) -> Result<()> {
        let pieces = into_pieces(shares.find(self.copy.share, |_| {})?);
        let sent = pieces.into_iter().zip(0..).map(|(bytes, piece)| self.send_piece(piece, bytes));
        try_join_all(sent).await.map(drop)
    }

    async fn receive(self, shares: &Shares) -> Result<()> {
        let header = self.receive_piece(0, None).await?;
        let (sizes, order): Header = decode(&header)?;
        if share_digest(sizes.iter().map(|piece| piece.0), &order)? != self.copy.share.digest {
            return Err(damaged());
        }
        let checked = async |((wanted, size), piece): ((Digest, usize), u32)| {
            let bytes = self.receive_piece(piece, Some(size)).await?;
            let check =
                move || (digest(&bytes) == wanted).then_some((wanted, bytes)).ok_or_else(damaged);
            if size <= CHUNK_BYTES { check() } else { blocking(check).await }
        };
        let pieces = try_join_all(sizes.into_iter().zip(1..).map(checked)).await?;
        shares.put(self.copy.share, Contents { pieces, order, twin: None });
        Ok(())
    }

    async fn send_piece(&self, piece: u32, bytes: Bytes) -> Result<()> {
        if self.copy.peer != Holder::Controller {
            return self.task.offer(self.tag(piece), async { Ok(bytes) }).await;
        }
        for (chunk, number) in bytes.chunks(CHUNK_BYTES).zip(0..) {
            let deposit =
                ControllerRequest::Deposit(self.chunk(piece, number), bytes.slice_ref(chunk));
            self.ask(deposit).await?;
        }
        Ok(())
    }

    /// A piece of unknown size is a header, which fits one chunk.
    async fn receive_piece(&self, piece: u32, size: Option<usize>) -> Result<Bytes> {
        let withdraw = |number| self.ask(ControllerRequest::Withdraw(self.chunk(piece, number)));
        let mut all = match (self.copy.peer, size) {
            (Holder::Worker(peer), _) => return self.task.fetch(peer, self.tag(piece)).await,
            (_, None) => return withdraw(0).await,
            (_, Some(size)) => AlignedBuf::to_overwrite(size)?,
        };
        for (place, number) in all.chunks_mut(CHUNK_BYTES).zip(0..) {
            let chunk = Some(withdraw(number).await?).filter(|chunk| chunk.len() == place.len());
            place.copy_from_slice(&chunk.ok_or_else(damaged)?);
        }
        Ok(all.freeze())
    }

    async fn ask(&self, request: ControllerRequest) -> Result<Bytes> {
        let _turn = self.turns.acquire().await;
        self.task.progress.waiting(self.uplink.ask(request)).await
    }

    fn tag(&self, piece: u32) -> u64 {
        u64::from(self.copy.tag) << 32 | u64::from(piece)
    }

    fn chunk(&self, piece: u32, number: u32) -> ShareChunk {
        ShareChunk { session: self.task.session, share: self.copy.share, piece, number }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_whose_memory_has_changed_is_not_restored() {
        let holding = |piece: &'static [u8]| {
            let pieces = vec![(digest(b"kept"), Bytes::from_static(piece))];
            checked_shards(&Contents { pieces, order: vec![0, 0], twin: None })
        };
        assert_eq!(holding(b"kept").unwrap(), [&b"kept"[..]; 2]);
        assert_eq!(holding(b"kelp"), Err(damaged()));
    }
}
