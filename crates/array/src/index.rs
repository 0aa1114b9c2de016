//! Finds those of many regions that meet another, without looking at the rest.

use crate::Region;

/// A bounding volume hierarchy. Regions are known by their positions in the list that it is made of.
pub struct RegionIndex {
    /// In each dimension, the least start and the greatest end of its regions.
    bounds: Vec<(usize, usize)>,
    contents: Contents,
}

enum Contents {
    Region(usize),
    Halves(Box<[RegionIndex; 2]>),
}

impl RegionIndex {
    /// There must be at least one region, and all must have one rank.
    pub fn new<'a>(regions: impl Iterator<Item = &'a Region>) -> Self {
        Self::of(&mut Vec::from_iter(regions.enumerate()))
    }

    /// The regions that have an element in common with this one, in order.
    pub fn meeting(&self, region: &Region) -> Vec<usize> {
        let mut found = Vec::new();
        self.search(region, &mut found);
        found.sort_unstable();
        found
    }

    fn of(regions: &mut [(usize, &Region)]) -> Self {
        if let [(position, only)] = regions {
            return Self { bounds: only.bounds().collect(), contents: Contents::Region(*position) };
        }
        let spread = |&axis: &usize| {
            let starts = || regions.iter().map(|(_, region)| region.origin[axis]);
            starts().max().unwrap_or(0) - starts().min().unwrap_or(0)
        };
        let axis = (0..regions[0].1.origin.len()).max_by_key(spread).unwrap_or(0);
        let middle = regions.len() / 2;
        regions.select_nth_unstable_by_key(middle, |&(_, it)| (it.origin.get(axis), &it.origin));
        let (low, high) = regions.split_at_mut(middle);
        let halves = [Self::of(low), Self::of(high)];
        let both = halves[0].bounds.iter().zip(&halves[1].bounds);
        let bounds = both.map(|(a, b)| (a.0.min(b.0), a.1.max(b.1))).collect();
        Self { bounds, contents: Contents::Halves(Box::new(halves)) }
    }

    fn search(&self, region: &Region, found: &mut Vec<usize>) {
        if self.bounds.iter().zip(region.bounds()).all(|(a, b)| a.0.max(b.0) < a.1.min(b.1)) {
            match &self.contents {
                Contents::Region(position) => found.push(*position),
                Contents::Halves(halves) => halves.iter().for_each(|it| it.search(region, found)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Shape;

    fn regions() -> impl Strategy<Value = Region> {
        (prop::collection::vec(0..12usize, 3), prop::collection::vec(0..8usize, 3))
            .prop_map(|(origin, dims)| Region { origin, shape: Shape::new(dims).unwrap() })
    }

    proptest! {
        #[test]
        fn it_finds_what_a_scan_finds(
            all in prop::collection::vec(regions(), 1..60),
            wanted in regions(),
        ) {
            let scanned = (0..all.len()).filter(|&n| all[n].intersect(&wanted).is_some());
            prop_assert_eq!(RegionIndex::new(all.iter()).meeting(&wanted), Vec::from_iter(scanned));
        }
    }
}
