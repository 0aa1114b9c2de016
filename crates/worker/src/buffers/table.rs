//! The worker's buffers by id. A command takes hold of its buffers when it arrives, so a later `Free`
//! cannot take them away from it.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{DeviceId, ShardSpec};
use byway_protocol::{BufferId, Error, Result, ShardLayout, Shards};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::blocking;
use crate::buffers::budget::MemoryBudget;
use crate::buffers::buffer::Buffer;

pub struct Table {
    buffers: Mutex<FxHashMap<BufferId, Arc<Buffer>>>,
    pub budget: Arc<MemoryBudget>,
}

/// This worker's shards of one array. There may be none.
#[derive(Clone)]
pub struct Input(pub(crate) Picks);

#[derive(Clone)]
pub enum Picks {
    Whole(Arc<Buffer>),
    Some(Vec<(Arc<Buffer>, usize)>),
}

impl Table {
    pub fn new(budget: MemoryBudget) -> Self {
        Self { buffers: Mutex::default(), budget: Arc::new(budget) }
    }

    /// Those of the devices that are on this worker.
    pub fn local(&self, devices: &[DeviceId]) -> Arc<[DeviceId]> {
        devices.iter().copied().filter(|&device| self.budget.is_local(device)).collect()
    }

    /// Adds an empty buffer. A buffer without shards here gets one that is not kept.
    pub fn create(
        &self,
        id: BufferId,
        devices: Arc<[DeviceId]>,
        port: Arc<ShardLayout>,
    ) -> Arc<Buffer> {
        let buffer = Buffer::new(devices, port, self.budget.clone());
        if !buffer.devices.is_empty() {
            self.buffers.lock().insert(id, buffer.clone());
        }
        buffer
    }

    pub fn input(&self, shards: &Shards) -> Result<Input> {
        let buffers = self.buffers.lock();
        let picks = match shards {
            Shards::Whole(id) => {
                return Ok(Input(
                    buffers.get(id).cloned().map_or(Picks::Some(Vec::new()), Picks::Whole),
                ));
            }
            Shards::Picked(picks) => picks.iter().filter(|pick| self.budget.is_local(pick.device)),
        };
        let find = |pick: &byway_protocol::ShardRef| {
            let buffer = buffers.get(&pick.buffer)?;
            Some((buffer.clone(), buffer.devices.iter().position(|&device| device == pick.device)?))
        };
        let picks: Vec<_> = picks.map(find).collect::<Option<_>>().ok_or_else(missing)?;
        let is_all_of = |buffer: &Arc<Buffer>| {
            let in_order =
                |(n, pick): (usize, &(_, usize))| Arc::ptr_eq(&pick.0, buffer) && pick.1 == n;
            picks.len() == buffer.devices.len() && picks.iter().enumerate().all(in_order)
        };
        Ok(Input(match picks.first() {
            Some((buffer, _)) if is_all_of(buffer) => Picks::Whole(buffer.clone()),
            _ => Picks::Some(picks),
        }))
    }

    pub fn free(&self, ids: &[BufferId]) {
        let mut buffers = self.buffers.lock();
        ids.iter().for_each(|id| drop(buffers.remove(id)));
    }

    /// Replaces a buffer by one without these shards. Ops that hold the old one keep it.
    pub fn trim(&self, id: BufferId, gone: &[DeviceId]) {
        let mut buffers = self.buffers.lock();
        let Some(old) = buffers.get(&id).cloned() else { return };
        let kept: Arc<[_]> = old.devices.iter().copied().filter(|d| !gone.contains(d)).collect();
        if kept.is_empty() {
            buffers.remove(&id);
        } else if kept.len() < old.devices.len() {
            let new = old.subset(kept);
            buffers.insert(id, new.clone());
            tokio::spawn(async move {
                let subset = new.clone();
                let narrowed = match old.ready().await {
                    Ok(()) => blocking(move || old.narrow_into(&subset)).await,
                    failure => failure,
                };
                new.settle(narrowed.err().as_ref());
            });
        }
    }

    pub fn all(&self) -> Vec<Arc<Buffer>> {
        self.buffers.lock().values().cloned().collect()
    }
}

impl Input {
    /// The devices of the shards, in the array's order.
    pub fn devices(&self) -> Vec<DeviceId> {
        self.shards().map(|(buffer, shard)| buffer.devices[shard]).collect()
    }

    /// The type of the shard on this device.
    pub fn spec(&self, device: DeviceId) -> Result<&ShardSpec> {
        Ok(&self.find(device)?.0.port.spec)
    }

    /// Waits until all shards can be read, or gives the error that they hold. Safe to cancel.
    pub async fn ready(&self) -> Result<()> {
        for (buffer, _) in self.shards() {
            buffer.ready().await?;
        }
        Ok(())
    }

    /// The dense, row-major bytes of the shard on this device, without a copy where the device's
    /// memory is the host's. They never change, whatever is donated. Blocks.
    pub fn read_blocking(&self, device: DeviceId) -> Result<Bytes> {
        let (buffer, shard) = self.find(device)?;
        buffer.read(shard)
    }

    /// Like [`read_blocking`](Self::read_blocking), but cheaper, for bytes that end with their task.
    pub(crate) fn glance(&self, device: DeviceId) -> Result<Bytes> {
        let (buffer, shard) = self.find(device)?;
        buffer.glance(shard)
    }

    /// What [`glance`](Self::glance) gives, if that needs no call into the engine.
    pub(crate) fn try_glance(&self, device: DeviceId) -> Option<Bytes> {
        self.find(device).ok().and_then(|(buffer, shard)| buffer.try_glance(shard))
    }

    /// Like [`read_blocking`](Self::read_blocking), for the network thread. Safe to cancel.
    pub async fn read(&self, device: DeviceId) -> Result<Bytes> {
        let (buffer, shard) = self.find(device)?;
        buffer.ready().await?;
        let buffer = buffer.clone();
        match buffer.try_read(shard) {
            Some(bytes) => Ok(bytes),
            None => blocking(move || buffer.read(shard)).await,
        }
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = (&Arc<Buffer>, usize)> {
        let (whole, picks) = match &self.0 {
            Picks::Whole(buffer) => (Some(buffer), &[][..]),
            Picks::Some(picks) => (None, &picks[..]),
        };
        let all = whole
            .into_iter()
            .flat_map(|buffer| (0..buffer.devices.len()).map(move |n| (buffer, n)));
        all.chain(picks.iter().map(|(buffer, shard)| (buffer, *shard)))
    }

    pub(crate) fn find(&self, device: DeviceId) -> Result<(&Arc<Buffer>, usize)> {
        self.shards().find(|(buffer, shard)| buffer.devices[*shard] == device).ok_or_else(missing)
    }
}

pub fn missing() -> Error {
    Error::new(
        byway_protocol::Code::FailedPrecondition,
        "a shard is not on the worker that needs it",
    )
}
