//! The program as `byway/collectives/_cluster.py` writes it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use byway_array::{ArraySpec, DType, Shape};
use byway_collectives::{Arithmetic, Leaf};
use byway_controller::WorkerGroups;
use byway_protocol::{Error, Result, Topology};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Request {
    /// What errors call the reduction.
    call: String,
    arithmetic: Kind,
    timeout_seconds: Option<f64>,
    places: Vec<Place>,
    pub packs: Vec<Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Copy,
    Sum,
    /// Floats come as their bits, since parsing their digits may be off in the last place.
    Weighted {
        weights: Vec<u64>,
        divisor: u64,
    },
}

#[derive(Deserialize)]
struct Place {
    /// What errors call it, such as `group 1`.
    party: String,
    #[serde(flatten)]
    on: crate::plugins::Place,
}

/// A leaf, whose places are given by their positions.
#[derive(Deserialize)]
pub struct Entry {
    dtype: String,
    shape: Vec<usize>,
    pub sources: Vec<usize>,
    via: Option<usize>,
    targets: Vec<usize>,
}

/// The types that have been made, by place, dtype and shape.
pub type Specs = HashMap<(usize, DType, Shape), Result<Arc<ArraySpec>>>;

impl Request {
    pub fn arithmetic(&self) -> Arithmetic {
        match &self.arithmetic {
            Kind::Copy => Arithmetic::Copy,
            Kind::Sum => Arithmetic::Sum,
            Kind::Weighted { weights, divisor } => Arithmetic::Weighted {
                weights: weights.iter().copied().map(f64::from_bits).collect(),
                divisor: f64::from_bits(*divisor),
            },
        }
    }

    /// A time too long to represent is no limit.
    pub fn timeout(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.timeout_seconds?).ok()
    }

    /// Equal types are one object, which is what lets controller and workers handle each once.
    pub fn leaf(&self, entry: &Entry, arithmetic: &Arithmetic, known: &mut Specs) -> Result<Leaf> {
        let dtype = DType::from_name(&entry.dtype)
            .ok_or_else(|| Error::invalid(format!("unknown dtype {:?}", entry.dtype)))?;
        let (result, shape) = (arithmetic.result_dtype(dtype)?, Shape::new(entry.shape.clone())?);
        let new = |place: usize, dtype| {
            let place = self.places.get(place).ok_or_else(|| Error::invalid("no such place"))?;
            let spec = ArraySpec::new(dtype, shape.clone(), place.on.sharding(&shape)?)?;
            spec.shard_spec()?;
            Ok(Arc::new(spec))
        };
        let mut spec = |place, dtype| {
            let found = known.entry((place, dtype, shape.clone()));
            found.or_insert_with(|| new(place, dtype)).clone()
        };
        Ok(Leaf {
            sources: entry.sources.iter().map(|&n| spec(n, dtype)).collect::<Result<_>>()?,
            via: entry.via.map(|place| spec(place, result)).transpose()?,
            targets: entry.targets.iter().map(|&n| spec(n, result)).collect::<Result<_>>()?,
        })
    }

    pub fn groups(&self, topology: &Topology) -> Result<WorkerGroups> {
        let party = |place: &Place| {
            let devices = place.on.devices.list()?;
            Ok((place.party.clone(), devices.iter().filter_map(|&d| topology.worker(d)).collect()))
        };
        let places = self.places.iter().map(party).collect::<Result<_>>()?;
        Ok(WorkerGroups { call: self.call.as_str().into(), groups: places })
    }
}
