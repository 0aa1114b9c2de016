//! Counts the bytes on each device against the worker's budget.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use byway_array::{DeviceId, MemoryKind, ShardSpec};
use byway_protocol::{Code, Error, Result};

use crate::buffers::shares::Shares;

pub struct MemoryBudget {
    first_device: u32,
    used: Box<[AtomicU64]>,
    peaks: Box<[AtomicU64]>,
    /// What has been subtracted since it was last taken.
    released: AtomicU64,
    /// The bytes of all the donated arguments that had to be copied.
    duplicated: AtomicU64,
    pub limit: u64,
    pub has_own_memory: bool,
    /// They take what the arrays leave of the host's memory.
    pub shares: Shares,
}

impl MemoryBudget {
    /// `own_memory` is what the devices hold, unless their memory is the host's.
    pub fn new(
        devices: std::ops::Range<u32>,
        limit: u64,
        own_memory: Option<u64>,
        shares: Shares,
    ) -> Self {
        Self {
            first_device: devices.start,
            peaks: devices.clone().map(|_| 0.into()).collect(),
            used: devices.map(|_| 0.into()).collect(),
            released: 0.into(),
            duplicated: 0.into(),
            limit: limit.min(own_memory.unwrap_or(limit)),
            has_own_memory: own_memory.is_some(),
            shares,
        }
    }

    /// What a shard counts for. One that is offloaded from a device's own memory takes none of it.
    pub fn cost(&self, spec: &ShardSpec) -> u64 {
        if self.has_own_memory && spec.memory != MemoryKind::Device {
            0
        } else {
            spec.bytes() as u64
        }
    }

    pub fn is_local(&self, device: DeviceId) -> bool {
        (device.0.wrapping_sub(self.first_device) as usize) < self.used.len()
    }

    /// Fails if so many more bytes would pass the budget. Shares that stand in their way are dropped.
    pub fn admit(&self, bytes: u64) -> Result<()> {
        let used = self.used();
        if bytes == 0 {
            return Ok(());
        }
        if let Some(room) = self.limit.checked_sub(used.saturating_add(bytes)) {
            if !self.has_own_memory && !self.shares.fit_in(room) {
                self.shares.evict();
            }
            return Ok(());
        }
        let message = format!(
            "out of memory: {bytes} more bytes are needed, and {used} of {} are in use \
             (--memory-per-worker sets the budget)",
            self.limit
        );
        Err(Error::new(Code::ResourceExhausted, message))
    }

    /// Whether each device could take so many more bytes within its equal part of the budget.
    pub fn fits_devices(&self, more: impl Iterator<Item = (DeviceId, usize)>) -> bool {
        let mut used = self.by_device();
        more.for_each(|(device, bytes)| {
            used[(device.0 - self.first_device) as usize] += bytes as u64
        });
        used.iter().all(|&bytes| bytes <= self.limit / used.len() as u64)
    }

    /// Fails unless there is room for so many more bytes of shares.
    pub fn admit_shares(&self, bytes: u64) -> Result<()> {
        let all = match self.has_own_memory {
            true => self.shares.host_limit,
            false => self.limit.saturating_sub(self.used()),
        };
        if bytes == 0 || all.checked_sub(bytes).is_some_and(|room| self.shares.fit_in(room)) {
            return Ok(());
        }
        let message = format!("there is no room for {bytes} more bytes of snapshots");
        Err(Error::new(Code::ResourceExhausted, message))
    }

    pub fn add(&self, devices: &[DeviceId], bytes: u64) {
        devices.iter().for_each(|device| _ = self.counter(*device).fetch_add(bytes, Relaxed));
        self.note_peak(devices, 0);
    }

    /// Notes that each of these devices holds so many bytes beside its shards for a while.
    pub fn note_peak(&self, devices: &[DeviceId], extra: u64) {
        for &device in devices {
            let bytes = self.counter(device).load(Relaxed).saturating_add(extra);
            let peak = &self.peaks[(device.0 - self.first_device) as usize];
            if bytes > peak.load(Relaxed) {
                peak.fetch_max(bytes, Relaxed);
            }
        }
    }

    pub fn peaks(&self) -> Vec<u64> {
        self.peaks.iter().map(|bytes| bytes.load(Relaxed)).collect()
    }

    pub fn subtract(&self, devices: &[DeviceId], bytes: u64) {
        devices.iter().for_each(|device| _ = self.counter(*device).fetch_sub(bytes, Relaxed));
        self.released.fetch_add(bytes.saturating_mul(devices.len() as u64), Relaxed);
    }

    /// Whether at least so many bytes were released since this last said so.
    pub fn take_released(&self, least: u64) -> bool {
        self.released.fetch_update(Relaxed, Relaxed, |bytes| (bytes >= least).then_some(0)).is_ok()
    }

    pub fn count_duplicate(&self, bytes: u64) {
        self.duplicated.fetch_add(bytes, Relaxed);
    }

    pub fn duplicated(&self) -> u64 {
        self.duplicated.load(Relaxed)
    }

    pub fn by_device(&self) -> Vec<u64> {
        self.used.iter().map(|bytes| bytes.load(Relaxed)).collect()
    }

    fn used(&self) -> u64 {
        self.used.iter().map(|bytes| bytes.load(Relaxed)).sum()
    }

    fn counter(&self, device: DeviceId) -> &AtomicU64 {
        &self.used[(device.0 - self.first_device) as usize]
    }
}
