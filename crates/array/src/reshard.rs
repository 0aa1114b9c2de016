//! Plans that rebuild an array's shards under another sharding.

use std::collections::HashMap;
use std::hash::Hash;

use crate::index::RegionIndex;
use crate::{ArraySpec, DeviceId, Invalid, Region, require};

/// A box of elements that one new shard takes from one old shard.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Piece {
    /// The number of the old shard.
    pub source: usize,
    /// The box within the old shard.
    pub from: Region,
    /// The box within the new shard.
    pub to: Region,
}

/// For each shard of `to`, the pieces of `from` that make it up.
///
/// `home` names the process that holds a device. A piece comes from a replica on the same device if
/// there is one, then from one in the same process, and otherwise from the replicas in turn.
pub fn plan_reshard<P: Eq + Hash>(
    from: &ArraySpec,
    to: &ArraySpec,
    home: impl Fn(DeviceId) -> P,
) -> Result<Vec<Vec<Piece>>, Invalid> {
    require!(
        from.dtype() == to.dtype() && from.shape() == to.shape(),
        "cannot reshard {}{:?} into {}{:?}",
        from.dtype(),
        from.shape(),
        to.dtype(),
        to.shape()
    );
    let mut tiles = Tiles::of(from)?;
    let (mut on_device, mut in_process) = (HashMap::new(), HashMap::new());
    for (shard, (&device, &tile)) in from.devices().iter().zip(&tiles.of_shard).enumerate() {
        on_device.entry((tile, device)).or_insert(shard);
        in_process.entry((tile, home(device))).or_insert(shard);
    }
    let mut plan = Vec::with_capacity(to.devices().len());
    for (shard, &device) in to.devices().iter().enumerate() {
        let wanted = region(to, shard)?;
        let mut pieces = Vec::new();
        for number in tiles.index.meeting(&wanted) {
            let tile = &mut tiles.all[number];
            let Some(common) = tile.region.intersect(&wanted) else { continue };
            // A process that needs one tile for several devices takes it from the same replica each
            // time, so that the caller can send it once.
            let source = on_device.get(&(number, device)).copied().unwrap_or_else(|| {
                *in_process.entry((number, home(device))).or_insert_with(|| tile.next_replica())
            });
            let (from, to) = (common.within(&tile.region), common.within(&wanted));
            pieces.push(Piece { source, from, to });
        }
        let covered: usize = pieces.iter().map(|piece| piece.to.shape.elements()).sum();
        require!(covered == wanted.shape.elements(), "the shards do not cover their array once");
        plan.push(pieces);
    }
    Ok(plan)
}

/// The distinct regions of an array's shards.
struct Tiles {
    all: Vec<Tile>,
    of_shard: Vec<usize>,
    index: RegionIndex,
}

struct Tile {
    region: Region,
    replicas: Vec<usize>,
    turns: usize,
}

impl Tile {
    fn next_replica(&mut self) -> usize {
        self.turns += 1;
        self.replicas[(self.turns - 1) % self.replicas.len()]
    }
}

impl Tiles {
    fn of(spec: &ArraySpec) -> Result<Self, Invalid> {
        let (mut all, mut of_shard, mut positions) = (Vec::new(), Vec::new(), HashMap::new());
        for shard in 0..spec.devices().len() {
            let position = *positions.entry(region(spec, shard)?).or_insert_with_key(|region| {
                all.push(Tile { region: region.clone(), replicas: Vec::new(), turns: 0 });
                all.len() - 1
            });
            all[position].replicas.push(shard);
            of_shard.push(position);
        }
        let index = RegionIndex::new(all.iter().map(|tile| &tile.region));
        Ok(Self { all, of_shard, index })
    }
}

fn region(spec: &ArraySpec, shard: usize) -> Result<Region, Invalid> {
    spec.region(shard)
        .ok_or_else(|| Invalid("the sharding does not say where its shards belong".into()))
}
