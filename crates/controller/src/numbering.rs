//! Orders the workers of a new cluster by machine, as XLA does.
//!
//! JAX lays a mesh out by device id, and gives its last axis the most traffic. So the devices of one
//! machine must have consecutive ids, in whatever order their workers have joined.

use std::collections::BTreeMap;

use byway_protocol::{Attribute, Registration, WorkerId};

use crate::Controller;

impl Controller {
    /// The slice that a worker belongs to. XLA makes one of each host of GPUs, or NVLink domain.
    pub fn slice(&self, worker: WorkerId) -> u32 {
        match self.config.slices {
            Some(slices) => worker.0 / (self.config.workers / slices),
            None => {
                let info = self.slots()[worker.index()].info.iter();
                let own = info.flat_map(|info| &info.attributes).find_map(|entry| match entry {
                    (name, Attribute::Number(index)) if name == "slice_index" => Some(*index),
                    _ => None,
                });
                own.and_then(|index| index.try_into().ok()).unwrap_or(0)
            }
        }
    }
}

/// For each slot, the one whose worker is to move there, unless all stay where they are.
pub fn by_machine(workers: &[&Registration]) -> Option<Vec<WorkerId>> {
    let slots = || (0..workers.len() as u32).map(WorkerId);
    let is_chosen = workers.iter().any(|worker| worker.slot.is_some());
    let have_returned = slots().zip(workers).all(|(slot, w)| w.former_slot == Some(slot));
    if is_chosen || have_returned {
        return None;
    }
    // Containers on one machine have names of their own, and the least of them places the machine.
    let mut machines = BTreeMap::new();
    for worker in workers.iter().filter(|worker| !worker.machine.boot_id.is_empty()) {
        let name = sort_key(&worker.host);
        let least = machines.entry(&worker.machine.boot_id).or_insert_with(|| name.clone());
        *least = name.min(least.clone());
    }
    let mut order = Vec::from_iter(slots());
    order.sort_by_cached_key(|slot| {
        let Registration { host, machine, .. } = workers[slot.index()];
        let least = machines.get(&machine.boot_id).cloned().unwrap_or_else(|| sort_key(host));
        (least, &machine.boot_id, sort_key(host), machine.first_gpu)
    });
    (!order.is_sorted()).then_some(order)
}

/// Puts `node2` before `node10`.
fn sort_key(name: &str) -> Vec<(usize, &[u8])> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run)).collect()
}
