//! The buffers on the workers, and who still needs them.
//!
//! A buffer is held by the arrays that name it, by the unsent ops that read it, and by its producer
//! until that is sent. Once an op is sent the workers keep what it needs by themselves.

use std::collections::VecDeque;
use std::sync::Arc;

use byway_array::{DeviceId, ShardSpec};
use byway_protocol::{BufferId, Command, Error, OpId, Result, Shards, Topology, WorkerId};
use rustc_hash::FxHashMap;

use crate::Action;
use crate::placement::{Placement, WorkerSet};

/// All of a buffer, or its shard on one device.
pub type Part = (BufferId, Option<DeviceId>);

/// Where a buffer's shards are and what each is. All launches of a program share its results' forms.
pub struct BufferSpec {
    pub placement: Arc<Placement>,
    pub spec: ShardSpec,
    /// The name of the program or task that makes it.
    pub origin: Arc<str>,
}

/// There is one for each result of each launch, so it is kept small.
pub struct Buffer {
    pub form: Arc<BufferSpec>,
    /// The op that has yet to make it.
    producer: Option<OpId>,
    /// Whether the workers have heard of it.
    placed: bool,
    whole_holds: u32,
    rare: Option<Box<Rare>>,
}

/// What most buffers never have.
#[derive(Default)]
struct Rare {
    error: Option<Error>,
    shard_holds: FxHashMap<DeviceId, u32>,
    /// The workers that were lost with some of its shards.
    lost: Vec<(WorkerId, Error)>,
}

impl Buffer {
    fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    fn error(&self, shard: Option<DeviceId>, map: &Topology) -> Option<&Error> {
        let rare = self.rare.as_ref()?;
        let hit = |worker| shard.is_none_or(|device| map.worker(device) == Some(worker));
        let loss = rare.lost.iter().find(|(worker, _)| hit(*worker)).map(|loss| &loss.1);
        rare.error.as_ref().or(loss)
    }
}

#[derive(Default)]
pub struct Buffers {
    live: FxHashMap<BufferId, Buffer>,
    next: BufferId,
    /// What the workers have yet to hear.
    freed: Vec<(WorkerSet, BufferId)>,
    trimmed: Vec<(WorkerSet, BufferId, Vec<DeviceId>)>,
}

impl Buffers {
    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// The id that the next new buffer gets.
    pub fn next_id(&self) -> BufferId {
        self.next
    }

    /// The form of a buffer that someone holds.
    pub fn held(&self, id: BufferId) -> &BufferSpec {
        &self.live[&id].form
    }

    pub fn form(&self, id: BufferId) -> Arc<BufferSpec> {
        self.live[&id].form.clone()
    }

    /// Whether someone holds a buffer, or any of its shards.
    pub fn is_held(&self, id: BufferId) -> bool {
        self.live.contains_key(&id)
    }

    /// The op that has yet to make a buffer that someone holds.
    pub fn producer(&self, id: BufferId) -> Option<OpId> {
        self.live[&id].producer
    }

    /// Whether someone still holds all of a buffer, or one shard, and that has not failed.
    pub fn is_intact(&self, id: BufferId, shard: Option<DeviceId>, map: &Topology) -> bool {
        self.live.get(&id).is_some_and(|buffer| {
            let holds = buffer.rare.as_ref().map(|rare| &rare.shard_holds);
            let is_held = holds.zip(shard).is_some_and(|(holds, one)| holds.contains_key(&one));
            (buffer.whole_holds > 0 || is_held) && buffer.error(shard, map).is_none()
        })
    }

    /// The error that all of a held buffer gives, or one shard of it.
    pub fn error(&self, id: BufferId, shard: Option<DeviceId>, map: &Topology) -> Option<&Error> {
        self.live[&id].error(shard, map)
    }

    /// The error of a held buffer, or of one shard, if no recovery will undo that.
    pub fn final_error(&self, (id, shard): Part, map: &Topology) -> Option<&Error> {
        self.error(id, shard, map).filter(|error| !error.is_recoverable)
    }

    /// A part of a held buffer, or else those of its shards that have not failed for good.
    pub fn remains(&self, part @ (id, shard): Part, map: &Topology) -> impl Iterator<Item = Part> {
        let has_failed = self.final_error(part, map).is_some();
        let is_split = has_failed && shard.is_none();
        let devices = if is_split { &self.held(id).placement.devices[..] } else { &[] };
        let shards = devices.iter().map(move |&device| (id, Some(device)));
        let shards = shards.filter(move |&shard| self.final_error(shard, map).is_none());
        (!has_failed).then_some(part).into_iter().chain(shards)
    }

    /// Replaces the errors of a buffer that were waiting for a recovery, if anyone still cares.
    pub fn give_up(&mut self, id: BufferId, reword: impl Fn(&Error) -> Error) {
        let Some(buffer) = self.live.get_mut(&id) else { return };
        let Rare { error, lost, .. } = buffer.rare();
        let errors = error.iter_mut().chain(lost.iter_mut().map(|loss| &mut loss.1));
        errors.filter(|error| error.is_recoverable).for_each(|error| *error = reword(error));
    }

    /// Adds a buffer, held by its producer.
    pub fn create(&mut self, producer: OpId, form: Arc<BufferSpec>) {
        let buffer =
            Buffer { form, producer: Some(producer), placed: false, whole_holds: 1, rare: None };
        self.live.insert(self.next, buffer);
        self.next = self.next.nth(1);
    }

    /// Ends the producer's hold, when it is sent or when it is clear that it never will be.
    pub fn hand_over(&mut self, id: BufferId, sent: bool) {
        let buffer = self.held_mut(id);
        buffer.placed = sent;
        buffer.whole_holds -= 1;
        if buffer.whole_holds == 0 {
            self.collect(id, None);
        }
    }

    /// Records how a buffer's producer ended, if anyone still cares.
    pub fn settle(&mut self, id: BufferId, error: Option<&Error>) {
        if let Some(buffer) = self.live.get_mut(&id) {
            buffer.producer = None;
            if let Some(error) = error {
                buffer.rare().error = Some(error.clone());
            }
        }
    }

    pub fn lose(&mut self, worker: WorkerId, error: &Error) {
        for buffer in self.live.values_mut() {
            let was_there = buffer.form.placement.workers.binary_search(&worker).is_ok();
            if was_there && buffer.rare().lost.iter().all(|(lost, _)| *lost != worker) {
                buffer.rare().lost.push((worker, error.clone()));
            }
        }
    }

    /// Adds the unfinished producers of `shards` to `producers`, or gives the error that they hold.
    pub fn inspect(
        &self,
        shards: &Shards,
        map: &Topology,
        producers: &mut Vec<OpId>,
    ) -> Result<()> {
        shards.parts().try_for_each(|(id, device)| {
            let buffer = &self.live[&id];
            producers.extend(buffer.producer.filter(|op| producers.last() != Some(op)));
            buffer.error(device, map).cloned().map_or(Ok(()), Err)
        })
    }

    pub fn hold(&mut self, shards: &Shards) {
        match shards {
            Shards::Whole(id) => self.held_mut(*id).whole_holds += 1,
            Shards::Picked(picks) => {
                for pick in picks.iter() {
                    let holds = &mut self.held_mut(pick.buffer).rare().shard_holds;
                    *holds.entry(pick.device).or_default() += 1;
                }
            }
        }
    }

    pub fn release(&mut self, shards: &Shards) {
        match shards {
            Shards::Whole(id) => {
                let buffer = self.held_mut(*id);
                buffer.whole_holds -= 1;
                if buffer.whole_holds == 0 {
                    self.collect(*id, None);
                }
            }
            Shards::Picked(picks) => {
                for pick in picks.iter() {
                    let holds = &mut self.held_mut(pick.buffer).rare().shard_holds;
                    let count = holds.get_mut(&pick.device).expect("the shard is held");
                    *count -= 1;
                    if *count == 0 {
                        holds.remove(&pick.device);
                        self.collect(pick.buffer, Some(pick.device));
                    }
                }
            }
        }
    }

    /// Releases a launch's arguments, and returns the buffers that end with it and that only its
    /// own workers have. The launch frees those itself, so that it may overwrite them.
    pub fn release_args(&mut self, args: &[Shards], workers: &WorkerSet) -> Vec<BufferId> {
        let earlier = self.freed.len();
        args.iter().for_each(|arg| self.release(arg));
        let own = self.freed.extract_if(earlier.., |(holders, _)| {
            Arc::ptr_eq(holders, workers)
                || holders.iter().all(|w| workers.binary_search(w).is_ok())
        });
        own.map(|(_, id)| id).collect()
    }

    /// Tells the workers what is no longer needed.
    pub fn flush(&mut self, actions: &mut VecDeque<Action>) {
        for (workers, id, devices) in self.trimmed.drain(..) {
            actions.push_back(Action::Send(workers, Command::Trim(id, devices)));
        }
        for run in self.freed.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0)) {
            let mut ids: Vec<_> = run.iter().map(|(_, id)| *id).collect();
            // Python drops a list from its end, and rising ids are the ones that encode as runs.
            ids.sort_unstable();
            actions.push_back(Action::Send(run[0].0.clone(), Command::Free(ids)));
        }
        self.freed.clear();
    }

    fn held_mut(&mut self, id: BufferId) -> &mut Buffer {
        self.live.get_mut(&id).expect("the buffer is held")
    }

    /// Frees what nobody holds, after the last hold on one shard, or any hold on all, has ended.
    fn collect(&mut self, id: BufferId, shard: Option<DeviceId>) {
        let buffer = &self.live[&id];
        if buffer.whole_holds > 0 {
            return;
        }
        let (workers, placed) = (buffer.form.placement.workers.clone(), buffer.placed);
        let Some(rare) = buffer.rare.as_ref().filter(|rare| !rare.shard_holds.is_empty()) else {
            self.live.remove(&id);
            return self.freed.extend(placed.then_some((workers, id)));
        };
        if placed {
            let unheld: Vec<DeviceId> = match shard {
                Some(device) => vec![device],
                None => {
                    let devices = buffer.form.placement.devices.iter().copied();
                    devices.filter(|device| !rare.shard_holds.contains_key(device)).collect()
                }
            };
            match self.trimmed.last_mut() {
                Some((_, last, devices)) if *last == id => devices.extend(unheld),
                _ if unheld.is_empty() => {}
                _ => self.trimmed.push((workers, id, unheld)),
            }
        }
    }
}
