//! The workers behind a list of devices, worked out once for each list.

use std::collections::BTreeMap;
use std::sync::Arc;

use byway_array::{DeviceId, DeviceList};
use byway_protocol::{Error, Result, Topology, WorkerId};
use rustc_hash::FxHashMap;

/// The cache starts over when it holds this many lists.
const CACHED_LISTS: usize = 1 << 14;

/// Distinct workers in rising order.
pub type WorkerSet = Arc<[WorkerId]>;

pub struct Placement {
    pub devices: DeviceList,
    pub workers: WorkerSet,
    /// For each of `workers`, how many of its devices are in the list, and how many it has.
    pub shares: Vec<(u32, u32)>,
}

pub struct Placements {
    topology: Topology,
    cache: FxHashMap<DeviceList, Arc<Placement>>,
}

impl Placements {
    pub fn new(topology: Topology) -> Self {
        Self { topology, cache: FxHashMap::default() }
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The worker of a device that has been through [`of`](Self::of).
    pub fn home(&self, device: DeviceId) -> WorkerId {
        self.topology.worker(device).expect("the device was checked")
    }

    /// Fails if the cluster lacks one of the devices.
    pub fn of(&mut self, devices: &DeviceList) -> Result<Arc<Placement>> {
        if let Some(placement) = self.cache.get(devices) {
            return Ok(placement.clone());
        }
        let mut counts = BTreeMap::<WorkerId, u32>::new();
        for &device in devices.iter() {
            let worker = self.topology.worker(device).ok_or_else(|| {
                let count = self.topology.device_count();
                Error::invalid(format!("there is no device {device} in a cluster of {count}"))
            })?;
            *counts.entry(worker).or_default() += 1;
        }
        let share = |(&worker, &count)| (count, self.topology.devices(worker).len() as u32);
        let placement = Arc::new(Placement {
            devices: devices.clone(),
            workers: counts.keys().copied().collect(),
            shares: counts.iter().map(share).collect(),
        });
        if self.cache.len() >= CACHED_LISTS {
            self.cache.clear();
        }
        self.cache.insert(devices.clone(), placement.clone());
        Ok(placement)
    }
}
