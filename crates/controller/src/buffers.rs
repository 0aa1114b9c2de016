//! The buffers on the workers, and who still needs them.
//!
//! A buffer is held by the arrays that name it, by the unsent ops that read it, and by its producer
//! until that is sent. Once an op is sent the workers keep what it needs by themselves.

use std::collections::VecDeque;
use std::sync::Arc;

use byway_array::{DeviceId, ShardSpec};
use byway_link::{BufferId, Command, Error, OpId, Result, Shards, Topology, WorkerId};
use rustc_hash::FxHashMap;

use crate::Action;
use crate::placement::{Placement, WorkerSet};

pub struct Buffer {
    pub placement: Arc<Placement>,
    pub spec: ShardSpec,
    state: State,
    /// Whether the workers have heard of it.
    placed: bool,
    whole_holds: u32,
    shard_holds: FxHashMap<DeviceId, u32>,
    /// The workers that were lost with some of its shards.
    lost: Vec<(WorkerId, Error)>,
}

enum State {
    Pending(OpId),
    Ready,
    Failed(Error),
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

    /// A buffer that someone holds.
    pub fn held(&self, id: BufferId) -> &Buffer {
        &self.live[&id]
    }

    /// Adds a buffer, held by its producer.
    pub fn create(&mut self, producer: OpId, placement: Arc<Placement>, spec: ShardSpec) {
        let buffer = Buffer {
            placement,
            spec,
            state: State::Pending(producer),
            placed: false,
            whole_holds: 1,
            shard_holds: FxHashMap::default(),
            lost: Vec::new(),
        };
        self.live.insert(self.next, buffer);
        self.next = self.next.nth(1);
    }

    /// Ends the producer's hold, when it is sent or when it is clear that it never will be.
    pub fn hand_over(&mut self, id: BufferId, sent: bool) {
        self.held_mut(id).placed = sent;
        self.release(&Shards::Whole(id));
    }

    /// Records how a buffer's producer ended, if anyone still cares.
    pub fn settle(&mut self, id: BufferId, error: Option<&Error>) {
        if let Some(buffer) = self.live.get_mut(&id) {
            buffer.state = error.cloned().map_or(State::Ready, State::Failed);
        }
    }

    pub fn lose(&mut self, worker: WorkerId, error: &Error) {
        for buffer in self.live.values_mut() {
            let was_there = buffer.placement.workers.binary_search(&worker).is_ok();
            if was_there && buffer.lost.iter().all(|(lost, _)| *lost != worker) {
                buffer.lost.push((worker, error.clone()));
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
        let mut visit = |id, device: Option<DeviceId>| {
            let buffer = self.held(id);
            match &buffer.state {
                State::Failed(error) => return Err(error.clone()),
                State::Pending(op) if producers.last() != Some(op) => producers.push(*op),
                _ => {}
            }
            let hit = |worker| device.is_none_or(|device| map.worker(device) == Some(worker));
            let loss = buffer.lost.iter().find(|(worker, _)| hit(*worker));
            loss.map_or(Ok(()), |(_, error)| Err(error.clone()))
        };
        match shards {
            Shards::Whole(id) => visit(*id, None),
            Shards::Picked(picks) => picks.iter().try_for_each(|p| visit(p.buffer, Some(p.device))),
        }
    }

    pub fn hold(&mut self, shards: &Shards) {
        match shards {
            Shards::Whole(id) => self.held_mut(*id).whole_holds += 1,
            Shards::Picked(picks) => {
                for pick in picks.iter() {
                    *self.held_mut(pick.buffer).shard_holds.entry(pick.device).or_default() += 1;
                }
            }
        }
    }

    pub fn release(&mut self, shards: &Shards) {
        match shards {
            Shards::Whole(id) => {
                self.held_mut(*id).whole_holds -= 1;
                self.collect(*id, None);
            }
            Shards::Picked(picks) => {
                for pick in picks.iter() {
                    let holds = &mut self.held_mut(pick.buffer).shard_holds;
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
        let buffer = self.held(id);
        if buffer.whole_holds > 0 {
            return;
        }
        let (workers, placed) = (buffer.placement.workers.clone(), buffer.placed);
        if buffer.shard_holds.is_empty() {
            self.live.remove(&id);
            self.freed.extend(placed.then_some((workers, id)));
        } else if placed {
            let unheld: Vec<DeviceId> = match shard {
                Some(device) => vec![device],
                None => {
                    let devices = buffer.placement.devices.iter().copied();
                    devices.filter(|device| !buffer.shard_holds.contains_key(device)).collect()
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
