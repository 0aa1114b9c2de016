//! Regular grids over regions.

use std::ops::Range;

use byway_array::{Region, Shape};

/// The indices of the chunks that overlap a region, in row-major order.
pub fn overlapping(region: &Region, chunk: &Shape) -> impl Iterator<Item = Vec<usize>> + use<> {
    let axes = region.origin.iter().zip(region.shape.iter()).zip(chunk.iter());
    indices(axes.map(|((&at, &len), &step)| match len {
        0 => 0..0,
        _ => at / step..(at + len).div_ceil(step),
    }))
}

/// The region of the chunk with this index.
pub fn cell(index: &[usize], chunk: &Shape) -> Region {
    let origin = index.iter().zip(chunk.iter()).map(|(at, step)| at * step).collect();
    Region { origin, shape: chunk.clone() }
}

/// Cuts a region into tiles, in row-major order. Those at its far edges may be smaller.
pub fn tiles(region: Region, tile: Shape) -> impl Iterator<Item = Region> {
    overlapping(&Region::whole(&region.shape), &tile).map(move |index| {
        let mut cell = cell(&index, &tile);
        cell.origin.iter_mut().zip(&region.origin).for_each(|(at, base)| *at += base);
        cell.intersect(&region).expect("the tile overlaps the region")
    })
}

/// The largest tile of `inner` that is one run of at most `limit` elements in an array of `outer`.
pub fn run_shape(inner: &Shape, outer: &Shape, limit: usize) -> Shape {
    contiguous(outer, limit, |axis, room| inner[axis].min(room))
}

/// A chunk of about `limit` elements that divides a shard evenly, and is one run of its elements.
pub fn chunk_shape(shard: &Shape, limit: usize) -> Shape {
    contiguous(shard, limit, |axis, room| {
        let len = shard[axis];
        let divides = |n: &usize| len.is_multiple_of(*n);
        let below = (room.div_ceil(8)..=room.min(len)).rev().find(divides);
        // A length with no divisor near the limit gets large chunks, not a host of tiny ones.
        below.or_else(|| (1..=len / room).rev().find(divides).map(|n| len / n)).unwrap_or(len)
    })
}

/// The smallest region that holds both.
pub fn hull(a: &Region, b: &Region) -> Region {
    let axes = 0..a.origin.len();
    let origin: Vec<_> = axes.clone().map(|n| a.origin[n].min(b.origin[n])).collect();
    let end = |region: &Region, n: usize| region.origin[n] + region.shape[n];
    let shape = shape(axes.map(|n| end(a, n).max(end(b, n)) - origin[n]).collect());
    Region { origin, shape }
}

/// Widens a region of `outer` over the gaps between its runs that are under `gap` elements.
pub fn bridge(mut region: Region, outer: &Shape, gap: usize) -> Region {
    let (mut dims, mut stride) = (region.shape.to_vec(), 1);
    for axis in (1..dims.len()).rev() {
        if (outer[axis] - dims[axis]) * stride >= gap {
            break;
        }
        (region.origin[axis], dims[axis]) = (0, outer[axis]);
        stride *= outer[axis];
    }
    Region { shape: shape(dims), ..region }
}

/// The row-major position of an index in an array of this shape.
pub fn position(index: &[usize], dims: &[usize]) -> usize {
    index.iter().zip(dims).fold(0, |position, (at, dim)| position * dim + at)
}

/// The index at a row-major position in an array of this shape.
pub fn index(mut position: usize, dims: &[usize]) -> Vec<usize> {
    let mut index = vec![0; dims.len()];
    for (at, dim) in index.iter_mut().zip(dims).rev() {
        (position, *at) = (position / dim, position % dim);
    }
    index
}

/// The number of chunks along each axis of an array.
pub fn counts(array: &Shape, chunk: &Shape) -> Shape {
    shape(array.iter().zip(chunk.iter()).map(|(len, step)| len.div_ceil(*step)).collect())
}

/// For dimensions that are no larger than those of a known shape.
pub fn shape(dims: Vec<usize>) -> Shape {
    Shape::new(dims).expect("a part of a valid shape is valid")
}

/// Takes `extent(axis, room)` of each axis from the last on, until one is not taken whole.
fn contiguous(outer: &Shape, limit: usize, extent: impl Fn(usize, usize) -> usize) -> Shape {
    let (mut dims, mut elements) = (vec![1; outer.len()], 1);
    for axis in (0..dims.len()).rev() {
        dims[axis] = extent(axis, (limit / elements).max(1)).max(1);
        elements *= dims[axis];
        if dims[axis] != outer[axis] {
            break;
        }
    }
    shape(dims)
}

fn indices(ranges: impl Iterator<Item = Range<usize>>) -> std::vec::IntoIter<Vec<usize>> {
    let extend = |indices: Vec<Vec<usize>>, range: Range<usize>| {
        indices.iter().flat_map(|head| range.clone().map(|n| [&head[..], &[n]].concat())).collect()
    };
    ranges.fold(vec![Vec::new()], extend).into_iter()
}

#[cfg(test)]
mod tests {
    use byway_array::Strided;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn chunks_are_equal_runs_that_fill_the_shard(dims in vec(1..14usize, 0..4), limit in 0..300usize) {
            let shard = shape(dims);
            let chunk = chunk_shape(&shard, limit);
            let mut next = 0;
            for tile in tiles(Region::whole(&shard), chunk.clone()) {
                prop_assert_eq!(&tile.shape, &chunk);
                prop_assert_eq!(position(&tile.origin, &shard), next);
                prop_assert_eq!(&index(next, &shard), &tile.origin);
                prop_assert!(Strided::region(&tile, &shard, 1).is_contiguous(&chunk, 1));
                next += chunk.elements();
            }
            prop_assert_eq!(next, shard.elements());
        }
    }

    #[test]
    fn a_prime_length_stays_one_chunk() {
        assert_eq!(*chunk_shape(&shape(vec![10_007, 4]), 400), [10_007, 4]);
        assert_eq!(*chunk_shape(&shape(vec![10_000, 4]), 400), [100, 4]);
    }
}
