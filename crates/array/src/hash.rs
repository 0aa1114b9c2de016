//! A hash of an array's elements that does not depend on how it is cut into shards.

use crate::{Region, Shape, Strided};

/// The share of one dense, row-major box in the hash of an array of `shape`, whose elements take
/// `element` bytes. The array's hash is the wrapping sum over boxes that cover it once.
pub fn hash_region(shape: &Shape, region: &Region, element: usize, bytes: &[u8]) -> u64 {
    if region.shape.elements() == 0 || element == 0 {
        return 0;
    }
    let Strided { offset, strides } = Strided::region(region, shape, 1);
    let row_len = region.shape.last().copied().unwrap_or(1);
    let row = |(number, row): (usize, &[u8])| {
        let (mut rest, mut first) = (number, offset);
        for (dim, stride) in region.shape.iter().zip(&strides).rev().skip(1) {
            first += rest % dim * stride;
            rest /= dim;
        }
        let elements = row.chunks(element).zip(first..);
        elements.map(|(bytes, index)| hash_element(index, bytes)).fold(0, u64::wrapping_add)
    };
    bytes.chunks(row_len * element).enumerate().map(row).fold(0, u64::wrapping_add)
}

fn hash_element(index: usize, bytes: &[u8]) -> u64 {
    let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
    bytes.chunks(8).fold(mix(index as u64), |hash, bytes| mix(hash ^ word(bytes)))
}

/// One step of SplitMix64, a bijection in which each bit affects all.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}
