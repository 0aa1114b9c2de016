//! Uploads and downloads: the only array bytes that pass through the controller.

use bytes::Bytes;
use byway_array::{DType, Region, ShardSpec, Strided, copy_strided};
use byway_link::{
    AlignedBuf, CHUNK_BYTES, Error, INLINE_BYTES, Inbox, OpId, Outbox, Part, Report, Result,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use crate::table::missing;
use crate::transfer::paste;
use crate::{Context, Outcome, blocking};

/// The next stretch of one part of an upload.
pub struct Chunk {
    pub part: u32,
    pub total: u64,
    pub len: usize,
}

/// The parts of an upload with their numbers, as each becomes whole.
pub type Arrivals = mpsc::UnboundedReceiver<Result<(u32, Bytes)>>;

/// Reads an upload's chunks from the socket straight into the memory of its shards.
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
    pub async fn read(
        &mut self,
        Chunk { part, total, len }: Chunk,
        inbox: &mut Inbox,
    ) -> Result<()> {
        let new = || AlignedBuf::to_overwrite(total as usize).map(|buffer| (buffer, 0));
        let (mut buffer, filled) = match self.partial.remove(&part).map_or_else(new, Ok) {
            Ok(begun) => begun,
            Err(error) => {
                let _ = self.whole.send(Err(error));
                return inbox.payload(len).await.map(drop);
            }
        };
        let overlong = || Error::invalid("a chunk runs past the end of its upload");
        inbox.payload_into(buffer[filled..].get_mut(..len).ok_or_else(overlong)?).await?;
        if filled + len < buffer.len() {
            self.partial.insert(part, (buffer, filled + len));
        } else {
            let _ = self.whole.send(Ok((part, buffer.freeze())));
        }
        Ok(())
    }
}

pub async fn upload(task: Context, parts: Vec<Part>, mut arrivals: Arrivals) -> Result<Outcome> {
    let [output] = &task.outputs[..] else {
        return Err(Error::invalid("an upload has one output"));
    };
    let mut shards = vec![None; output.devices.len()];
    while shards.iter().any(Option::is_none) {
        let (number, bytes) = arrivals.recv().await.ok_or_else(missing)??;
        let part = parts.get(number as usize).ok_or_else(missing)?;
        let shard = densify(&output.spec, part.strides.clone(), bytes).await?;
        for (slot, device) in shards.iter_mut().zip(output.devices.iter()) {
            if part.devices.contains(device) {
                *slot = Some(shard.clone());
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
        offers.0.lock().insert(task.op, bytes);
        outbox.send(&offer);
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
