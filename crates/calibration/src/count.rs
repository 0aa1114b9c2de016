//! Counts the values of one shard, reading memory once.
//!
//! All arithmetic is on the bits of float32. It is exact, also on XLA's threads, which flush
//! subnormal numbers to zero, and everything but the increments themselves is vectorised.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(test)]
mod tests;

use crate::simd::{prefetch, vectorised};
use crate::{Extremes, Histogram, Summary, Totals};

/// Values are taken in blocks that stay in the first-level cache.
const BLOCK: usize = 1024;

/// Neighbouring values go to different copies of a bin, so that a run of equal values, such as a
/// ReLU's zeros, does not wait for one counter.
const COPIES: usize = 8;

/// The most values that 32-bit counters are given.
const ROUND: usize = 1 << 31;

const INFINITY: i32 = 0x7f80_0000;
const MAGNITUDE: i32 = i32::MAX;

/// A float32 is its 24-bit significand times two to the power of its exponent field minus this.
const BIAS: i32 = 150;

/// A floating-point type that float32 holds exactly.
pub trait Element: Copy {
    /// Whether this is float16, which processors have an instruction to widen.
    const IS_F16: bool = false;

    /// The bits of the same value as a float32.
    fn bits(self) -> i32;
}

/// The bits of a bfloat16.
#[derive(Debug, Clone, Copy)]
#[repr(transparent)]
pub struct Bf16(pub u16);

/// The bits of a float16.
#[derive(Debug, Clone, Copy)]
#[repr(transparent)]
pub struct F16(pub u16);

/// Extremes as integers whose maximum, part by part, gives the extremes of a union.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Keys {
    inverted_min: i32,
    max: i32,
}

/// The extremes, totals and histogram of some values. `num_bins` must be within
/// [`BIN_LIMITS`](crate::BIN_LIMITS).
pub fn count<T: Element>(values: &[T], num_bins: usize) -> Summary {
    let mut summary = Summary { totals: Some(Totals::default()), ..Summary::default() };
    for round in values.chunks(ROUND) {
        let mut counter = Counter::new(num_bins);
        vectorised(
            #[inline(always)]
            || {
                let mut buffer = [0; BLOCK];
                let mut rest = round;
                while !rest.is_empty() {
                    let block;
                    (block, rest) = rest.split_at(rest.len().min(BLOCK));
                    let bits = &mut buffer[..block.len()];
                    bits.iter_mut().zip(block).for_each(|(bits, value)| *bits = value.bits());
                    prefetch(&rest[..rest.len().min(BLOCK)]);
                    let finite = counter.totals.finite;
                    counter.add(bits);
                    // Values that are not finite, as of a mask, are likely in the next block too.
                    if counter.totals.finite == finite + BLOCK as u64 {
                        rest = &rest[counter.add_on_same_grid(rest)..];
                    }
                }
            },
        );
        summary.merge(counter.finish());
    }
    summary
}

/// The extremes of each channel of values whose shape is `[_, channels, inner]`, none of it zero.
pub(crate) fn channel_extremes<T: Element>(
    values: &[T],
    channels: usize,
    inner: usize,
) -> Vec<Option<Extremes>> {
    let mut all = vec![Keys::NONE; channels];
    vectorised(
        #[inline(always)]
        || {
            for row in values.chunks_exact(channels * inner) {
                if inner == 1 {
                    for (keys, value) in all.iter_mut().zip(row) {
                        *keys = keys.with_finite(value.bits());
                    }
                    continue;
                }
                for (keys, run) in all.iter_mut().zip(row.chunks_exact(inner)) {
                    *keys = run.iter().fold(*keys, |keys, value| keys.with_finite(value.bits()));
                }
            }
        },
    );
    all.into_iter().map(Keys::extremes).collect()
}

struct Counter {
    capacity: usize,
    keys: Keys,
    /// The exponent field of the numbers whose spacing is the width of a bin.
    grid: i32,
    /// A ring of bins, each `COPIES` wide, so that nothing moves while the grid stays the same.
    ring: Vec<u32>,
    totals: Totals,
}

impl Counter {
    fn new(capacity: usize) -> Self {
        let ring = vec![0; capacity.next_power_of_two() * COPIES];
        Self { capacity, keys: Keys::NONE, grid: 1, ring, totals: Totals::default() }
    }

    #[inline(always)]
    fn add(&mut self, mut block: &mut [i32]) {
        let mut keys = block.iter().fold(self.keys, |keys, &bits| keys.with(bits));
        if !keys.are_finite() {
            block = self.set_aside_non_finite(block);
            keys = block.iter().fold(self.keys, |keys, &bits| keys.with(bits));
        }
        if keys != self.keys {
            self.widen(keys);
        }
        self.totals.finite += block.len() as u64;
        let grid = self.grid;
        for (position, bits) in (0..).zip(block.iter_mut()) {
            *bits = bin(*bits, grid) * COPIES as i32 + (position & (COPIES as i32 - 1));
        }
        let mask = self.ring.len() - 1;
        let ring = &mut self.ring[..=mask];
        let (groups, rest) = block.as_chunks::<COPIES>();
        for group in groups {
            group.iter().for_each(|&slot| ring[slot as usize & mask] += 1);
        }
        rest.iter().for_each(|&slot| ring[slot as usize & mask] += 1);
    }

    /// Counts leading values that are finite and fit the grid, if this processor has a faster way to
    /// do so. Returns how many it took.
    #[cfg(target_arch = "x86_64")]
    fn add_on_same_grid<T: Element>(&mut self, values: &[T]) -> usize {
        let taken = avx2::count_while(values, self.grid, &mut self.ring, |extremes| {
            let keys = extremes.into_iter().fold(self.keys, Keys::with);
            let fits = keys.are_finite() && keys.grid(self.grid, self.capacity) == self.grid;
            if fits {
                self.keys = keys;
            }
            fits
        });
        self.totals.finite += taken as u64;
        taken
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn add_on_same_grid<T: Element>(&mut self, _: &[T]) -> usize {
        0
    }

    #[inline(always)]
    fn set_aside_non_finite<'a>(&mut self, block: &'a mut [i32]) -> &'a mut [i32] {
        let equal = |wanted| block.iter().map(|&bits| u32::from(bits == wanted)).sum::<u32>();
        let (positive, negative) = (equal(INFINITY), equal(INFINITY | i32::MIN));
        let mut kept = 0;
        for position in 0..block.len() {
            block[kept] = block[position];
            kept += usize::from(is_finite(block[position]));
        }
        self.totals.positive_infinity += u64::from(positive);
        self.totals.negative_infinity += u64::from(negative);
        self.totals.nan += (block.len() - kept) as u64 - u64::from(positive + negative);
        &mut block[..kept]
    }

    /// Moves to the finest grid that holds these extremes.
    fn widen(&mut self, keys: Keys) {
        let grid = keys.grid(self.grid, self.capacity);
        if grid != self.grid && self.keys != Keys::NONE {
            let bins: Vec<_> = self.bins().collect();
            let (shift, mask) = ((grid - self.grid).min(31), self.ring.len() - 1);
            self.ring.fill(0);
            for (bin, count) in bins {
                self.ring[((bin >> shift) * COPIES as i32) as usize & mask] += count;
            }
        }
        (self.keys, self.grid) = (keys, grid);
    }

    /// Each bin's number on the grid, and its count. There must be a value.
    fn bins(&self) -> impl Iterator<Item = (i32, u32)> {
        let (min, max) = self.keys.bits();
        (bin(min, self.grid)..=bin(max, self.grid)).map(|bin| {
            let slot = (bin * COPIES as i32) as usize & (self.ring.len() - 1);
            (bin, self.ring[slot..slot + COPIES].iter().sum())
        })
    }

    fn finish(self) -> Summary {
        let extremes = self.keys.extremes();
        let histogram = extremes.map(|_| {
            let width = 2f64.powi(self.grid - BIAS);
            let lower = f64::from(bin(self.keys.bits().0, self.grid)) * width;
            let counts = self.bins().map(|(_, count)| count.into()).collect();
            Histogram { lower, width, counts, capacity: self.capacity }
        });
        Summary { extremes, histogram, totals: Some(self.totals), ..Summary::default() }
    }
}

impl Keys {
    pub const NONE: Self = Self { inverted_min: i32::MIN, max: i32::MIN };

    pub fn of(extremes: Option<Extremes>) -> Self {
        extremes.map_or(Self::NONE, |both| Self::NONE.with(both.min.bits()).with(both.max.bits()))
    }

    pub fn extremes(self) -> Option<Extremes> {
        let (min, max) = self.bits();
        let float = |bits: i32| f32::from_bits(bits as u32);
        (self != Self::NONE).then(|| Extremes { min: float(min), max: float(max) })
    }

    fn bits(self) -> (i32, i32) {
        (ordered(!self.inverted_min), ordered(self.max))
    }

    #[inline(always)]
    fn are_finite(self) -> bool {
        self.max < INFINITY && self.inverted_min < INFINITY
    }

    /// The finest grid from `finest` on that holds these extremes in `capacity` bins.
    #[inline(always)]
    fn grid(self, finest: i32, capacity: usize) -> i32 {
        let (min, max) = self.bits();
        let mut grid = finest.max(exponent(min)).max(exponent(max));
        while bin(max, grid) - bin(min, grid) >= capacity as i32 {
            grid += 1;
        }
        grid
    }

    #[inline(always)]
    fn with(self, bits: i32) -> Self {
        let key = ordered(bits);
        Self { inverted_min: self.inverted_min.max(!key), max: self.max.max(key) }
    }

    #[inline(always)]
    fn with_finite(self, bits: i32) -> Self {
        let keep = |key| if is_finite(bits) { key } else { i32::MIN };
        let key = ordered(bits);
        Self { inverted_min: self.inverted_min.max(keep(!key)), max: self.max.max(keep(key)) }
    }
}

/// Maps bits to integers in the order of their floats, and back.
#[inline(always)]
fn ordered(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & MAGNITUDE)
}

#[inline(always)]
fn is_finite(bits: i32) -> bool {
    bits & MAGNITUDE < INFINITY
}

/// Subnormal numbers have the spacing of the least normal ones.
#[inline(always)]
fn exponent(bits: i32) -> i32 {
    ((bits & MAGNITUDE) >> 23).max(1)
}

/// `floor(x / 2^(grid - BIAS))`, where `grid` is at least the exponent of `x`.
#[inline(always)]
fn bin(bits: i32, grid: i32) -> i32 {
    let (exponent, sign) = (exponent(bits), bits >> 31);
    let significand = (bits & MAGNITUDE) - ((exponent - 1) << 23);
    ((significand ^ sign) - sign) >> (grid - exponent).min(31)
}

impl Element for f32 {
    #[inline(always)]
    fn bits(self) -> i32 {
        self.to_bits() as i32
    }
}

impl Element for Bf16 {
    #[inline(always)]
    fn bits(self) -> i32 {
        i32::from(self.0) << 16
    }
}

impl Element for F16 {
    const IS_F16: bool = true;

    #[inline(always)]
    fn bits(self) -> i32 {
        let magnitude = i32::from(self.0 & 0x7fff);
        let widened = match magnitude {
            ..0x0400 => (magnitude as f32 / (1 << 24) as f32).bits(),
            0x0400..0x7c00 => (magnitude << 13) + ((127 - 15) << 23),
            _ => (magnitude << 13) | INFINITY,
        };
        widened | (i32::from(self.0 & 0x8000) << 16)
    }
}
