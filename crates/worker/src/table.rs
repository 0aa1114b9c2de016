//! The worker's buffers by id. A command takes hold of its slots when it arrives, so a later `Free`
//! cannot take them away from it.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{DeviceId, ShardSpec};
use byway_link::{BufferId, Error, Port, Result, Shards};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::blocking;
use crate::meter::Meter;
use crate::slot::Slot;

pub struct Table {
    slots: Mutex<FxHashMap<BufferId, Arc<Slot>>>,
    pub meter: Arc<Meter>,
}

/// This worker's shards of one array. There may be none.
#[derive(Clone)]
pub struct Input(pub(crate) Picks);

#[derive(Clone)]
pub enum Picks {
    Whole(Arc<Slot>),
    Some(Vec<(Arc<Slot>, usize)>),
}

impl Table {
    pub fn new(meter: Meter) -> Self {
        Self { slots: Mutex::default(), meter: Arc::new(meter) }
    }

    /// Those of the devices that are on this worker.
    pub fn local(&self, devices: &[DeviceId]) -> Arc<[DeviceId]> {
        devices.iter().copied().filter(|&device| self.meter.is_local(device)).collect()
    }

    /// Adds an empty slot. A buffer without shards here gets one that is not kept.
    pub fn create(&self, id: BufferId, devices: Arc<[DeviceId]>, port: Arc<Port>) -> Arc<Slot> {
        let slot = Slot::new(devices, port, self.meter.clone());
        if !slot.devices.is_empty() {
            self.slots.lock().insert(id, slot.clone());
        }
        slot
    }

    pub fn input(&self, shards: &Shards) -> Result<Input> {
        let slots = self.slots.lock();
        let picks = match shards {
            Shards::Whole(id) => {
                return Ok(Input(
                    slots.get(id).cloned().map_or(Picks::Some(Vec::new()), Picks::Whole),
                ));
            }
            Shards::Picked(picks) => picks.iter().filter(|pick| self.meter.is_local(pick.device)),
        };
        let find = |pick: &byway_link::ShardRef| {
            let slot = slots.get(&pick.buffer)?;
            Some((slot.clone(), slot.devices.iter().position(|&device| device == pick.device)?))
        };
        let picks: Vec<_> = picks.map(find).collect::<Option<_>>().ok_or_else(missing)?;
        let is_all_of = |slot: &Arc<Slot>| {
            let in_order =
                |(n, pick): (usize, &(_, usize))| Arc::ptr_eq(&pick.0, slot) && pick.1 == n;
            picks.len() == slot.devices.len() && picks.iter().enumerate().all(in_order)
        };
        Ok(Input(match picks.first() {
            Some((slot, _)) if is_all_of(slot) => Picks::Whole(slot.clone()),
            _ => Picks::Some(picks),
        }))
    }

    pub fn free(&self, ids: &[BufferId]) {
        let mut slots = self.slots.lock();
        ids.iter().for_each(|id| drop(slots.remove(id)));
    }

    /// Replaces a slot by one without these shards. Ops that hold the old one keep it.
    pub fn trim(&self, id: BufferId, gone: &[DeviceId]) {
        let mut slots = self.slots.lock();
        let Some(old) = slots.get(&id).cloned() else { return };
        let kept: Arc<[_]> = old.devices.iter().copied().filter(|d| !gone.contains(d)).collect();
        if kept.is_empty() {
            slots.remove(&id);
        } else if kept.len() < old.devices.len() {
            let new = old.subset(kept);
            slots.insert(id, new.clone());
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

    pub fn all(&self) -> Vec<Arc<Slot>> {
        self.slots.lock().values().cloned().collect()
    }
}

impl Input {
    /// The devices of the shards, in the array's order.
    pub fn devices(&self) -> Vec<DeviceId> {
        self.shards().map(|(slot, shard)| slot.devices[shard]).collect()
    }

    /// The type of the shard on this device.
    pub fn spec(&self, device: DeviceId) -> Result<&ShardSpec> {
        Ok(&self.find(device)?.0.port.spec)
    }

    /// Waits until all shards can be read, or gives the error that they hold. Safe to cancel.
    pub async fn ready(&self) -> Result<()> {
        for (slot, _) in self.shards() {
            slot.ready().await?;
        }
        Ok(())
    }

    /// The dense, row-major bytes of the shard on this device, without a copy where the device's
    /// memory is the host's. They never change, whatever is donated. Blocks.
    pub fn read_blocking(&self, device: DeviceId) -> Result<Bytes> {
        let (slot, shard) = self.find(device)?;
        slot.read(shard)
    }

    /// Like [`read_blocking`](Self::read_blocking), but cheaper, for bytes that end with their task.
    pub(crate) fn glance(&self, device: DeviceId) -> Result<Bytes> {
        let (slot, shard) = self.find(device)?;
        slot.glance(shard)
    }

    /// What [`glance`](Self::glance) gives, if that needs no call into the engine.
    pub(crate) fn try_glance(&self, device: DeviceId) -> Option<Bytes> {
        self.find(device).ok().and_then(|(slot, shard)| slot.try_glance(shard))
    }

    /// Like [`read_blocking`](Self::read_blocking), for the network thread. Safe to cancel.
    pub async fn read(&self, device: DeviceId) -> Result<Bytes> {
        let (slot, shard) = self.find(device)?;
        slot.ready().await?;
        let slot = slot.clone();
        match slot.try_read(shard) {
            Some(bytes) => Ok(bytes),
            None => blocking(move || slot.read(shard)).await,
        }
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = (&Arc<Slot>, usize)> {
        let (whole, picks) = match &self.0 {
            Picks::Whole(slot) => (Some(slot), &[][..]),
            Picks::Some(picks) => (None, &picks[..]),
        };
        let all =
            whole.into_iter().flat_map(|slot| (0..slot.devices.len()).map(move |n| (slot, n)));
        all.chain(picks.iter().map(|(slot, shard)| (slot, *shard)))
    }

    fn find(&self, device: DeviceId) -> Result<(&Arc<Slot>, usize)> {
        self.shards().find(|(slot, shard)| slot.devices[*shard] == device).ok_or_else(missing)
    }
}

pub fn missing() -> Error {
    Error::new(byway_link::Code::FailedPrecondition, "a shard is not on the worker that needs it")
}
