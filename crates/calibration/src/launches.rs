//! Where a worker keeps what each launch has counted, until the controller has collected it.
//!
//! A launch may fail half way or run again after a loss, and only the controller knows which one
//! stands for a batch. So nothing is added up before it asks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::sinks::SinkId;
use crate::{Result, Statistics, Summary};

/// The name of the workers' feature that answers a [`Collect`] with a [`Reply`].
pub const FEATURE: &str = "calibration";

/// Only a worker has it.
static LAUNCHES: OnceLock<Launches> = OnceLock::new();

/// What the controller asks of a worker. It names launches by the ids that it has given to XLA.
#[derive(Debug, Serialize, Deserialize)]
pub struct Collect {
    /// The launches whose counts it wants. They stay, since another worker may fail to answer.
    pub wanted: Vec<i32>,
    /// Those that it will never ask for again.
    pub spent: Vec<i32>,
}

/// For each sink, the [`Statistics::encode`]d sum of the wanted launches.
pub type Reply = Vec<(SinkId, Vec<u8>)>;

/// The counts of each launch.
#[derive(Default)]
pub struct Launches(Mutex<BTreeMap<i64, BTreeMap<SinkId, Statistics>>>);

impl Launches {
    /// From now on, this process keeps here the counts for all sinks that it has not opened itself.
    pub fn start() -> &'static Self {
        LAUNCHES.get_or_init(Self::default)
    }

    pub(crate) fn get() -> Option<&'static Self> {
        LAUNCHES.get()
    }

    /// How many sinks it has counts of.
    pub fn count(&self) -> usize {
        BTreeSet::from_iter(self.0.lock().values().flat_map(BTreeMap::keys)).len()
    }

    /// Answers the controller.
    pub fn collect(&self, Collect { wanted, spent }: Collect) -> Result<Reply> {
        spent.into_iter().for_each(|launch| _ = self.0.lock().remove(&launch.into()));
        let mut sums = BTreeMap::<_, Statistics>::new();
        for launch in wanted {
            let counted = self.0.lock().get(&launch.into()).cloned();
            for (sink, statistics) in counted.into_iter().flatten() {
                sums.entry(sink).or_default().merge(statistics)?;
            }
        }
        Ok(sums.into_iter().map(|(sink, sum)| (sink, sum.encode())).collect())
    }

    pub(crate) fn add(&self, launch: i64, sink: SinkId, name: String, summary: Summary) {
        let mut all = self.0.lock();
        let statistics = all.entry(launch).or_default().entry(sink).or_default();
        statistics.0.entry(name).or_default().merge(summary);
    }
}
