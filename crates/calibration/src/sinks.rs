//! Where a script keeps what its own devices count, for each calibration that is under way.
//!
//! XLA gives a handler no state but the constants in its program, so a program names its sink by a
//! number. Clients draw the numbers at random, which keeps apart both their statistics and their
//! programs in any cache of compiled code.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::error::invalid;
use crate::{Result, Statistics, Summary};

static OPEN: RwLock<BTreeMap<SinkId, Arc<Sink>>> = RwLock::new(BTreeMap::new());

/// Names one calibration in every process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SinkId(pub u64);

#[derive(Default)]
pub(crate) struct Sink {
    statistics: Mutex<Statistics>,
}

/// Starts to keep what programs count under this id.
pub fn open(id: SinkId) {
    OPEN.write().entry(id).or_default();
}

/// All that this process has counted under an id.
pub fn read(id: SinkId) -> Result<Statistics> {
    match find(id) {
        Some(sink) => Ok(sink.statistics.lock().clone()),
        None => invalid("the calibration is not open in this process"),
    }
}

/// Drops what was counted. Programs that still name the id count nothing.
pub fn close(id: SinkId) {
    OPEN.write().remove(&id);
}

pub(crate) fn find(id: SinkId) -> Option<Arc<Sink>> {
    OPEN.read().get(&id).cloned()
}

impl Sink {
    pub fn add(&self, name: String, summary: Summary) {
        self.statistics.lock().0.entry(name).or_default().merge(summary);
    }
}
