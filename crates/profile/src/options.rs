//! What to trace, and for how long.

use std::collections::BTreeMap;
use std::time::Duration;

use byway_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

/// A trace that names no duration is cut after this long.
pub const DEFAULT_LIMIT: Duration = Duration::from_secs(300);

/// The fields of `jax.profiler.ProfileOptions` that reach the workers, with its defaults.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// How much of XLA's host activity is recorded, from 0 (none) to 3.
    pub host_tracer_level: u32,
    /// Whether Python calls are recorded, unless it is 0.
    pub python_tracer_level: u32,
    /// Whether the programs themselves are included, which operation statistics need.
    pub enable_hlo_proto: bool,
    /// Whether input pipeline operations are recorded.
    pub include_dataset_ops: bool,
    /// When the trace is cut, or 0 for [`DEFAULT_LIMIT`].
    pub duration_ms: u64,
    /// Settings of the platform's own tracer, passed on as they are.
    pub advanced_configuration: BTreeMap<String, Setting>,
}

/// A value of [`Options::advanced_configuration`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a setting must be a boolean, an integer or a string")]
pub enum Setting {
    /// A switch.
    Bool(bool),
    /// A number.
    Integer(i64),
    /// Text.
    Text(String),
}

impl Default for Options {
    fn default() -> Self {
        Self {
            host_tracer_level: 2,
            python_tracer_level: 1,
            enable_hlo_proto: true,
            include_dataset_ops: true,
            duration_ms: 0,
            advanced_configuration: BTreeMap::new(),
        }
    }
}

impl Options {
    /// Reads what [`to_json`](Self::to_json) or the client package wrote.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json)
            .map_err(|error| Error::invalid(format!("malformed profile options: {error}")))
    }

    /// An object with the names of `ProfileOptions`.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("options are serializable")
    }

    /// How long the trace may run.
    pub fn limit(&self) -> Duration {
        match self.duration_ms {
            0 => DEFAULT_LIMIT,
            millis => Duration::from_millis(millis),
        }
    }
}
