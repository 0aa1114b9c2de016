//! The stored format: TensorFlow's `tensorflow.calibrator.CalibrationStatisticsMap`.
//!
//! Fields numbered 1000 are byway's own, and TensorFlow skips them. They hold what its float32
//! fields would round, and what it does not record.

use prost::Message;

use crate::error::invalid;
use crate::{Average, Extremes, Histogram, Result, Statistics, Summary, Totals};

/// TensorFlow's default number of bins. Merging its histograms keeps at least this many.
const DEFAULT_BINS: usize = 512;

impl Statistics {
    /// The bytes of a file. Equal statistics give equal bytes.
    pub fn encode(&self) -> Vec<u8> {
        let entry = |(name, summary): (&String, _)| Entry {
            name: name.clone(),
            statistics: Some(Stored::from(summary)),
        };
        // The count goes first, so that it survives a cut between two entries.
        let head = Map { entries: Vec::new(), count: Some(self.0.len() as u64) };
        let body = Map { entries: self.0.iter().map(entry).collect(), count: None };
        [head.encode_to_vec(), body.encode_to_vec()].concat()
    }

    /// Parses a file of byway's or TensorFlow's, and merges repeated names.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        const FOREIGN: &str = "it is cut short, or is not a file of calibration statistics";
        let Ok(Map { entries, count }) = Map::decode(bytes) else { return invalid(FOREIGN) };
        match (count, entries.len() as u64) {
            (None, 0) => return invalid(if bytes.is_empty() { "it is empty" } else { FOREIGN }),
            (Some(count), found) if found < count => {
                return invalid(format!("it is cut short after {found} of its {count} names"));
            }
            _ => {}
        }
        let mut statistics = Self::default();
        for Entry { name, statistics: stored } in entries {
            let Some(stored) = stored.filter(|stored| *stored != Stored::default()) else {
                return invalid(FOREIGN);
            };
            match stored.parse() {
                Some(summary) => statistics.add(name, summary)?,
                None => return invalid(format!("the statistics of {name:?} are damaged")),
            }
        }
        Ok(statistics)
    }
}

#[derive(Message)]
struct Map {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Entry>,
    #[prost(uint64, optional, tag = "1000")]
    count: Option<u64>,
}

#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    statistics: Option<Stored>,
}

#[derive(Message, PartialEq)]
struct Stored {
    #[prost(message, optional, tag = "1")]
    min_max: Option<MinMax>,
    #[prost(message, optional, tag = "2")]
    average: Option<AverageMinMax>,
    #[prost(message, optional, tag = "3")]
    histogram: Option<Frequencies>,
    #[prost(message, optional, tag = "1000")]
    exact: Option<Exact>,
}

#[derive(Message, PartialEq)]
struct MinMax {
    #[prost(float, tag = "1")]
    global_min: f32,
    #[prost(float, tag = "2")]
    global_max: f32,
}

#[derive(Message, PartialEq)]
struct AverageMinMax {
    #[prost(float, tag = "1")]
    min_sum: f32,
    #[prost(float, tag = "2")]
    max_sum: f32,
    #[prost(int32, tag = "3")]
    num_samples: i32,
}

#[derive(Message, PartialEq)]
struct Frequencies {
    #[prost(float, tag = "1")]
    bin_width: f32,
    #[prost(float, tag = "2")]
    lower_bound: f32,
    #[prost(float, repeated, tag = "3")]
    hist_freq: Vec<f32>,
}

#[derive(Message, PartialEq)]
struct Exact {
    #[prost(double, tag = "1")]
    min_sum: f64,
    #[prost(double, tag = "2")]
    max_sum: f64,
    #[prost(uint64, tag = "3")]
    batches: u64,
    #[prost(double, tag = "4")]
    lower: f64,
    #[prost(double, tag = "5")]
    width: f64,
    #[prost(double, repeated, tag = "6")]
    counts: Vec<f64>,
    #[prost(uint32, tag = "7")]
    capacity: u32,
    /// Finite values, NaNs, negative and positive infinities; or nothing, if they are not known.
    #[prost(uint64, repeated, tag = "8")]
    totals: Vec<u64>,
    /// Each channel's minimum and maximum in turn, which are NaN if it had no finite value.
    #[prost(float, repeated, tag = "9")]
    channels: Vec<f32>,
}

impl From<&Summary> for Stored {
    fn from(summary: &Summary) -> Self {
        let narrow = |value: f64| (value as f32).clamp(f32::MIN, f32::MAX);
        let channel = |both: &Option<Extremes>| both.map_or([f32::NAN; 2], |e| [e.min, e.max]);
        let totals = |t: Totals| vec![t.finite, t.nan, t.negative_infinity, t.positive_infinity];
        let mut exact = Exact {
            totals: summary.totals.map(totals).unwrap_or_default(),
            channels: summary.channels.iter().flat_map(channel).collect(),
            ..Exact::default()
        };
        let average = summary.average.map(|Average { min_sum, max_sum, batches }| {
            (exact.min_sum, exact.max_sum, exact.batches) = (min_sum, max_sum, batches);
            // Where TensorFlow's fields cannot hold the sums, they hold the mean as one sample.
            let fits = min_sum.abs().max(max_sum.abs()) <= f32::MAX.into();
            let num_samples = i32::try_from(batches).ok().filter(|_| fits).unwrap_or(1);
            let share = f64::from(num_samples) / batches as f64;
            let (min_sum, max_sum) = (narrow(min_sum * share), narrow(max_sum * share));
            AverageMinMax { min_sum, max_sum, num_samples }
        });
        let histogram = summary.histogram.as_ref().map(|histogram| {
            (exact.lower, exact.width) = (histogram.lower, histogram.width);
            (exact.counts, exact.capacity) = (histogram.counts.clone(), histogram.capacity as u32);
            Frequencies {
                bin_width: narrow(histogram.width),
                lower_bound: narrow(histogram.lower),
                hist_freq: histogram.counts.iter().copied().map(narrow).collect(),
            }
        });
        let min_max = summary.extremes.map(|e| MinMax { global_min: e.min, global_max: e.max });
        Self { min_max, average, histogram, exact: Some(exact) }
    }
}

impl Stored {
    /// Gives nothing if the numbers are impossible. TensorFlow does store infinite extremes and
    /// histograms without bins, so those only fail the methods that need them.
    fn parse(self) -> Option<Summary> {
        let extremes = self.min_max.map(|m| Extremes { min: m.global_min, max: m.global_max });
        let exact = self.exact.unwrap_or_else(|| {
            let (average, bins) =
                (self.average.unwrap_or_default(), self.histogram.unwrap_or_default());
            Exact {
                min_sum: average.min_sum.into(),
                max_sum: average.max_sum.into(),
                batches: average.num_samples.max(0) as u64,
                lower: bins.lower_bound.into(),
                width: bins.bin_width.into(),
                capacity: bins.hist_freq.len().max(DEFAULT_BINS) as u32,
                counts: bins.hist_freq.into_iter().map(f64::from).collect(),
                ..Exact::default()
            }
        });
        let Exact { min_sum, max_sum, batches, lower, width, counts, capacity, .. } = exact;
        let average = (batches > 0).then_some(Average { min_sum, max_sum, batches });
        let histogram = Some(Histogram { lower, width, counts, capacity: capacity as usize })
            .filter(|histogram| histogram.counts.iter().any(|&count| count != 0.0));
        if histogram.as_ref().is_some_and(|histogram| !is_possible(histogram)) {
            return None;
        }
        let totals = match exact.totals[..] {
            [] => None,
            [finite, nan, negative_infinity, positive_infinity] => {
                Some(Totals { finite, nan, negative_infinity, positive_infinity })
            }
            _ => return None,
        };
        let (pairs, []) = exact.channels.as_chunks() else { return None };
        let channels =
            pairs.iter().map(|&[min, max]| (min <= max).then_some(Extremes { min, max }));
        Some(Summary { extremes, average, histogram, channels: channels.collect(), totals })
    }
}

/// Whether float32 values could have made it, which is what merging and the searches rely on.
fn is_possible(histogram: &Histogram) -> bool {
    let Histogram { lower, width, counts, capacity } = histogram;
    let most_bins = counts.len().max(*crate::BIN_LIMITS.end());
    (2f64.powi(-149)..=2f64.powi(130)).contains(width)
        && (lower / width).abs() < 2f64.powi(40)
        && (counts.len().max(2)..=most_bins).contains(capacity)
        && counts.iter().all(|count| (0.0..=f32::MAX.into()).contains(count))
}
