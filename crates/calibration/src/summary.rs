//! What is known of one tensor, and of all tensors by name.

use std::collections::BTreeMap;

use crate::error::invalid;
use crate::{Error, Histogram, Result};

/// The summaries of tensors, by name.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Statistics(pub BTreeMap<String, Summary>);

/// The statistics of one tensor's finite values. A part is absent if there were none, or if the file
/// that it came from lacks it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Summary {
    /// Over all batches.
    pub extremes: Option<Extremes>,
    /// The sums of each batch's extremes.
    pub average: Option<Average>,
    /// Over all batches.
    pub histogram: Option<Histogram>,
    /// The extremes of each channel, if a channel axis was named.
    pub channels: Vec<Option<Extremes>>,
    /// How many values there were. TensorFlow does not record it.
    pub totals: Option<Totals>,
}

/// The least and the greatest of some values.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Extremes {
    /// The least.
    pub min: f32,
    /// The greatest.
    pub max: f32,
}

/// What the average extremes are computed from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Average {
    /// The sum of the batches' minima.
    pub min_sum: f64,
    /// The sum of their maxima.
    pub max_sum: f64,
    /// How many batches had a finite value.
    pub batches: u64,
}

/// Numbers of values, by kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    /// Those that the statistics describe.
    pub finite: u64,
    /// Not a number.
    pub nan: u64,
    /// Negative infinity.
    pub negative_infinity: u64,
    /// Positive infinity.
    pub positive_infinity: u64,
}

impl Statistics {
    /// The summary under a name, or an error that lists names which exist.
    pub fn summary(&self, name: &str) -> Result<&Summary> {
        const LISTED: usize = 8;
        self.0.get(name).ok_or_else(|| {
            let shared =
                |known: &str| known.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
            let mut known: Vec<_> = self.0.keys().collect();
            known.sort_by_key(|known| std::cmp::Reverse(shared(known)));
            let listed: Vec<_> =
                known.iter().take(LISTED).map(|known| format!("{known:?}")).collect();
            let others = match known.len() {
                0 => "nor was any other".into(),
                1..=LISTED => format!("the names are {}", listed.join(", ")),
                all => format!("the names are {} and {} more", listed.join(", "), all - LISTED),
            };
            Error::UnknownName(format!("no value was observed under the name {name:?}; {others}"))
        })
    }

    /// Adds the statistics of other values.
    pub fn merge(&mut self, other: Self) -> Result<()> {
        other.0.into_iter().try_for_each(|(name, summary)| self.add(name, summary))
    }

    /// Adds the summary of further values of one tensor.
    pub fn add(&mut self, name: String, summary: Summary) -> Result<()> {
        let counts =
            (self.0.get(&name).map_or(0, |own| own.channels.len()), summary.channels.len());
        if let (own @ 1.., new @ 1..) = counts
            && own != new
        {
            return invalid(format!(
                "{name:?} has {own} channels in one place and {new} in another"
            ));
        }
        self.0.entry(name).or_default().merge(summary);
        Ok(())
    }
}

impl Summary {
    pub(crate) fn merge(&mut self, other: Self) {
        join(&mut self.extremes, other.extremes, Extremes::merged);
        join(&mut self.histogram, other.histogram, |a, b| a.merged(&b));
        join(&mut self.average, other.average, |a, b| Average {
            min_sum: a.min_sum + b.min_sum,
            max_sum: a.max_sum + b.max_sum,
            batches: a.batches.saturating_add(b.batches),
        });
        join(&mut self.totals, other.totals, |a, b| Totals {
            finite: a.finite.saturating_add(b.finite),
            nan: a.nan.saturating_add(b.nan),
            negative_infinity: a.negative_infinity.saturating_add(b.negative_infinity),
            positive_infinity: a.positive_infinity.saturating_add(b.positive_infinity),
        });
        self.channels.resize(self.channels.len().max(other.channels.len()), None);
        for (own, new) in self.channels.iter_mut().zip(other.channels) {
            join(own, new, Extremes::merged);
        }
    }
}

impl Extremes {
    /// Compares bits, since XLA's threads take subnormal numbers for zero.
    fn merged(self, other: Self) -> Self {
        Self {
            min: std::cmp::min_by(self.min, other.min, f32::total_cmp),
            max: std::cmp::max_by(self.max, other.max, f32::total_cmp),
        }
    }
}

fn join<T>(own: &mut Option<T>, new: Option<T>, merge: impl FnOnce(T, T) -> T) {
    *own = match (own.take(), new) {
        (Some(own), Some(new)) => Some(merge(own, new)),
        (own, new) => own.or(new),
    };
}
