//! Copies and reshards, as sends and builds for each worker.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use byway_array::{ArraySpec, DType, Piece, Region, Shape, Tiling, plan_reshard};
use byway_protocol::{
    Build, Code, Error, Origin, OutgoingPiece, Result, SessionId, Work, WorkerId,
};
use rustc_hash::FxHashMap;

use crate::buffers::BufferSpec;
use crate::ops::{Kind, OpSpec, TaskPayload};
use crate::{Array, Controller};

impl Controller {
    /// The same value under another sharding. Only the bytes that a worker lacks are sent to it,
    /// and those once, however many of its devices need them.
    pub(crate) fn reshard(
        &mut self,
        session: SessionId,
        array: &Array,
        to: ArraySpec,
    ) -> Result<Array> {
        let from = &*array.spec;
        if *from == to {
            return Ok(array.clone());
        }
        self.placements.of(to.devices())?;
        let same_cut = (from.dtype(), from.shape(), &from.sharding().tiling, from.devices().len())
            == (to.dtype(), to.shape(), &to.sharding().tiling, to.devices().len());
        let plan = match same_cut {
            true => self.plan_copy(from, &to)?,
            false => plan_reshard(from, &to, |device| self.placements.home(device))?,
        };
        self.transfer(session, array, to, plan)
    }

    /// The same bytes on the same devices under another type.
    pub(crate) fn bitcast(
        &mut self,
        session: SessionId,
        array: &Array,
        to: ArraySpec,
    ) -> Result<Array> {
        let (old, new) = (array.spec.shard_spec()?, to.shard_spec()?);
        let is_reshape = old.dtype == new.dtype && old.shape.elements() == new.shape.elements();
        let plain = |dtype: DType| dtype.bits() >= 8 || is_reshape;
        if old.bytes() != new.bytes() || !plain(old.dtype) || !plain(new.dtype) {
            return Err(Error::invalid(format!("cannot bitcast shards of {old} to {new}")));
        }
        if array.spec.devices() != to.devices() {
            return Err(Error::invalid("a bitcast cannot change an array's devices"));
        }
        let piece = |source| Piece {
            source,
            from: Region::whole(&old.shape),
            to: Region::whole(&new.shape),
        };
        let plan = (0..to.devices().len()).map(|shard| vec![piece(shard)]).collect();
        self.transfer(session, array, to, plan)
    }

    /// Shard for shard, in time linear in the devices, and also where the tiling places nothing.
    fn plan_copy(&self, from: &ArraySpec, to: &ArraySpec) -> Result<Vec<Vec<Piece>>> {
        let whole = Region::whole(&from.shard_spec()?.shape);
        let tile = |shard: usize| match &from.sharding().tiling {
            Tiling::Replicated => 0,
            Tiling::Grid { tile_of_shard, .. } => tile_of_shard[shard] as usize,
            _ => shard,
        };
        let mut sources = FxHashMap::default();
        for (shard, &device) in from.devices().iter().enumerate() {
            sources.entry((tile(shard), self.placements.home(device))).or_insert(shard);
        }
        let pieces = to.devices().iter().enumerate().map(|(shard, &device)| {
            let source =
                *sources.entry((tile(shard), self.placements.home(device))).or_insert(shard);
            vec![Piece { source, from: whole.clone(), to: whole.clone() }]
        });
        Ok(pieces.collect())
    }

    fn transfer(
        &mut self,
        session: SessionId,
        array: &Array,
        to: ArraySpec,
        plan: Vec<Vec<Piece>>,
    ) -> Result<Array> {
        let (old, new) = (array.spec.shard_spec()?, to.shard_spec()?);
        let is_whole = |region: &Region, shape: &Shape| region.shape == *shape;
        let cuts =
            |piece: &Piece| !is_whole(&piece.from, &old.shape) || !is_whole(&piece.to, &new.shape);
        if old.dtype == DType::String && plan.iter().flatten().any(cuts) {
            let message = "an array of strings can be copied, but not cut into other shards";
            return Err(Error::new(Code::Unimplemented, message));
        }
        let mut payload = BTreeMap::<WorkerId, (Vec<OutgoingPiece>, Vec<Build>)>::new();
        let (mut tags, mut built, mut read) =
            (FxHashMap::default(), FxHashMap::default(), BTreeSet::new());
        for (&device, pieces) in to.devices().iter().zip(plan) {
            let receiver = self.placements.home(device);
            let mut locate = |Piece { source, from, to }| {
                read.insert(source);
                let device = array.spec.devices()[source];
                let region = (!is_whole(&from, &old.shape)).then_some(from);
                let worker = self.placements.home(device);
                if worker == receiver {
                    return (Origin::Local { device, region }, to);
                }
                let next = tags.len() as u64;
                let tag = *tags.entry((receiver, device, region.clone())).or_insert(next);
                if tag == next {
                    payload.entry(worker).or_default().0.push(OutgoingPiece {
                        tag,
                        device,
                        region,
                    });
                }
                (Origin::Remote { worker, tag }, to)
            };
            let pieces: Vec<_> = pieces.into_iter().map(&mut locate).collect();
            let builds = &mut payload.entry(receiver).or_default().1;
            let index = *built.entry((receiver, pieces.clone())).or_insert(builds.len());
            if index == builds.len() {
                builds.push(Build { devices: Vec::new(), pieces });
            }
            builds[index].devices.push(device);
        }
        let op_spec = OpSpec {
            label: "transfer".into(),
            workers: payload.keys().copied().collect(),
            inputs: vec![self.pick(read.into_iter().map(|shard| array.shard(shard)).collect())],
            outputs: [Arc::new(BufferSpec {
                placement: self.placements.of(to.devices())?,
                spec: new,
                origin: "a transfer".into(),
            })]
            .into(),
            kind: Kind::Transfer,
            payload: TaskPayload::Each(
                payload
                    .into_values()
                    .map(|(sends, builds)| Work::Transfer { sends, builds })
                    .collect(),
            ),
        };
        Ok(self.enqueue_with_results(session, op_spec, [Arc::new(to)]).1.remove(0))
    }
}
