//! This worker's share of a copy or reshard.

use bytes::Bytes;
use byway_array::{DeviceId, Region, ShardSpec, Strided, copy_strided};
use byway_protocol::{Build, Error, INLINE_BYTES, Origin, OutgoingPiece, Result};
use byway_transport::AlignedBuf;
use futures_util::future::{try_join, try_join_all};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::buffers::table::missing;
use crate::{Context, Input, Outcome, blocking};

/// Some bytes, and where a box lies in them.
type View = (Bytes, Strided);

pub async fn run(task: Context, sends: Vec<OutgoingPiece>, builds: Vec<Build>) -> Result<Outcome> {
    let ([input], [output]) = (&task.inputs[..], &task.outputs[..]) else {
        return Err(Error::invalid("a transfer has one input and one output"));
    };
    let send = |send: &'_ OutgoingPiece| {
        task.offer(send.tag, cut(input, send.device, send.region.clone()))
    };
    let origins: FxHashSet<_> =
        builds.iter().flat_map(|b| &b.pieces).map(|piece| &piece.0).collect();
    let task = &task;
    let obtain = async |origin: &Origin| {
        let bytes = match *origin {
            Origin::Local { device, .. } => input.read(device).await?,
            Origin::Remote { worker, tag } => task.fetch(worker, tag).await?,
        };
        Ok::<_, Error>((origin.clone(), bytes))
    };
    let build = async {
        let obtained: Vec<_> = origins.iter().map(|origin| obtain(origin)).collect();
        let sources: FxHashMap<_, _> = try_join_all(obtained).await?.into_iter().collect();
        let mut shards = FxHashMap::default();
        for build in &builds {
            let shard = assemble(input, &output.spec, build, &sources).await?;
            shards.extend(build.devices.iter().map(|&device| (device, shard.clone())));
        }
        output.devices.iter().map(|device| shards.remove(device).ok_or_else(missing)).collect()
    };
    let (_, shards) = try_join(try_join_all(sends.iter().map(send)), build).await?;
    Ok(Outcome { outputs: vec![shards], ..Outcome::default() })
}

/// A box of a local shard as dense bytes.
async fn cut(input: &Input, device: DeviceId, region: Option<Region>) -> Result<Bytes> {
    let bytes = input.read(device).await?;
    let Some(region) = region else { return Ok(bytes) };
    let spec = input.spec(device)?;
    let (element, view) =
        (spec.dtype.size(), Strided::region(&region, &spec.shape, spec.dtype.size()));
    if view.is_contiguous(&region.shape, element) {
        return Ok(bytes.slice(view.offset..view.end(&region.shape, element)?));
    }
    let whole = Region::whole(&region.shape);
    paste(ShardSpec { shape: region.shape, ..spec.clone() }, vec![((bytes, view), whole)]).await
}

async fn assemble(
    input: &Input,
    spec: &ShardSpec,
    Build { devices, pieces }: &Build,
    sources: &FxHashMap<Origin, Bytes>,
) -> Result<Bytes> {
    let element = spec.dtype.size();
    let mut views = Vec::with_capacity(pieces.len());
    for (origin, place) in pieces {
        let bytes = sources[origin].clone();
        let view = match origin {
            Origin::Local { device, region: Some(region) } => {
                Strided::region(region, &input.spec(*device)?.shape, element)
            }
            // Shards that shared their memory could not be donated in place.
            Origin::Local { device, .. } if !devices.contains(device) && spec.bytes() > 0 => {
                Strided::dense(&place.shape, element)
            }
            _ if place.shape == spec.shape => return Ok(bytes),
            _ => Strided::dense(&place.shape, element),
        };
        views.push(((bytes, view), place.clone()));
    }
    paste(spec.clone(), views).await
}

/// A new shard made of these boxes, which must cover it. A small one is not worth a trip to another thread.
pub async fn paste(spec: ShardSpec, pieces: Vec<(View, Region)>) -> Result<Bytes> {
    let size = spec.bytes();
    let work = move || {
        let (mut shard, element) = (AlignedBuf::to_overwrite(size)?, spec.dtype.size());
        for ((bytes, from), place) in &pieces {
            let to = Strided::region(place, &spec.shape, element);
            copy_strided(&place.shape, element, (bytes, from), (&mut shard, &to))?;
        }
        Ok(shard.freeze())
    };
    if size <= INLINE_BYTES { work() } else { blocking(work).await }
}
