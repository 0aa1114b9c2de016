//! `xla.OpSharding`, in its three spellings: a list of shards, an iota, and axes of a mesh.

use byway_array::{Shape, Tiling};
use byway_protocol::{Error, Result};

use crate::proto::{self, named_sharding};

const REPLICATED: i32 = 0;
const MAXIMAL: i32 = 1;
const OTHER: i32 = 3;

/// A decoded `OpSharding`.
pub struct Cut {
    /// How the shape is cut.
    pub tiling: Tiling,
    /// False if shards of the same tile may differ, as unreduced and manual ones do.
    pub replicas_agree: bool,
}

pub fn parse(sharding: &proto::OpSharding, shards: usize) -> Result<Cut> {
    if let Some(named) = &sharding.named_sharding {
        return parse_named(named, shards);
    }
    if sharding.r#type != OTHER {
        let replicas_agree = [REPLICATED, MAXIMAL].contains(&sharding.r#type);
        return Ok(Cut { tiling: Tiling::Replicated, replicas_agree });
    }
    let dims = &sharding.tile_assignment_dimensions;
    let groups = sharding.last_tile_dims.len().max(sharding.replicate_on_last_tile_dim.into());
    let rank = dims.len().checked_sub(groups).ok_or_else(|| malformed("too few dimensions"))?;
    let assignment = match sharding.iota_reshape_dims.is_empty() {
        true => listed(&sharding.tile_assignment_devices, shards)?,
        false => {
            let order = sharding.iota_transpose_perm.iter().map(|&axis| axis.into());
            iota(&sharding.iota_reshape_dims, order, shards)?
        }
    };
    Ok(Cut {
        tiling: Tiling::grid(Shape::from_signed(&dims[..rank])?, &assignment)?,
        replicas_agree: sharding.last_tile_dims.iter().all(|&kind| kind == REPLICATED),
    })
}

/// The `OpSharding` of a grid.
pub fn encode_grid(tiles: &Shape, tile_of_shard: &[u32]) -> proto::OpSharding {
    let mut shards: Vec<i64> = (0..tile_of_shard.len() as i64).collect();
    shards.sort_by_key(|&shard| tile_of_shard[shard as usize]);
    let replicas = shards.len() / tiles.elements();
    let dims = tiles.iter().copied().chain((replicas > 1).then_some(replicas));
    proto::OpSharding {
        r#type: OTHER,
        tile_assignment_dimensions: dims.map(|dim| dim as i64).collect(),
        tile_assignment_devices: shards,
        replicate_on_last_tile_dim: replicas > 1,
        ..Default::default()
    }
}

fn parse_named(named: &proto::NamedSharding, shards: usize) -> Result<Cut> {
    let replicas_agree = named.unreduced_axes.is_empty() && named.manual_axes.is_empty();
    let mesh = named.mesh.clone().unwrap_or_default();
    if named.dim_shardings.iter().all(|dim| dim.axes.is_empty()) {
        return Ok(Cut { tiling: Tiling::Replicated, replicas_agree });
    }
    let sizes = Shape::from_signed(&mesh.axes.iter().map(|axis| axis.size).collect::<Vec<_>>())?;
    if sizes.elements() != shards {
        return Err(malformed("the mesh has another size than the device list"));
    }
    let shard_at = match (mesh.iota_transform, mesh.device_ids.is_empty()) {
        (Some(t), _) => iota(&t.reshape_dims, t.transpose_perm.iter().copied(), shards)?,
        (None, true) => (0..shards as u32).collect(),
        (None, false) => listed(&mesh.device_ids, shards)?,
    };
    let (mut tiles, mut digits) = (Vec::new(), Vec::new());
    for dim in &named.dim_shardings {
        let mut count = 1usize;
        for axis in &dim.axes {
            let (stride, size) = digit(axis, &sizes).ok_or_else(|| malformed("a bad mesh axis"))?;
            count = count.saturating_mul(size);
            digits.push((stride, size));
        }
        tiles.push(count);
    }
    let tiles = Shape::new(tiles)?;
    let tile = |at: usize| digits.iter().fold(0, |t, (stride, size)| t * size + at / stride % size);
    let mut order: Vec<usize> = (0..shard_at.len()).collect();
    order.sort_by_key(|&at| tile(at));
    let replicas = (shards / tiles.elements()).max(1);
    if order.iter().enumerate().any(|(rank, &at)| tile(at) != rank / replicas) {
        return Err(malformed("its mesh axes overlap"));
    }
    let assignment: Vec<u32> = order.into_iter().map(|at| shard_at[at]).collect();
    Ok(Cut { tiling: Tiling::grid(tiles, &assignment)?, replicas_agree })
}

/// The stride and size of an axis, or part of one, within a row-major position in the mesh.
fn digit(axis: &named_sharding::AxisRef, sizes: &Shape) -> Option<(usize, usize)> {
    let index = usize::try_from(axis.mesh_axis_index).ok()?;
    let (whole, stride) = (*sizes.get(index)?, sizes[index + 1..].iter().product::<usize>());
    let Some(part) = axis.sub_axis_info else { return Some((stride, whole)) };
    let size = usize::try_from(part.size).ok()?;
    let major = usize::try_from(part.pre_size).ok()?.checked_mul(size)?;
    whole.is_multiple_of(major).then(|| (stride * (whole / major), size))
}

fn listed(list: &[i64], shards: usize) -> Result<Vec<u32>> {
    if list.len() != shards {
        return Err(malformed("the list of shards has another size than the device list"));
    }
    Ok(list.iter().map(|&shard| u32::try_from(shard).unwrap_or(u32::MAX)).collect())
}

/// `arange(shards).reshape(dims).transpose(order).ravel()`.
fn iota(dims: &[i64], order: impl Iterator<Item = i64>, shards: usize) -> Result<Vec<u32>> {
    let dims = Shape::from_signed(dims)?;
    let order: Vec<usize> = order.map(|axis| axis as usize).collect();
    let is_permutation = order.len() == dims.len() && (0..dims.len()).all(|a| order.contains(&a));
    if dims.elements() != shards || !is_permutation {
        return Err(malformed("the iota does not fit the device list"));
    }
    let mut values = vec![0];
    for axis in order {
        let stride = dims[axis + 1..].iter().product::<usize>() as u32;
        let steps = dims[axis] as u32;
        values = values.iter().flat_map(|at| (0..steps).map(move |i| at + i * stride)).collect();
    }
    Ok(values)
}

fn malformed(why: &str) -> Error {
    Error::invalid(format!("malformed HLO sharding: {why}"))
}
