//! The fast paths, against the plain one that any processor runs.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

/// Neither vectorised nor pipelined.
fn count_plainly<T: Element>(values: &[T], num_bins: usize) -> Summary {
    let mut counter = Counter::new(num_bins);
    for block in values.chunks(BLOCK) {
        counter.add(&mut Vec::from_iter(block.iter().map(|value| value.bits())));
    }
    counter.finish()
}

/// Compares the text, in which the two zeros differ.
fn assert_same<T: Element>(values: &[T], num_bins: usize) {
    let (fast, plain) = (count(values, num_bins), count_plainly(values, num_bins));
    assert_eq!(format!("{fast:?}"), format!("{plain:?}"));
}

/// The bits of floats with so many bits of exponent and of fraction: long runs of one scale, in
/// which the grid lasts, and a few values that may end it.
fn floats(exponent_bits: u32, fraction_bits: u32) -> impl Strategy<Value = Vec<u32>> {
    let sign = 1u32 << (exponent_bits + fraction_bits);
    let infinity = sign - (1 << fraction_bits);
    let normal = 1u32 << fraction_bits;
    let edges = vec![0, 1, normal - 1, normal, infinity - 1, infinity, infinity + 1, sign - 1];
    let magnitude = move || prop_oneof![select(edges.clone()), 0..4 * normal, 0..sign];
    let signs = select(vec![[0, 0], [sign, sign], [0, sign]]);
    let run = (magnitude(), 0..32u32, signs, any::<[bool; 2]>(), 0..6 * BLOCK).prop_perturb(
        |(top, spread, signs, [has_zeros, is_sorted], length), mut random| {
            let mut value = || {
                let is_zero = has_zeros && random.random();
                let below = if is_zero { top } else { random.next_u32() >> 1 >> spread };
                (top - below % (top + 1)) | signs[usize::from(random.random::<bool>())]
            };
            let mut values = Vec::from_iter((0..length).map(|_| value()));
            if is_sorted {
                values.sort_by_key(|bits| bits << 1);
            }
            values
        },
    );
    let strays = vec((any::<Index>(), magnitude(), select(vec![0, sign])), 0..3);
    (vec(run, 1..3), strays).prop_map(|(runs, strays)| {
        let mut values = runs.concat();
        for (at, magnitude, sign) in strays {
            values.insert(at.index(values.len() + 1), magnitude | sign);
        }
        values
    })
}

fn capacities() -> impl Strategy<Value = usize> {
    prop_oneof![10 => 2..10usize, 20 => 2..2100usize, 1 => Just(*crate::BIN_LIMITS.end())]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn float32_is_counted_as_on_the_plain_path(bits in floats(8, 23), bins in capacities()) {
        assert_same(&Vec::from_iter(bits.into_iter().map(f32::from_bits)), bins);
    }

    #[test]
    fn bfloat16_is_counted_as_on_the_plain_path(bits in floats(8, 7), bins in capacities()) {
        assert_same(&Vec::from_iter(bits.into_iter().map(|bits| Bf16(bits as u16))), bins);
    }

    #[test]
    fn float16_is_counted_as_on_the_plain_path(bits in floats(5, 10), bins in capacities()) {
        assert_same(&Vec::from_iter(bits.into_iter().map(|bits| F16(bits as u16))), bins);
    }
}

#[test]
fn one_value_that_moves_an_extreme_is_seen_in_every_lane() {
    let strays = [0.0, -0.0, 1e-45, -1e-45, 1.001, -1.001, 3e38, f32::NEG_INFINITY, f32::NAN];
    for usual in [0.0, -0.0, 1.0, -1.0] {
        for stray in strays {
            for at in 3 * BLOCK - 8..3 * BLOCK + 8 {
                let mut values = vec![usual; 4 * BLOCK];
                values[at] = stray;
                assert_same(&values, 16);
            }
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_fast_path_takes_all_whole_blocks_that_fit_the_grid() {
    let mut counter = Counter::new(512);
    counter.add(&mut [(-1f32).bits(), 1f32.bits()]);
    let mut values = vec![1.5f32; 5 * BLOCK];
    values[3 * BLOCK + 1] = 9.0;
    let expected = if avx2::is_supported() { 3 * BLOCK } else { 0 };
    assert_eq!(counter.add_on_same_grid(&values), expected);
}

#[test]
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn subnormal_numbers_are_counted_on_a_thread_that_flushes_them() {
    let signed = |n: u32| (n % 1021, n % 2);
    let values = (0..4 * BLOCK as u32).map(signed);
    let singles = Vec::from_iter(values.clone().map(|(n, sign)| f32::from_bits(n | sign << 31)));
    let halves = Vec::from_iter(values.map(|(n, sign)| F16((n | sign << 15) as u16)));
    let counts = move || {
        (count(std::hint::black_box(&singles), 512), count(std::hint::black_box(&halves), 512))
    };
    let expected = counts();
    let flushed = std::thread::spawn(move || {
        // The default, with flush-to-zero and denormals-are-zero, as XLA sets it.
        let control: u32 = 0x1f80 | 0x8040;
        // SAFETY: the thread runs only what XLA's threads run with this setting, and then ends.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &control) };
        counts()
    });
    assert_eq!(flushed.join().unwrap(), expected);
}
