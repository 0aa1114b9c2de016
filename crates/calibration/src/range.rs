//! From statistics to the range that a quantizer should cover.

use std::fmt;
use std::str::FromStr;

use crate::error::invalid;
use crate::{Error, Histogram, Result, Statistics, Summary, entropy, mse};

/// The searches take time quadratic in the bins, and the exhaustive one cubic.
const MOST_SEARCHED_BINS: usize = 65_536;
const MOST_BRUTE_FORCE_BINS: usize = 16_384;

/// A way to choose a range. All but the last are TensorFlow's, and give its results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// The extremes.
    MinMax,
    /// The means of the batches' extremes.
    AverageMinMax,
    /// Two percentiles.
    Percentile,
    /// The least squared error of all ranges.
    MseBruteForce,
    /// The least squared error of the ranges that grow from the fullest bin.
    MseMaxFrequency,
    /// The least squared error of the ranges that grow from the middle bin.
    MseSymmetric,
    /// The least Kullback-Leibler divergence.
    Entropy,
}

/// The parameters of the methods.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    /// The lower percentile, in TensorFlow's precision.
    pub min_percentile: f32,
    /// The upper one.
    pub max_percentile: f32,
    /// The width of the integers that the searches assume.
    pub num_bits: i64,
    /// Whether the range must be symmetric about zero.
    pub symmetric: bool,
}

impl Statistics {
    /// The range of the tensor with this name.
    pub fn range(&self, name: &str, method: Method, options: &Options) -> Result<(f64, f64)> {
        options.check()?;
        let range = self.summary(name)?.range(method, options);
        range.or_else(|why| invalid(format!("no {method} range for {name:?}: {why}")))
    }
}

impl Summary {
    fn range(&self, method: Method, options: &Options) -> Result<(f64, f64)> {
        let extremes = self.extremes.map(|both| (f64::from(both.min), f64::from(both.max)));
        let range = match (method, &self.histogram) {
            (Method::MinMax, _) => extremes,
            (Method::AverageMinMax, _) => self.average.map(|sums| {
                (sums.min_sum / sums.batches as f64, sums.max_sum / sums.batches as f64)
            }),
            (_, None) => None,
            (_, Some(one)) if one.counts.len() == 1 => {
                extremes.or(Some((one.centre(0), one.centre(0))))
            }
            (_, Some(histogram)) => Some(search(histogram, method, options)?),
        };
        match (range, self.totals) {
            (Some((low, high)), _) if !(low.is_finite() && high.is_finite()) => {
                invalid(format!("its file has the extremes {low} and {high}"))
            }
            (Some((low, high)), _) if options.symmetric => {
                let bound = low.abs().max(high.abs());
                Ok((-bound, bound))
            }
            (Some(range), _) => Ok(range),
            (None, Some(totals)) if totals.finite == 0 => {
                invalid("all its values were NaN or infinite")
            }
            (None, _) => invalid("its file lacks the statistics that this method needs"),
        }
    }
}

fn search(histogram: &Histogram, method: Method, options: &Options) -> Result<(f64, f64)> {
    let (bins, bits) = (histogram.counts.len(), options.num_bits as u32);
    let most = match method {
        Method::Percentile => return Ok(percentiles(histogram, options)),
        Method::MseBruteForce if !options.symmetric => MOST_BRUTE_FORCE_BINS,
        _ => MOST_SEARCHED_BINS,
    };
    if bins > most {
        return invalid(format!("it has {bins} bins, and this method searches at most {most}"));
    }
    Ok(match method {
        Method::Entropy => entropy::search(histogram, bits, options.symmetric),
        _ if options.symmetric => mse::about_zero(histogram, bits),
        Method::MseBruteForce => mse::brute_force(histogram, bits),
        Method::MseSymmetric => mse::walk(histogram, bits, bins / 2),
        _ => {
            let counts = &histogram.counts;
            let fullest =
                (0..bins).fold(0, |best, n| if counts[n] > counts[best] { n } else { best });
            mse::walk(histogram, bits, fullest)
        }
    })
}

fn percentiles(histogram: &Histogram, options: &Options) -> (f64, f64) {
    let total: f64 = histogram.counts.iter().sum();
    let add = |sum: &mut f64, count: &f64| {
        *sum += count;
        Some(*sum / total)
    };
    let shares: Vec<f64> = histogram.counts.iter().scan(0.0, add).collect();
    let low = shares.partition_point(|&share| share <= f64::from(options.min_percentile) / 100.0);
    let high = shares.partition_point(|&share| share < f64::from(options.max_percentile) / 100.0);
    (histogram.centre(low), histogram.centre(high))
}

impl Method {
    /// Every method.
    pub const ALL: [Self; 7] = [
        Self::MinMax,
        Self::AverageMinMax,
        Self::Percentile,
        Self::MseBruteForce,
        Self::MseMaxFrequency,
        Self::MseSymmetric,
        Self::Entropy,
    ];

    /// Its name, which is TensorFlow's in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::MinMax => "min_max",
            Self::AverageMinMax => "average_min_max",
            Self::Percentile => "histogram_percentile",
            Self::MseBruteForce => "histogram_mse_bruteforce",
            Self::MseMaxFrequency => "histogram_mse_max_frequency",
            Self::MseSymmetric => "histogram_mse_symmetric",
            Self::Entropy => "histogram_entropy",
        }
    }
}

impl FromStr for Method {
    type Err = Error;

    /// Takes either letter case, the prefix of TensorFlow's enum, and `entropy` for short.
    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase().replace('-', "_");
        let name = match lower.trim_start_matches("calibration_method_") {
            "entropy" | "kl" => Self::Entropy.name(),
            name => name,
        };
        Self::ALL.into_iter().find(|method| method.name() == name).ok_or_else(|| {
            let all = Self::ALL.map(Self::name).join(", ");
            Error::Invalid(format!("there is no method {text:?}; choose from {all}"))
        })
    }
}

impl fmt::Display for Method {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl Options {
    /// Fails if a parameter is out of its bounds.
    pub fn check(&self) -> Result<()> {
        let Self { min_percentile: low, max_percentile: high, num_bits, .. } = *self;
        if !(0.0 <= low && low < high && high <= 100.0) {
            return invalid(format!(
                "percentiles must have 0 <= min_percentile < max_percentile <= 100, \
                 and these are {low} and {high}"
            ));
        }
        if !(2..=16).contains(&num_bits) {
            return invalid(format!("num_bits must be from 2 to 16, not {num_bits}"));
        }
        Ok(())
    }
}

impl Default for Options {
    /// TensorFlow's defaults.
    fn default() -> Self {
        Self { min_percentile: 0.001, max_percentile: 99.999, num_bits: 8, symmetric: false }
    }
}
