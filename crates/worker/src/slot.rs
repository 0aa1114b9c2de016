//! A worker's share of one buffer, from before it has a value until nobody holds it.
//!
//! A value lives in an engine, in plain bytes, or both. Uploads and transfers make bytes, which the
//! engine adopts at their first launch; when the epoch changes, values leave the old engine as bytes.
//! An engine with memory of its own holds a value alone, and its readers get copies.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use byway_array::DeviceId;
use byway_link::{Error, Port, Result};
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use crate::meter::Meter;
use crate::{Engine, Handle};

pub struct Slot {
    /// The devices of its shards on this worker, in the buffer's order.
    pub devices: Arc<[DeviceId]>,
    pub port: Arc<Port>,
    state: Mutex<State>,
    changed: Condvar,
    settled: Notify,
    /// Has a clone in all bytes that are the engine's own memory. XLA does not know those readers.
    pin: Arc<()>,
    /// The copies of its shards that are being read, which other readers share.
    copies: Mutex<Vec<(usize, Weak<Bytes>)>>,
    meter: Arc<Meter>,
    /// What each shard counts for.
    cost: u64,
    charged: AtomicBool,
}

enum State {
    Pending,
    /// Its launch has started: later launches may take it, but it cannot be read yet.
    Running(Resident),
    Ready {
        resident: Option<Resident>,
        bytes: Option<Vec<Bytes>>,
        /// The engine's [view](Engine::view) of it.
        view: Option<Bytes>,
    },
    Failed(Error),
}

impl State {
    fn ready(resident: Option<Resident>, bytes: Option<Vec<Bytes>>) -> Self {
        Self::Ready { resident, bytes, view: None }
    }
}

#[derive(Clone)]
pub struct Resident {
    pub engine: Arc<dyn Engine>,
    pub array: Handle,
}

struct Pinned {
    bytes: Bytes,
    _pin: Arc<()>,
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

struct Copied(Arc<Bytes>);

impl AsRef<[u8]> for Copied {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Slot {
    pub fn new(devices: Arc<[DeviceId]>, port: Arc<Port>, meter: Arc<Meter>) -> Arc<Self> {
        Self::with_pin(devices, port, meter, Arc::new(()))
    }

    /// An empty slot for some of this one's shards, to be filled by [`narrow_into`](Self::narrow_into).
    pub fn subset(&self, devices: Arc<[DeviceId]>) -> Arc<Self> {
        Self::with_pin(devices, self.port.clone(), self.meter.clone(), self.pin.clone())
    }

    fn with_pin(
        devices: Arc<[DeviceId]>,
        port: Arc<Port>,
        meter: Arc<Meter>,
        pin: Arc<()>,
    ) -> Arc<Self> {
        let (state, changed, settled) = (Mutex::new(State::Pending), Condvar::new(), Notify::new());
        let ((copies, charged), cost) = (Default::default(), meter.cost(&port.spec));
        Arc::new(Self { devices, port, state, changed, settled, pin, copies, meter, cost, charged })
    }

    /// The size of all its shards.
    pub fn bytes(&self) -> u64 {
        (self.port.spec.bytes() as u64).saturating_mul(self.devices.len() as u64)
    }

    /// Counts it against the budget from now until it is dropped.
    pub fn charge(&self) {
        if !self.charged.swap(true, Relaxed) {
            self.meter.add(&self.devices, self.cost);
        }
    }

    /// Whether someone reads the engine's memory of it.
    pub fn is_pinned(&self) -> bool {
        Arc::strong_count(&self.pin) > 1
    }

    pub fn start(&self, resident: Resident) {
        self.charge();
        self.update(|state| matches!(state, State::Pending).then_some(State::Running(resident)));
    }

    /// Takes the result of a launch that has ended, and notes where its bytes are.
    pub fn finish(&self, resident: Resident) {
        let view = self.view(&resident);
        self.set(State::Ready { resident: Some(resident), bytes: None, view });
    }

    /// Gives it one dense, row-major shard for each device.
    pub fn fill(&self, shards: Vec<Bytes>) {
        self.set(State::ready(None, Some(shards)));
    }

    /// Ends a launch's result, or fails any slot that has no value yet.
    pub fn settle(&self, error: Option<&Error>) {
        self.update(|state| match (state, error) {
            (State::Pending | State::Running(_), Some(error)) => Some(State::Failed(error.clone())),
            (State::Running(resident), None) => Some(State::ready(Some(resident.clone()), None)),
            _ => None,
        });
    }

    /// Waits until it can be read. Safe to cancel.
    pub async fn ready(&self) -> Result<()> {
        loop {
            let settled = self.settled.notified();
            match &*self.state.lock() {
                State::Ready { .. } => return Ok(()),
                State::Failed(error) => return Err(error.clone()),
                State::Pending | State::Running(_) => {}
            }
            settled.await;
        }
    }

    /// Blocks until a launch can take it, or with `finished` until it can be read.
    pub fn wait(&self, finished: bool) -> Result<()> {
        let mut state = self.state.lock();
        loop {
            match &*state {
                State::Running(_) if !finished => return Ok(()),
                State::Ready { .. } => return Ok(()),
                State::Failed(error) => return Err(error.clone()),
                State::Pending | State::Running(_) => self.changed.wait(&mut state),
            }
        }
    }

    /// One shard, if it can be had without the engine.
    pub fn try_read(&self, shard: usize) -> Option<Bytes> {
        match &*self.state.lock() {
            State::Ready { bytes: Some(shards), .. } => Some(shards[shard].clone()),
            _ => None,
        }
    }

    /// One shard as dense, row-major bytes. Blocks.
    pub fn read(&self, shard: usize) -> Result<Bytes> {
        self.wait(true)?;
        let resident = match &*self.state.lock() {
            State::Ready { bytes: Some(shards), .. } => return Ok(shards[shard].clone()),
            State::Ready { resident: Some(resident), .. } => resident.clone(),
            _ => unreachable!("a ready slot keeps its value"),
        };
        if resident.engine.own_memory().is_some() {
            return self.copy_out(&resident, shard).map(|copy| Bytes::from_owner(Copied(copy)));
        }
        let _pin = self.pin.clone();
        let bytes = resident.engine.export(&self.port, &resident.array, shard)?;
        Ok(Bytes::from_owner(Pinned { bytes, _pin }))
    }

    /// Like [`try_read`](Self::try_read), for bytes that are soon dropped.
    pub fn try_glance(&self, shard: usize) -> Option<Bytes> {
        match &*self.state.lock() {
            State::Ready { bytes: Some(shards), .. } => Some(shards[shard].clone()),
            State::Ready { view: Some(view), .. } => Some(self.pinned(view.clone())),
            _ => None,
        }
    }

    /// Like [`read`](Self::read), but cheaper, for a ready slot and bytes that are soon dropped.
    pub fn glance(&self, shard: usize) -> Result<Bytes> {
        let look = || Some(self.pinned(self.view(&self.resident()?)?));
        self.try_glance(shard).or_else(look).map_or_else(|| self.read(shard), Ok)
    }

    /// Its value as an array of this engine, in the layout of its own port. Blocks.
    pub fn array(&self, engine: &Arc<dyn Engine>) -> Result<Handle> {
        if let Some(resident) = self.resident().filter(|held| Arc::ptr_eq(&held.engine, engine)) {
            return Ok(resident.array);
        }
        let bytes = self.read_all()?;
        let shards: Vec<_> = self.devices.iter().copied().zip(bytes.iter().cloned()).collect();
        let array = engine.import(&self.port, &shards)?;
        let resident = Some(Resident { engine: engine.clone(), array: array.clone() });
        // An array that was rearranged for a layout cannot be exported again.
        let is_moved = engine.own_memory().is_some() && self.port.layout.is_none();
        self.update(|_| Some(State::ready(resident, (!is_moved).then_some(bytes))));
        Ok(array)
    }

    /// Lets go of the engine that holds its value, which stays. Blocks.
    pub fn evacuate(&self) {
        if self.resident().is_some()
            && let Ok(bytes) = self.read_all()
        {
            self.update(|_| Some(State::ready(None, Some(bytes))));
        }
    }

    /// Fills a [`subset`](Self::subset) of this ready slot, without a copy. Blocks.
    pub fn narrow_into(&self, subset: &Self) -> Result<()> {
        let position = |device| self.devices.iter().position(|own| own == device);
        let shards: Vec<usize> = subset.devices.iter().filter_map(position).collect();
        match (self.try_read(0), self.resident()) {
            (None, Some(Resident { engine, array })) => {
                let picks: Vec<_> = shards.iter().map(|&shard| (array.clone(), shard)).collect();
                let array = engine.assemble(&self.port.spec, &picks)?;
                subset.set(State::ready(Some(Resident { engine, array }), None));
            }
            _ => subset.fill(shards.iter().map(|&shard| self.read(shard)).collect::<Result<_>>()?),
        }
        Ok(())
    }

    fn view(&self, resident: &Resident) -> Option<Bytes> {
        (self.devices.len() == 1).then(|| resident.engine.view(&self.port, &resident.array))?
    }

    fn pinned(&self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Pinned { bytes, _pin: self.pin.clone() })
    }

    fn copy_out(&self, resident: &Resident, shard: usize) -> Result<Arc<Bytes>> {
        let mut copies = self.copies.lock();
        if let Some(copy) = copies.iter().find_map(|c| (c.0 == shard).then(|| c.1.upgrade())?) {
            return Ok(copy);
        }
        let copy = Arc::new(resident.engine.export(&self.port, &resident.array, shard)?);
        copies.retain(|(_, copy)| copy.strong_count() > 0);
        copies.push((shard, Arc::downgrade(&copy)));
        Ok(copy)
    }

    fn read_all(&self) -> Result<Vec<Bytes>> {
        (0..self.devices.len()).map(|shard| self.read(shard)).collect()
    }

    fn resident(&self) -> Option<Resident> {
        match &*self.state.lock() {
            State::Running(resident) => Some(resident.clone()),
            State::Ready { resident, .. } => resident.clone(),
            State::Pending | State::Failed(_) => None,
        }
    }

    fn set(&self, value: State) {
        self.charge();
        self.update(|state| matches!(state, State::Pending).then_some(value));
    }

    fn update(&self, next: impl FnOnce(&State) -> Option<State>) {
        let mut state = self.state.lock();
        let Some(next) = next(&state) else { return };
        // The old value is dropped without the lock, since that may call the engine.
        let old = std::mem::replace(&mut *state, next);
        drop(state);
        drop(old);
        self.changed.notify_all();
        self.settled.notify_waiters();
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if *self.charged.get_mut() {
            self.meter.subtract(&self.devices, self.cost);
        }
    }
}
