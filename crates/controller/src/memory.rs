//! Says what fills a worker's memory, when an op has run out of it.

use std::collections::BTreeMap;
use std::fmt::Write;

use byway_array::DeviceId;
use byway_protocol::{BufferId, Code, Error, OpId, Shards, WorkerId};
use rustc_hash::FxHashSet;

use crate::ops::Kind;
use crate::{Array, Controller};

/// How many kinds of array an error lists.
const LISTED: usize = 8;

impl Controller {
    /// Adds the largest arrays on a worker to an error, if that is the op's own for lack of memory.
    pub(crate) fn explain_memory(&self, worker: WorkerId, id: OpId, error: Error) -> Error {
        let op = self.ops.live.get(&id).filter(|op| op.error.is_none());
        let is_shown = op.is_some_and(|op| !matches!(op.kind, Kind::Keep | Kind::Mirror));
        // A full disk has the same code.
        let is_memory = error.code == Code::ResourceExhausted
            && ["memory", "allocat"].iter().any(|word| error.message.contains(word));
        if !is_shown || !is_memory || error.worker != Some(worker) {
            return error;
        }
        let (arrays, mut message) = (self.largest_arrays(worker), error.message.to_string());
        if !arrays.is_empty() {
            let _ = write!(message, "\nThe largest arrays on worker {worker}:");
        }
        for (bytes, what) in arrays.iter().take(LISTED) {
            let _ = write!(message, "\n  {:>10}  {what}", size(*bytes));
        }
        if let Some(rest) = arrays.get(LISTED..).filter(|rest| !rest.is_empty()) {
            let _ = write!(message, "\n  {:>10}  all others", size(rest.iter().map(|a| a.0).sum()));
        }
        Error { message: message.into(), ..error }
    }

    /// Arrays of one type, client and origin count together, since a leak is many of those.
    fn largest_arrays(&self, worker: WorkerId) -> Vec<(u64, String)> {
        let sessions = self.sessions.iter();
        let mut arrays = Vec::from_iter(sessions.flat_map(|(&id, session)| {
            session.arrays.values().flatten().flatten().map(move |array| (id, array))
        }));
        // A shard counts once, for the widest of its views.
        arrays.sort_by_key(|(_, array)| std::cmp::Reverse(array.spec.devices().len()));
        let (mut seen, mut kinds) = (FxHashSet::default(), BTreeMap::<_, (u64, u64)>::new());
        for (session, array) in arrays {
            let mut shards = self.shards_on(worker, array);
            shards.retain(|&shard| seen.insert(shard));
            let Some(&(first, _)) = shards.first() else { continue };
            let form = self.buffers.held(first);
            let kind = format!("{}{:?}", array.spec.dtype(), array.spec.shape());
            let (count, bytes) = kinds.entry((session, kind, form.origin.clone())).or_default();
            (*count, *bytes) = (*count + 1, *bytes + (shards.len() * form.spec.bytes()) as u64);
        }
        let mut list =
            Vec::from_iter(kinds.into_iter().map(|((session, kind, origin), (count, bytes))| {
                let count = if count > 1 { format!("{count} x ") } else { String::new() };
                (bytes, format!("{count}{kind} of client {session}, made by {origin}"))
            }));
        list.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
        list
    }

    /// Those of an array's shards that a worker has made and still has.
    fn shards_on(&self, worker: WorkerId, array: &Array) -> Vec<(BufferId, DeviceId)> {
        let own = self.topology().devices(worker);
        let mut shards = match &array.shards {
            Shards::Whole(buffer) => {
                let devices = array.spec.devices().iter().filter(|device| own.contains(&device.0));
                Vec::from_iter(devices.map(|&device| (*buffer, device)))
            }
            Shards::Picked(picks) => picks.iter().map(|pick| (pick.buffer, pick.device)).collect(),
        };
        shards.retain(|&(buffer, device)| {
            let producer = self.buffers.producer(buffer).and_then(|op| self.ops.live.get(&op));
            own.contains(&device.0)
                && self.buffers.error(buffer, Some(device), self.topology()).is_none()
                && producer
                    .is_none_or(|op| op.is_sent() && op.silent_workers().all(|w| w != worker))
        });
        shards
    }
}

fn size(bytes: u64) -> String {
    match (bytes.max(1).ilog2() / 10).min(4) as usize {
        0 => format!("{bytes} B"),
        unit => {
            let name = ["KiB", "MiB", "GiB", "TiB"][unit - 1];
            format!("{:.1} {name}", bytes as f64 / (1u64 << (10 * unit)) as f64)
        }
    }
}
