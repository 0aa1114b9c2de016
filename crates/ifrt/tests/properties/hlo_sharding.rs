//! One layout, written in each spelling of `xla.OpSharding`, gives the tiles that it was made from.

use byway_array::{Shape, Tiling};
use byway_ifrt::proto::named_sharding::{AxisRef, Dimension, Mesh, axis_ref, mesh};
use byway_ifrt::proto::{NamedSharding, OpSharding};
use byway_ifrt::tiling_from_hlo;
use byway_protocol::Result;
use proptest::prelude::*;
use prost::Message;

use crate::{config, damage, damaged};

const RANK: usize = 2;
const MANUAL: i32 = 4;

/// Shards in a row-major mesh, and the dimension of the array that each axis of it cuts.
#[derive(Debug, Clone)]
struct Layout {
    sizes: Vec<i64>,
    /// The axes that cut each dimension, major first, and last those that cut none.
    axes: [Vec<usize>; RANK + 1],
}

fn layouts() -> impl Strategy<Value = Layout> {
    prop::collection::vec((1..=3i64, 0..=RANK, any::<u8>()), 1..=4).prop_map(|mesh| {
        let axes = std::array::from_fn(|dim| {
            let mut axes: Vec<_> = (0..mesh.len()).filter(|&axis| mesh[axis].1 == dim).collect();
            axes.sort_by_key(|&axis| mesh[axis].2);
            axes
        });
        Layout { sizes: mesh.iter().map(|axis| axis.0).collect(), axes }
    })
}

impl Layout {
    fn shards(&self) -> usize {
        self.sizes.iter().product::<i64>() as usize
    }

    fn counts(&self) -> Vec<i64> {
        self.axes.iter().map(|axes| axes.iter().map(|&axis| self.sizes[axis]).product()).collect()
    }

    /// The shards as nested loops over these axes visit them.
    fn visit(&self, axes: &[usize], at: &mut Vec<i64>, shards: &mut Vec<i64>) {
        let Some((&axis, inner)) = axes.split_first() else {
            return shards.push(at.iter().zip(&self.sizes).fold(0, |n, (at, size)| n * size + at));
        };
        for step in 0..self.sizes[axis] {
            at[axis] = step;
            self.visit(inner, at, shards);
        }
    }

    fn assignment(&self) -> Vec<i64> {
        let mut shards = Vec::new();
        self.visit(&self.axes.concat(), &mut vec![0; self.sizes.len()], &mut shards);
        shards
    }

    /// The tiling, if the shard at each place in the mesh is the one that `names` has there.
    fn naive(&self, names: &[i64]) -> Tiling {
        let counts: Vec<_> = self.counts().into_iter().map(|count| count as usize).collect();
        let mut tile_of_shard = vec![0; self.shards()];
        for (replicas, tile) in self.assignment().chunks(counts[RANK]).zip(0..) {
            replicas.iter().for_each(|&at| tile_of_shard[names[at as usize] as usize] = tile);
        }
        let tiles = Shape::new(counts[..RANK].to_vec()).unwrap();
        match tiles.elements() {
            1 => Tiling::Replicated,
            _ => Tiling::Grid { tiles, tile_of_shard: tile_of_shard.into() },
        }
    }

    fn in_order(&self) -> Vec<i64> {
        (0..self.shards() as i64).collect()
    }

    fn tiled(&self) -> OpSharding {
        OpSharding {
            r#type: 3,
            tile_assignment_dimensions: self.counts(),
            replicate_on_last_tile_dim: true,
            ..Default::default()
        }
    }

    fn listed(&self) -> OpSharding {
        OpSharding { tile_assignment_devices: self.assignment(), ..self.tiled() }
    }

    fn iota(&self) -> OpSharding {
        let iota_transpose_perm = self.axes.concat().iter().map(|&axis| axis as i32).collect();
        OpSharding { iota_reshape_dims: self.sizes.clone(), iota_transpose_perm, ..self.tiled() }
    }

    /// The first `merged` axes are parts of one axis of the named mesh.
    fn named(&self, merged: usize, mesh: Mesh) -> OpSharding {
        let merged = merged.clamp(1, self.sizes.len());
        let before = |axis: usize| self.sizes[..axis].iter().product();
        let sizes = [before(merged)].into_iter().chain(self.sizes[merged..].iter().copied());
        let axis = |&axis: &usize| AxisRef {
            mesh_axis_index: (axis + 1).saturating_sub(merged) as i64,
            sub_axis_info: (merged > 1 && axis < merged)
                .then(|| axis_ref::SubAxis { pre_size: before(axis), size: self.sizes[axis] }),
        };
        let dimension = |axes: &Vec<usize>| Dimension { axes: axes.iter().map(axis).collect() };
        let named = NamedSharding {
            mesh: Some(Mesh { axes: sizes.map(|size| mesh::Axis { size }).collect(), ..mesh }),
            dim_shardings: self.axes[..RANK].iter().map(dimension).collect(),
            ..Default::default()
        };
        OpSharding { named_sharding: Some(named), ..Default::default() }
    }

    fn decode(&self, sharding: &OpSharding) -> Result<Tiling> {
        tiling_from_hlo(&sharding.encode_to_vec(), &shape(), self.shards())
    }
}

fn shape() -> Shape {
    Shape::new(vec![81 * 16; RANK]).unwrap()
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_list_an_iota_and_a_mesh_all_give_the_naive_tiles(layout in layouts(), merged in 0..4usize) {
        for spelling in [layout.listed(), layout.iota(), layout.named(merged, Mesh::default())] {
            prop_assert_eq!(layout.decode(&spelling), Ok(layout.naive(&layout.in_order())));
        }
    }

    #[test]
    fn a_mesh_may_hold_its_shards_in_another_order(layout in layouts(), merged in 0..4usize) {
        let mut other = layout.clone();
        other.axes.reverse();
        let transform = mesh::IotaTransform {
            reshape_dims: other.sizes.clone(),
            transpose_perm: other.axes.concat().iter().map(|&axis| axis as i64).collect(),
        };
        for mesh in [
            Mesh { device_ids: other.assignment(), ..Default::default() },
            Mesh { iota_transform: Some(transform), ..Default::default() },
        ] {
            let decoded = layout.decode(&layout.named(merged, mesh));
            prop_assert_eq!(decoded, Ok(layout.naive(&other.assignment())));
        }
    }

    #[test]
    fn manual_shards_have_a_shape_and_no_place(layout in layouts()) {
        let manual = OpSharding { last_tile_dims: vec![MANUAL], ..layout.iota() };
        let dims = shape().iter().zip(layout.counts()).map(|(dim, n)| dim / n as usize).collect();
        let shapes = vec![Shape::new(dims).unwrap(); layout.shards()];
        prop_assert_eq!(layout.decode(&manual), Ok(Tiling::Unplaced(shapes.into())));
    }

    #[test]
    fn a_mesh_axis_cannot_cut_two_dimensions(mut layout in layouts()) {
        let axis = layout.sizes.len();
        layout.sizes.extend([2, 2]);
        layout.axes[..RANK].iter_mut().for_each(|axes| axes.push(axis));
        prop_assert!(layout.decode(&layout.named(1, Mesh::default())).is_err());
    }

    #[test]
    fn a_damaged_sharding_is_refused_or_gives_each_tile_as_many_shards(
        layout in layouts(),
        damage in damage(),
    ) {
        for spelling in [layout.listed(), layout.iota(), layout.named(2, Mesh::default())] {
            let bytes = damaged(spelling.encode_to_vec(), &damage);
            let decoded = tiling_from_hlo(&bytes, &shape(), layout.shards());
            if let Ok(Tiling::Grid { tiles, tile_of_shard }) = decoded {
                for tile in 0..tiles.elements() as u32 {
                    let holders = tile_of_shard.iter().filter(|&&held| held == tile).count();
                    prop_assert_eq!(holders * tiles.elements(), layout.shards());
                }
            }
        }
    }
}
