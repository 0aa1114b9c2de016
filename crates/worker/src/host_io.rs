//! Uploads and downloads: the only array bytes that pass through the controller.

use bytes::Bytes;
use byway_array::{DType, Region, ShardSpec, Strided, copy_strided};
use byway_link::{
    AlignedBuf, CHUNK_BYTES, Error, INLINE_BYTES, OpId, Outbox, Part, Report, Result,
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
    pub bytes: Bytes,
}

/// Large downloads that the controller has yet to pull.
#[derive(Default)]
pub struct Offers(Mutex<FxHashMap<OpId, Bytes>>);

pub async fn upload(
    task: Context,
    parts: Vec<Part>,
    mut chunks: mpsc::UnboundedReceiver<Chunk>,
) -> Result<Outcome> {
    let [output] = &task.outputs[..] else {
        return Err(Error::invalid("an upload has one output"));
    };
    let mut partial = FxHashMap::<u32, (AlignedBuf, usize)>::default();
    let mut shards = vec![None; output.devices.len()];
    while shards.iter().any(Option::is_none) {
        let Chunk { part: number, total, mut bytes } = chunks.recv().await.ok_or_else(missing)?;
        let part = parts.get(number as usize).ok_or_else(missing)?;
        if bytes.len() as u64 != total {
            let (mut buffer, filled) = match partial.remove(&number) {
                Some(begun) => begun,
                None => (AlignedBuf::to_overwrite(total as usize)?, 0),
            };
            let end = filled + bytes.len();
            buffer.get_mut(filled..end).ok_or_else(missing)?.copy_from_slice(&bytes);
            if end < buffer.len() {
                partial.insert(number, (buffer, end));
                continue;
            }
            bytes = buffer.freeze();
        }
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
    let (mut bytes, spec) = (input.read(device).await?, input.spec(device)?.clone());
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
