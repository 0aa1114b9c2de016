//! The workers behind a list of devices, worked out once for each list.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use byway_array::{DeviceId, DeviceList};
use byway_protocol::{Error, NewBuffer, Result, Shards, Topology, WorkerId};
use rustc_hash::{FxHashMap, FxHashSet};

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

/// The workers that are in any of these sets, many of which are usually one and the same.
pub fn union<'a>(sets: impl Iterator<Item = &'a WorkerSet>) -> WorkerSet {
    let mut seen = FxHashSet::default();
    let different = sets.filter(|set| seen.insert(set.as_ptr()));
    BTreeSet::from_iter(different.flat_map(|set| set.iter().copied())).into_iter().collect()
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

    /// Gives each worker of a task the inputs and outputs without the others' shards, so that the
    /// task's commands together grow only as fast as its devices. Each worker may ask once.
    pub fn split<'a>(
        &self,
        inputs: &'a [Shards],
        outputs: &'a [Arc<NewBuffer>],
    ) -> impl FnMut(WorkerId) -> (Vec<Shards>, Vec<Arc<NewBuffer>>) + use<'a> {
        let mut picks = FxHashMap::<_, Vec<_>>::default();
        for (n, input) in inputs.iter().enumerate() {
            let Shards::Picked(all) = input else { continue };
            for &pick in all.iter() {
                picks.entry((n, self.home(pick.device))).or_default().push(pick);
            }
        }
        let mut devices = FxHashMap::<_, Vec<_>>::default();
        for (n, output) in outputs.iter().enumerate() {
            for &device in output.devices.iter() {
                devices.entry((n, self.home(device))).or_default().push(device);
            }
        }
        move |worker| {
            let input = |(n, input): (usize, &Shards)| match input {
                Shards::Whole(_) => input.clone(),
                Shards::Picked(_) => {
                    Shards::Picked(picks.remove(&(n, worker)).unwrap_or_default().into())
                }
            };
            let output = |(n, output): (usize, &Arc<NewBuffer>)| {
                // A list is never empty, so a worker without shards is told of another's.
                let own = devices.remove(&(n, worker)).unwrap_or_else(|| vec![output.devices[0]]);
                let devices = DeviceList::new(own).expect("they are some of a list's");
                Arc::new(NewBuffer { devices, spec: output.spec.clone() })
            };
            let inputs = inputs.iter().enumerate().map(input).collect();
            (inputs, outputs.iter().enumerate().map(output).collect())
        }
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
