//! Arrays, and the regroupings of their shards that move nothing.

use std::sync::Arc;

use byway_array::{ArraySpec, DeviceId, ShardSpec, Sharding, Tiling};
use byway_protocol::{Error, Regroup, Result, SessionId, ShardRef, Shards};
use rustc_hash::FxHashMap;

use crate::Controller;

/// A typed view of shards on the workers.
///
/// It keeps nothing alive, and is valid only until the next poll or the release of its handle.
#[derive(Debug, Clone)]
pub struct Array {
    pub(crate) spec: Arc<ArraySpec>,
    pub(crate) shards: Shards,
}

impl Array {
    /// Its type.
    pub fn spec(&self) -> &Arc<ArraySpec> {
        &self.spec
    }

    /// Where its shards are.
    pub fn shards(&self) -> &Shards {
        &self.shards
    }

    pub(crate) fn shard(&self, index: usize) -> ShardRef {
        match &self.shards {
            Shards::Whole(buffer) => {
                ShardRef { buffer: *buffer, device: self.spec.devices()[index] }
            }
            Shards::Picked(picks) => picks[index],
        }
    }
}

impl Controller {
    /// Makes arrays from other arrays. Only copies and reshards move any bytes.
    pub(crate) fn regroup(
        &mut self,
        session: SessionId,
        inputs: &[Array],
        how: Regroup,
    ) -> Result<Vec<Array>> {
        let only = || match inputs {
            [only] => Ok(only),
            _ => Err(Error::invalid(format!("expected one array, got {}", inputs.len()))),
        };
        let pair = |specs: Vec<ArraySpec>| match specs.len() == inputs.len() {
            true => Ok(inputs.iter().zip(specs)),
            false => Err(Error::invalid("the numbers of arrays and specs differ")),
        };
        match how {
            Regroup::Disassemble => {
                let array = only()?;
                Ok((0..array.spec.devices().len()).map(|i| self.single(array, i)).collect())
            }
            Regroup::FirstShard => Ok(vec![self.single(only()?, 0)]),
            Regroup::Assemble(shape, sharding) => {
                let first =
                    inputs.first().ok_or_else(|| Error::invalid("no shards to assemble"))?;
                if inputs.iter().any(|input| input.spec.devices().len() != 1) {
                    return Err(Error::invalid("only single-device arrays can be assembled"));
                }
                let spec = ArraySpec::new(first.spec.dtype(), shape, sharding)?;
                Ok(vec![self.assemble(spec, inputs.iter().map(|input| input.shard(0)).collect())?])
            }
            Regroup::Remap(outputs) => self.remap(inputs, outputs),
            Regroup::Copy(devices, memory) => {
                let copy = |input: &Array| {
                    let mut sharding = input.spec.sharding().clone();
                    sharding.devices = devices.clone().unwrap_or(sharding.devices);
                    sharding.memory = memory.unwrap_or(sharding.memory);
                    let spec =
                        ArraySpec::new(input.spec.dtype(), input.spec.shape().clone(), sharding);
                    self.reshard(session, input, spec?)
                };
                inputs.iter().map(copy).collect()
            }
            Regroup::Reshard(specs) => {
                pair(specs)?.map(|(input, spec)| self.reshard(session, input, spec)).collect()
            }
            Regroup::Bitcast(specs) => {
                pair(specs)?.map(|(input, spec)| self.bitcast(session, input, spec)).collect()
            }
        }
    }

    /// One shard of an array, as an array.
    pub(crate) fn single(&self, array: &Array, index: usize) -> Array {
        let shard = array.shard(index);
        let buffer = self.buffers.held(shard.buffer);
        let spec = ShardSpec { memory: array.spec.sharding().memory, ..buffer.spec.clone() };
        Array {
            spec: Arc::new(ArraySpec::single(spec, shard.device)),
            shards: self.pick(vec![shard]),
        }
    }

    /// The shortest way to name these shards.
    pub(crate) fn pick(&self, picks: Vec<ShardRef>) -> Shards {
        let Some(first) = picks.first().map(|pick| pick.buffer) else {
            return Shards::Picked(picks.into());
        };
        let devices = &self.buffers.held(first).placement.devices;
        let whole = devices.iter().map(|&device| ShardRef { buffer: first, device });
        match picks.iter().copied().eq(whole) {
            true => Shards::Whole(first),
            false => Shards::Picked(picks.into()),
        }
    }

    fn assemble(&self, mut spec: ArraySpec, picks: Vec<ShardRef>) -> Result<Array> {
        let devices: Vec<DeviceId> = picks.iter().map(|pick| pick.device).collect();
        if devices != **spec.devices() {
            let (have, want): (Vec<_>, _) = (devices.iter().map(|d| d.0).collect(), spec.devices());
            return Err(Error::invalid(format!(
                "the shards are on devices {have:?}, not {want:?}"
            )));
        }
        if spec.sharding().tiling == Tiling::Opaque {
            // The client does not state the shapes of the shards, and a copy must know them.
            let shapes = picks.iter().map(|pick| self.buffers.held(pick.buffer).spec.shape.clone());
            let tiling = Tiling::Unplaced(shapes.collect());
            let sharding = Sharding { tiling, ..spec.sharding().clone() };
            spec = ArraySpec::new(spec.dtype(), spec.shape().clone(), sharding)?;
        }
        let even = spec.shard_spec().ok();
        for (index, pick) in picks.iter().enumerate() {
            let have = &self.buffers.held(pick.buffer).spec;
            let shape = match (&even, &spec.sharding().tiling) {
                (Some(even), _) => Some(even.shape.clone()),
                (None, Tiling::Unplaced(shapes)) => Some(shapes[index].clone()),
                (None, _) => spec.region(index).map(|region| region.shape),
            };
            if have.dtype != spec.dtype() || shape.is_some_and(|shape| shape != have.shape) {
                let (dtype, shape) = (spec.dtype(), spec.shape());
                return Err(Error::invalid(format!(
                    "{have} is not shard {index} of {dtype}{shape:?}"
                )));
            }
        }
        Ok(Array { spec: Arc::new(spec), shards: self.pick(picks) })
    }

    fn remap(&self, inputs: &[Array], outputs: Vec<(ArraySpec, Vec<usize>)>) -> Result<Vec<Array>> {
        let mut shard_on = FxHashMap::default();
        for (number, input) in inputs.iter().enumerate() {
            let shards = (0..input.spec.devices().len()).map(|index| input.shard(index));
            shard_on.extend(shards.map(|shard| ((number, shard.device), shard)));
        }
        let build = |(spec, sources): (ArraySpec, Vec<usize>)| {
            let pick = |(&input, &device): (&usize, &DeviceId)| {
                let missing =
                    || Error::invalid(format!("input {input} has no shard on device {device}"));
                shard_on.get(&(input, device)).copied().ok_or_else(missing)
            };
            let picks =
                sources.iter().zip(spec.devices().iter()).map(pick).collect::<Result<_>>()?;
            self.assemble(spec, picks)
        };
        outputs.into_iter().map(build).collect()
    }
}
