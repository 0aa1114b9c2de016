//! Uploads and downloads: the only array bytes that pass through the controller.

use std::collections::hash_map::Entry;

use bytes::Bytes;
use byway_array::{DType, Region, ShardSpec, Strided, copy_strided};
use byway_protocol::{CHUNK_BYTES, Error, INLINE_BYTES, OpId, Part, ReadToken, Report, Result};
use byway_transport::{AlignedBuf, Inbox, Outbox, remote_read};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use crate::buffers::table::missing;
use crate::tasks::transfer::paste;
use crate::{Context, Outcome, blocking};

/// The next stretch of one part of an upload.
pub struct Chunk {
    pub part: u32,
    pub total: u64,
    pub len: usize,
}

/// The parts of an upload with their numbers, as each becomes whole.
pub type Arrivals = mpsc::UnboundedReceiver<Result<(u32, Bytes)>>;

/// Reads an upload's chunks straight into the memory of its shards.
pub struct Intake {
    /// With the number of bytes that have come.
    partial: FxHashMap<u32, (AlignedBuf, usize)>,
    whole: mpsc::UnboundedSender<Result<(u32, Bytes)>>,
}

/// Large downloads that the controller has yet to pull.
#[derive(Default)]
pub struct Offers(Mutex<FxHashMap<OpId, Bytes>>);

impl Intake {
    pub fn new() -> (Self, Arrivals) {
        let (whole, arrivals) = mpsc::unbounded_channel();
        (Self { partial: FxHashMap::default(), whole }, arrivals)
    }

    /// An error is the link's. One of the upload goes to its task.
    pub async fn read(&mut self, chunk: Chunk, inbox: &mut Inbox) -> Result<()> {
        match self.place(&chunk) {
            Some(place) => inbox.payload_into(place).await.map(|()| self.advance(&chunk)),
            None => inbox.payload(chunk.len).await.map(drop),
        }
    }

    /// Takes a chunk from the controller's memory.
    pub fn borrow(
        &mut self,
        chunk: Chunk,
        from: &ReadToken,
        pieces: &[(usize, usize)],
    ) -> Result<()> {
        let Some(mut place) = self.place(&chunk) else { return Ok(()) };
        let is_copied = pieces.iter().all(|&(address, len)| {
            place.split_off_mut(..len).is_some_and(|place| remote_read::copy(from, address, place))
        });
        let unreadable = || Error::invalid("the controller's memory cannot be read");
        is_copied.then(|| self.advance(&chunk)).ok_or_else(unreadable)
    }

    /// Where a chunk belongs. If there is no such place the upload fails.
    fn place(&mut self, chunk: &Chunk) -> Option<&mut [u8]> {
        let part = match self.partial.entry(chunk.part) {
            Entry::Occupied(begun) => Ok(begun.into_mut()),
            Entry::Vacant(new) => {
                AlignedBuf::to_overwrite(chunk.total as usize).map(|all| new.insert((all, 0)))
            }
        };
        let overlong = || Error::invalid("a chunk runs past the end of its upload");
        let place =
            part.and_then(|(all, filled)| all[*filled..].get_mut(..chunk.len).ok_or_else(overlong));
        place.map_err(|error| self.whole.send(Err(error))).ok()
    }

    fn advance(&mut self, chunk: &Chunk) {
        let Entry::Occupied(mut part) = self.partial.entry(chunk.part) else { return };
        part.get_mut().1 += chunk.len;
        if part.get().1 == part.get().0.len() {
            let _ = self.whole.send(Ok((chunk.part, part.remove().0.freeze())));
        }
    }
}

pub async fn upload(task: Context, parts: Vec<Part>, mut arrivals: Arrivals) -> Result<Outcome> {
    let [output] = &task.outputs[..] else {
        return Err(Error::invalid("an upload has one output"));
    };
    let mut shards = vec![None; output.devices.len()];
    while shards.iter().any(Option::is_none) {
        let (number, bytes) = arrivals.recv().await.ok_or_else(missing)??;
        let part = parts.iter().find(|part| part.number == number).ok_or_else(missing)?;
        let shard = densify(&output.spec, part.strides.clone(), bytes).await?;
        for (buffer, device) in shards.iter_mut().zip(output.devices.iter()) {
            if part.devices.contains(device) {
                *buffer = Some(shard.clone());
            }
        }
    }
    Ok(Outcome { outputs: vec![shards.into_iter().flatten().collect()], ..Outcome::default() })
}

async fn densify(spec: &ShardSpec, strides: Option<Vec<usize>>, bytes: Bytes) -> Result<Bytes> {
    if spec.dtype == DType::String {
        return Ok(bytes);
    }
    let element = spec.dtype.size();
    let view = strides
        .map_or(Strided::dense(&spec.shape, element), |strides| Strided { offset: 0, strides });
    let (wanted, got) = (view.end(&spec.shape, element)?, bytes.len());
    if wanted != got {
        return Err(Error::invalid(format!(
            "a host buffer of {spec} takes {wanted} bytes, not {got}"
        )));
    }
    if view.is_contiguous(&spec.shape, element) {
        return Ok(bytes);
    }
    paste(spec.clone(), vec![((bytes, view), Region::whole(&spec.shape))]).await
}

pub async fn download(
    task: Context,
    strides: Option<Vec<usize>>,
    offers: &Offers,
    outbox: &Outbox,
) -> Result<Outcome> {
    let input = task.inputs.first().ok_or_else(missing)?;
    let device = *input.devices().first().ok_or_else(missing)?;
    let spec = input.spec(device)?.clone();
    // A large one stays for as long as the client likes.
    let mut bytes = match input.try_glance(device).filter(|bytes| bytes.len() <= INLINE_BYTES) {
        Some(bytes) => bytes,
        None => input.read(device).await?,
    };
    let element = spec.dtype.size();
    if let Some(view) = strides.map(|strides| Strided { offset: 0, strides })
        && element > 0
        && !view.is_contiguous(&spec.shape, element)
    {
        bytes = blocking(move || {
            let mut spread = AlignedBuf::zeroed(view.end(&spec.shape, element)?)?;
            let dense = Strided::dense(&spec.shape, element);
            copy_strided(&spec.shape, element, (&bytes, &dense), (&mut spread, &view))?;
            Ok(spread.freeze())
        })
        .await?;
    }
    let offer = Report::Offer(task.op, bytes.len() as u64);
    if bytes.len() <= INLINE_BYTES {
        outbox.send_with(&offer, &bytes);
    } else {
        let address = bytes.as_ptr().expose_provenance();
        offers.0.lock().insert(task.op, bytes);
        outbox.send(&offer);
        remote_read::process_token()
            .into_iter()
            .for_each(|token| outbox.send(&Report::Lent(task.op, Box::new(token), address)));
    }
    Ok(Outcome::default())
}

impl Offers {
    /// Sends the next chunk. The controller bounds how many are under way.
    pub fn pull(&self, op: OpId, outbox: &Outbox) {
        let mut offers = self.0.lock();
        let Some(rest) = offers.get_mut(&op) else { return };
        drop(outbox.send_bulk(&Report::Chunk(op), rest.split_to(rest.len().min(CHUNK_BYTES))));
        if rest.is_empty() {
            offers.remove(&op);
        }
    }

    pub fn decline(&self, op: OpId) {
        self.0.lock().remove(&op);
    }
}
