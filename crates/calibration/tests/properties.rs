//! The counter, the merge, the searches and the decoder, against naive versions.

use byway_calibration::{Histogram, Method, Options, Statistics, Summary, count};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

fn named(summary: Summary) -> Statistics {
    Statistics([("x".to_owned(), summary)].into())
}

fn of_histogram(first: i32, counts: &[u32]) -> (Statistics, Histogram) {
    let counts: Vec<f64> = counts.iter().map(|&count| count.into()).collect();
    let histogram = Histogram { lower: f64::from(first) / 8.0, width: 0.125, counts, capacity: 64 };
    (named(Summary { histogram: Some(histogram.clone()), ..Summary::default() }), histogram)
}

fn batch() -> impl Strategy<Value = Vec<f32>> {
    let scaled = (vec(-1f32..1.0, 0..2500), -45..38, -3..3).prop_map(|(values, power, shift)| {
        values
            .iter()
            .map(|&x| ((f64::from(x) + f64::from(shift)) * 10f64.powi(power)) as f32)
            .collect()
    });
    prop_oneof![3 => scaled, 1 => vec(any::<u32>().prop_map(f32::from_bits), 0..2500)]
}

fn counted_directly(values: &[f32], capacity: usize) -> Option<Histogram> {
    let finite: Vec<f64> = values.iter().filter(|x| x.is_finite()).map(|&x| x.into()).collect();
    let low = finite.iter().copied().reduce(f64::min)?;
    let high = finite.iter().copied().reduce(f64::max)?;
    let fits = |width: &f64| {
        (high / width).floor() - (low / width).floor() < capacity as f64
            && high.max(-low) < width * 2f64.powi(24)
    };
    let width = (-149..).map(|power| 2f64.powi(power)).find(fits)?;
    let bin = |x: f64| ((x / width).floor() - (low / width).floor()) as usize;
    let mut counts = vec![0.0; bin(high) + 1];
    finite.iter().for_each(|&x| counts[bin(x)] += 1.0);
    Some(Histogram { lower: (low / width).floor() * width, width, counts, capacity })
}

fn squared_error(histogram: &Histogram, scale: f64, least: f64, most: f64) -> f64 {
    let miss = |x: f64| x - scale * (x / scale).round_ties_even().clamp(least, most);
    histogram.centres().iter().zip(&histogram.counts).map(|(&x, n)| n * miss(x).powi(2)).sum()
}

/// The divergence of a window as `entropy.rs` defines it, bin by bin.
fn divergence(counts: &[f64], start: usize, end: usize, levels: usize) -> f64 {
    let (own, length) = (&counts[start..end], end - start);
    let mut p = own.to_vec();
    p[0] += counts[..start].iter().sum::<f64>();
    p[length - 1] += counts[end..].iter().sum::<f64>();
    let group = |level: usize| {
        let bins = level * length / levels..(level + 1) * length / levels;
        let occupied: Vec<f64> = p[bins.clone()].iter().copied().filter(|&p| p > 0.0).collect();
        let q = own[bins].iter().sum::<f64>() / occupied.len() as f64;
        occupied.iter().map(|p| p * (p / q).ln()).sum::<f64>()
    };
    (0..levels).map(group).sum()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn counting_and_merging_equal_a_direct_count(batches in vec(batch(), 1..4), bins in 2usize..600) {
        let pooled = batches.concat();
        let whole = count(&pooled, bins);
        prop_assert_eq!(&whole.histogram, &counted_directly(&pooled, bins));
        let nans = pooled.iter().filter(|x| x.is_nan()).count() as u64;
        prop_assert_eq!(whole.totals.map(|totals| totals.nan), Some(nans));
        let mut merged = Statistics::default();
        for batch in batches.iter().rev() {
            merged.merge(Statistics::decode(&named(count(batch, bins)).encode())?)?;
        }
        prop_assert_eq!(merged, named(whole));
    }

    #[test]
    fn skipping_ranges_never_loses_the_best(
        first in -60..20,
        powers in vec(0u32..20, 2..40),
        num_bits in 2i64..9,
        symmetric: bool,
    ) {
        let counts: Vec<u32> = powers.iter().map(|power| (1 << power) / 8).collect();
        let (statistics, histogram) = of_histogram(first, &counts);
        let steps = f64::from((1 << num_bits) - 1);
        let error = |(low, high): (f64, f64)| {
            if symmetric {
                let most = (steps - 1.0) / 2.0;
                return squared_error(&histogram, high.abs() / most, -most, most);
            }
            let scale = (high - low) / steps;
            let zero = (-low / scale).round_ties_even();
            squared_error(&histogram, scale, -zero, steps - zero)
        };
        let centres = histogram.centres();
        let pairs = centres.iter().flat_map(|&low| centres.iter().map(move |&high| (low, high)));
        let least = pairs.filter(|(a, b)| symmetric || a < b).map(error).fold(f64::MAX, f64::min);
        let options = Options { num_bits, symmetric, ..Options::default() };
        let found = statistics.range("x", Method::MseBruteForce, &options)?;
        prop_assert!(error(found) <= least * (1.0 + 1e-12));
    }

    #[test]
    fn moving_one_end_of_the_entropy_range_gains_nothing(powers in vec(0u32..14, 4..40)) {
        let counts: Vec<u32> = powers.iter().map(|power| (1 << power) / 8).collect();
        let (statistics, histogram) = of_histogram(8, &counts);
        let options = Options { num_bits: 2, ..Options::default() };
        let (low, high) = statistics.range("x", Method::Entropy, &options)?;
        let bin = |centre: f64| ((centre - histogram.lower) / histogram.width) as usize;
        let (start, end) = (bin(low), bin(high) + 1);
        let score = |(start, end)| divergence(&histogram.counts, start, end, 4);
        let starts = (0..=end - 4).map(|start| (start, end));
        let mut others = starts.chain((start + 4..=counts.len()).map(|end| (start, end)));
        prop_assert!(others.all(|other| score(other) >= score((start, end)) - 1e-6));
    }

    #[test]
    fn no_damaged_file_causes_a_panic(
        values in vec(-9f32..9.0, 1..20),
        damage in vec((any::<Index>(), any::<u8>()), 1..4),
    ) {
        let sound = named(count(&values, 4));
        let whole = sound.encode();
        for shift in 0..whole.len() {
            let mut bytes = whole.clone();
            for (at, byte) in &damage {
                bytes[(at.index(whole.len()) + shift) % whole.len()] = *byte;
            }
            let Ok(mut damaged) = Statistics::decode(&bytes) else { continue };
            for _ in 0..2 {
                for (method, symmetric) in Method::ALL.into_iter().zip([false, true].repeat(4)) {
                    let options = Options { symmetric, ..Options::default() };
                    if let Ok((low, high)) = damaged.range("x", method, &options) {
                        prop_assert!(low.is_finite() && high.is_finite());
                    }
                }
                let _ = damaged.merge(sound.clone());
            }
        }
    }
}
