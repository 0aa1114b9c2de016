//! Cuts an array into boxes that no shard boundary crosses, and those into parts of bounded size.

use byway_array::{ArraySpec, Region, Shape};
use byway_protocol::{Error, Result};

/// A box that lies wholly inside or outside each shard of several arrays of one shape.
pub struct Cell {
    pub region: Region,
    /// For each of the arrays, the shards that hold the box.
    pub holders: Vec<Vec<usize>>,
}

/// The region of each shard.
pub fn regions(spec: &ArraySpec) -> Result<Vec<Region>> {
    let regions = (0..spec.devices().len()).map(|shard| spec.region(shard));
    regions.collect::<Option<_>>().ok_or_else(unplaced)
}

/// The cells of arrays of `shape`, given the regions of their shards. An empty array has none.
pub fn cells(shape: &Shape, arrays: &[Vec<Region>]) -> Result<Vec<Cell>> {
    if shape.elements() == 0 {
        return Ok(Vec::new());
    }
    let span = |region: &Region, axis: usize| {
        [region.origin[axis], region.origin[axis] + region.shape[axis]]
    };
    let cuts_of = |axis| {
        let mut cuts = vec![0, shape[axis]];
        cuts.extend(arrays.iter().flatten().flat_map(|region| span(region, axis)));
        cuts.sort_unstable();
        cuts.dedup();
        cuts
    };
    let cuts: Vec<Vec<usize>> = (0..shape.len()).map(cuts_of).collect();
    let mut boxes = vec![(Vec::new(), Vec::new())];
    for cuts in &cuts {
        let extend = |(origin, dims): &(Vec<usize>, Vec<usize>), cut: &[usize]| {
            ([&origin[..], &cut[..1]].concat(), [&dims[..], &[cut[1] - cut[0]]].concat())
        };
        boxes = boxes.iter().flat_map(|b| cuts.windows(2).map(move |cut| extend(b, cut))).collect();
    }
    let cell = |(origin, dims)| {
        let region = Region { origin, shape: Shape::new(dims)? };
        Ok(Cell { region, holders: vec![Vec::new(); arrays.len()] })
    };
    let mut cells = boxes.into_iter().map(cell).collect::<Result<Vec<_>>>()?;
    for (array, regions) in arrays.iter().enumerate() {
        for (shard, region) in regions.iter().enumerate() {
            let mut inside = vec![0];
            for (axis, cuts) in cuts.iter().enumerate() {
                let [first, end] = span(region, axis).map(|at| cuts.partition_point(|&c| c < at));
                let row = |outer: usize| (first..end).map(move |at| outer * (cuts.len() - 1) + at);
                inside = inside.into_iter().flat_map(row).collect();
            }
            inside.into_iter().for_each(|cell| cells[cell].holders[array].push(shard));
        }
    }
    match cells.iter().flat_map(|cell| &cell.holders).any(Vec::is_empty) {
        true => Err(unplaced()),
        false => Ok(cells),
    }
}

/// Appends boxes of at most `limit` elements that make up `region`. Cutting the outermost axis
/// first keeps a box without gaps that way.
pub fn split(region: Region, limit: usize, parts: &mut Vec<Region>) {
    let elements = region.shape.elements();
    let Some(axis) = region.shape.iter().position(|&dim| dim > 1).filter(|_| elements > limit)
    else {
        return parts.push(region);
    };
    let rows = region.shape[axis];
    let most_rows = (limit / (elements / rows)).max(1);
    let step = rows.div_ceil(rows.div_ceil(most_rows));
    for start in (0..rows).step_by(step) {
        let (mut origin, mut dims) = (region.origin.clone(), region.shape.to_vec());
        origin[axis] += start;
        dims[axis] = step.min(rows - start);
        let shape = Shape::new(dims).expect("it is smaller than a valid shape");
        split(Region { origin, shape }, limit, parts);
    }
}

fn unplaced() -> Error {
    Error::invalid("an array's sharding does not say where all its elements are")
}
