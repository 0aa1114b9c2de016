//! Shapes, and rectangular regions of them.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Invalid, require};

/// The most dimensions that an array may have, which is NumPy's limit too.
pub const MAX_RANK: usize = 64;

/// Leaves room to multiply by any element size, so that byte counts cannot overflow.
const MAX_ELEMENTS: usize = 1 << 56;

/// An array's dimensions, whose product is known not to overflow.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<usize>", into = "Vec<usize>")]
pub struct Shape(Arc<[usize]>);

impl Shape {
    /// Fails if the rank or the number of elements is past its limit.
    pub fn new(dims: Vec<usize>) -> Result<Self, Invalid> {
        require!(dims.len() <= MAX_RANK, "rank {} is over the limit of {MAX_RANK}", dims.len());
        let bound = dims.iter().try_fold(1usize, |n, &dim| n.checked_mul(dim.max(1)));
        require!(
            bound.is_some_and(|n| n <= MAX_ELEMENTS),
            "shape {dims:?} is over the limit of 2^56 elements"
        );
        Ok(Self(dims.into()))
    }

    /// Like [`new`](Self::new), from the signed numbers that XLA uses.
    pub fn from_signed(dims: &[i64]) -> Result<Self, Invalid> {
        require!(dims.iter().all(|&dim| dim >= 0), "shape {dims:?} has a negative dimension");
        Self::new(dims.iter().map(|&dim| dim as usize).collect())
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.iter().product()
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl TryFrom<Vec<usize>> for Shape {
    type Error = Invalid;

    fn try_from(dims: Vec<usize>) -> Result<Self, Invalid> {
        Self::new(dims)
    }
}

impl From<Shape> for Vec<usize> {
    fn from(shape: Shape) -> Self {
        shape.to_vec()
    }
}

/// A box of elements within an array.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Region {
    /// The index of its first element.
    pub origin: Vec<usize>,
    /// Its extent in each dimension.
    pub shape: Shape,
}

impl Region {
    /// All of an array of this shape.
    pub fn whole(shape: &Shape) -> Self {
        Self { origin: vec![0; shape.len()], shape: shape.clone() }
    }

    /// The elements in both regions, or `None` if there are none.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let mut origin = Vec::with_capacity(self.origin.len());
        let mut dims = Vec::with_capacity(self.origin.len());
        for ((start, end), (other_start, other_end)) in self.bounds().zip(other.bounds()) {
            let (start, end) = (start.max(other_start), end.min(other_end));
            if start >= end {
                return None;
            }
            origin.push(start);
            dims.push(end - start);
        }
        Some(Self { origin, shape: Shape(dims.into()) })
    }

    /// This region as seen from the origin of `outer`, which must contain it.
    pub fn within(&self, outer: &Self) -> Self {
        let origin = self.origin.iter().zip(&outer.origin).map(|(own, base)| own - base).collect();
        Self { origin, shape: self.shape.clone() }
    }

    /// Whether it lies inside an array of this shape.
    pub fn fits(&self, shape: &Shape) -> bool {
        self.origin.len() == shape.len()
            && self.shape.len() == shape.len()
            && self.bounds().zip(shape.iter()).all(|((_, end), &dim)| end <= dim)
    }

    pub(crate) fn bounds(&self) -> impl Iterator<Item = (usize, usize)> {
        let pairs = self.origin.iter().zip(self.shape.iter());
        pairs.map(|(&start, &len)| (start, start.saturating_add(len)))
    }
}
