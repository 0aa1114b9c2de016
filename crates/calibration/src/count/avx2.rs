//! Counts whole blocks with AVX2, for as long as the grid stays the same.
//!
//! Loading values, finding their bins and incrementing counters keep different parts of a processor
//! busy. So one loop does all three, each for a different part of the values. A block's counters are
//! incremented only after its extremes are known to fit the grid.

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{BLOCK, COPIES, Element, MAGNITUDE};

/// Each lane of a vector has its own copy of the bins.
const LANES: usize = COPIES;

/// The float32 values in a cache line.
const LINE: usize = 16;

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

/// Adds the leading blocks of `values` to a [ring](super::Counter::ring), and returns how many values
/// those are. There are none unless this path [is supported](is_supported).
///
/// `fits` is given the bits of three values of each block, among them its least and its greatest,
/// where NaNs lie beyond the infinities. The first block that it refuses is not counted.
pub fn count_while<T: Element>(
    values: &[T],
    grid: i32,
    ring: &mut [u32],
    fits: impl FnMut([i32; 3]) -> bool,
) -> usize {
    if !is_supported() {
        return 0;
    }
    // SAFETY: the processor has both extensions.
    unsafe { count_blocks(values.as_chunks().0, grid, ring, fits) * BLOCK }
}

#[target_feature(enable = "avx2,f16c")]
fn count_blocks<T: Element>(
    blocks: &[[T; BLOCK]],
    grid: i32,
    ring: &mut [u32],
    mut fits: impl FnMut([i32; 3]) -> bool,
) -> usize {
    let last_slot = i32::try_from(ring.len() - 1).expect("a ring is small and not empty");
    let (grid, last_slot) = (_mm256_set1_epi32(grid), _mm256_set1_epi32(last_slot));
    let copy = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    // Where the values of the block before belong in the ring.
    let mut pending = [_mm256_setzero_si256(); BLOCK / LANES];
    let mut increment = |slots: &__m256i| {
        for lane in 0..LANES {
            // SAFETY: the lane is within the vector, and each slot is zero or was masked with the
            // last. The read is volatile because taking a lane out of a register is slower.
            unsafe {
                let slot = (&raw const *slots).cast::<u32>().add(lane).read_volatile();
                *ring.get_unchecked_mut(slot as usize) += 1;
            }
        }
    };
    for (counted, block) in blocks.iter().enumerate() {
        // Floats are ordered as integers are, but the negative ones backwards.
        let first = _mm256_set1_epi32(block[0].bits());
        let (mut least, mut greatest, mut unsigned_greatest) = (first, first, first);
        let lines = block.as_chunks::<LINE>().0.iter();
        for (line, pending) in lines.zip(pending.as_chunks_mut::<{ LINE / LANES }>().0) {
            _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().wrapping_add(BLOCK).cast());
            for (values, slots) in line.as_chunks::<LANES>().0.iter().zip(pending) {
                if counted > 0 {
                    increment(slots);
                }
                let bits = load(values);
                least = _mm256_min_epi32(least, bits);
                greatest = _mm256_max_epi32(greatest, bits);
                unsigned_greatest = _mm256_max_epu32(unsigned_greatest, bits);
                let first_copy = _mm256_slli_epi32::<{ COPIES.ilog2() as i32 }>(bins(bits, grid));
                *slots = _mm256_and_si256(_mm256_or_si256(first_copy, copy), last_slot);
            }
        }
        if !fits([
            lanes(least).into_iter().fold(i32::MAX, i32::min),
            lanes(greatest).into_iter().fold(i32::MIN, i32::max),
            lanes(unsigned_greatest).map(|bits| bits as u32).into_iter().fold(0, u32::max) as i32,
        ]) {
            return counted;
        }
    }
    if !blocks.is_empty() {
        pending.iter().for_each(increment);
    }
    blocks.len()
}

/// [`bin`](super::bin) in each lane. A shift by more than 31 leaves the sign, as one by 31 does.
#[inline]
#[target_feature(enable = "avx2")]
fn bins(bits: __m256i, grid: __m256i) -> __m256i {
    let magnitude = _mm256_and_si256(bits, _mm256_set1_epi32(MAGNITUDE));
    let exponent = _mm256_max_epi32(_mm256_srli_epi32::<23>(magnitude), _mm256_set1_epi32(1));
    let excess = _mm256_slli_epi32::<23>(_mm256_sub_epi32(exponent, _mm256_set1_epi32(1)));
    let significand = _mm256_sign_epi32(_mm256_sub_epi32(magnitude, excess), bits);
    _mm256_srav_epi32(significand, _mm256_sub_epi32(grid, exponent))
}

/// [`Element::bits`] in each lane, but for the payload of a NaN.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn load<T: Element>(values: &[T; LANES]) -> __m256i {
    if T::IS_F16 && size_of_val(values) == size_of::<__m128i>() {
        // SAFETY: the values fill a vector, and need no alignment.
        let halves = unsafe { _mm_loadu_si128(values.as_ptr().cast()) };
        // This instruction keeps subnormal numbers, even on a thread that flushes them.
        return _mm256_castps_si256(_mm256_cvtph_ps(halves));
    }
    let [a, b, c, d, e, f, g, h] = values.map(T::bits);
    _mm256_setr_epi32(a, b, c, d, e, f, g, h)
}

#[inline]
#[target_feature(enable = "avx2")]
fn lanes(vector: __m256i) -> [i32; LANES] {
    // SAFETY: the types have one size, and any bits are valid in both.
    unsafe { transmute(vector) }
}
