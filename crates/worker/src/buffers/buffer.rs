//! A worker's share of one buffer, from before it has a value until nobody holds it.
//!
//! A value lives in an engine, in plain bytes, or both. Uploads and transfers make bytes, which the
//! engine adopts at their first launch; when the epoch changes, values leave the old engine as bytes.
//! An engine with memory of its own takes them at once and then holds the value alone, and its
//! readers get copies.
//!
//! XLA never overwrites memory that it has adopted, so bytes that are donated move into its own.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_array::{DeviceId, MemoryKind, ShardSpec};
use byway_protocol::{Error, Result, ShardLayout};
use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::Notify;

use crate::buffers::budget::MemoryBudget;
use crate::buffers::host_copies::HostCopy;
use crate::{Engine, EngineObject};

/// Read by a thread that holds buffers only to give them their values. A launch that sees a value at
/// once waits for it, rather than take that thread for a reader and copy a donated argument.
pub static SETTLING: RwLock<()> = RwLock::new(());

/// How an op has ended, once that has been reported.
pub type Ending = Arc<OnceLock<Result<()>>>;

pub struct Buffer {
    /// The devices of its shards on this worker, in the buffer's order.
    pub devices: Arc<[DeviceId]>,
    pub port: Arc<ShardLayout>,
    state: Mutex<State>,
    changed: Condvar,
    settled: Notify,
    /// Has a clone in all bytes that are the engine's own memory. XLA does not know those readers.
    pin: Arc<()>,
    /// The copies of its shards that are being read, which other readers share.
    copies: Mutex<Vec<(usize, Weak<Bytes>)>>,
    /// The copies to the host that have been asked for, and may not have been made.
    host_copies: Mutex<Vec<Weak<HostCopy>>>,
    /// What is to be done once it can be read, or has failed.
    on_settled: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
    /// If it is a copy of a device's shard, for how long making it may have held up a launch.
    delay: OnceLock<Duration>,
    budget: Arc<MemoryBudget>,
    /// What each shard counts for.
    cost: u64,
    charged: AtomicBool,
    /// Whether a snapshot has its memory, or will.
    is_kept: AtomicBool,
}

enum State {
    Pending,
    /// Its launch or copy has started: later ones may take it, but it cannot be read yet.
    Running(Resident, Ending),
    Ready {
        resident: Option<Resident>,
        bytes: Option<Vec<Bytes>>,
        /// The engine's [view](Engine::view) of it.
        view: Option<Bytes>,
        /// Set if the memory of `bytes` was made for this buffer alone.
        exclusive: Option<Exclusive>,
    },
    Failed(Error),
}

/// The same bytes once more, and a token that lives as long as any clone of the others.
#[derive(Clone)]
struct Exclusive {
    shards: Vec<Bytes>,
    readers: Weak<()>,
}

impl State {
    fn ready(resident: Option<Resident>, bytes: Option<Vec<Bytes>>) -> Self {
        Self::Ready { resident, bytes, view: None, exclusive: None }
    }

    fn is_settled(&self) -> bool {
        matches!(self, Self::Ready { .. } | Self::Failed(_))
    }
}

#[derive(Clone)]
pub struct Resident {
    pub engine: Arc<dyn Engine>,
    pub array: EngineObject,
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

impl Buffer {
    pub fn new(
        devices: Arc<[DeviceId]>,
        port: Arc<ShardLayout>,
        budget: Arc<MemoryBudget>,
    ) -> Arc<Self> {
        Self::with_pin(devices, port, budget, Arc::new(()))
    }

    /// An empty buffer for some of this one's shards, to be filled by [`narrow_into`](Self::narrow_into).
    pub fn subset(&self, devices: Arc<[DeviceId]>) -> Arc<Self> {
        Self::with_pin(devices, self.port.clone(), self.budget.clone(), self.pin.clone())
    }

    /// An empty buffer in host memory, for a copy of one of this one's shards.
    pub fn on_host(&self, shard: usize) -> Arc<Self> {
        let spec = ShardSpec { memory: MemoryKind::UnpinnedHost, ..self.port.spec.clone() };
        let port = Arc::new(ShardLayout { spec, layout: None });
        Self::new(Arc::new([self.devices[shard]]), port, self.budget.clone())
    }

    fn with_pin(
        devices: Arc<[DeviceId]>,
        port: Arc<ShardLayout>,
        budget: Arc<MemoryBudget>,
        pin: Arc<()>,
    ) -> Arc<Self> {
        let (state, changed, settled) = (Mutex::new(State::Pending), Condvar::new(), Notify::new());
        let ((copies, host_copies, charged), cost) = (Default::default(), budget.cost(&port.spec));
        Arc::new(Self {
            devices,
            port,
            state,
            changed,
            settled,
            pin,
            copies,
            host_copies,
            on_settled: Mutex::default(),
            delay: OnceLock::new(),
            budget,
            cost,
            charged,
            is_kept: false.into(),
        })
    }

    /// The size of all its shards.
    pub fn bytes(&self) -> u64 {
        (self.port.spec.bytes() as u64).saturating_mul(self.devices.len() as u64)
    }

    /// What it takes of the budget.
    pub fn cost(&self) -> u64 {
        self.cost.saturating_mul(self.devices.len() as u64)
    }

    /// Whether it belongs in memory that is a device's own.
    pub fn is_on_device(&self) -> bool {
        self.budget.has_own_memory && self.port.spec.memory == MemoryKind::Device
    }

    /// Whether it has its value as plain bytes.
    pub fn has_bytes(&self) -> bool {
        matches!(*self.state.lock(), State::Ready { bytes: Some(_), .. })
    }

    pub fn is_ready(&self) -> bool {
        matches!(*self.state.lock(), State::Ready { .. })
    }

    /// Counts it against the budget from now until it is dropped.
    pub fn charge(&self) {
        if !self.charged.swap(true, Relaxed) {
            self.budget.add(&self.devices, self.cost);
        }
    }

    /// Whether it has more holders than the caller's `own`, or someone reads the memory that a launch
    /// would overwrite if it were donated.
    pub fn is_shared(self: &Arc<Self>, own: usize) -> bool {
        // A reader pins the memory and then lets go of the buffer. In the other order, both looks
        // could miss it.
        let has_holders = Arc::strong_count(self) > own;
        fence(Acquire);
        has_holders || Arc::strong_count(&self.pin) > 1 && !self.has_bytes()
    }

    pub fn mark_kept(&self) {
        self.is_kept.store(true, Relaxed);
    }

    pub fn is_kept(&self) -> bool {
        self.is_kept.load(Relaxed)
    }

    pub fn expect_host_copy(&self, copy: &Arc<HostCopy>) {
        let mut copies = self.host_copies.lock();
        copies.retain(|copy| copy.strong_count() > 0);
        copies.push(Arc::downgrade(copy));
    }

    pub fn expects_host_copy(&self) -> bool {
        self.host_copies.lock().iter().any(|copy| copy.strong_count() > 0)
    }

    /// The copies to the host that may still hold it. The caller sees to it that they let go.
    pub fn take_host_copies(&self) -> impl Iterator<Item = Arc<HostCopy>> {
        std::mem::take(&mut *self.host_copies.lock()).into_iter().filter_map(|copy| copy.upgrade())
    }

    /// Calls `action`, which must not block, as soon as it can be read or has failed.
    pub fn when_settled(&self, action: impl FnOnce() + Send + 'static) {
        let state = self.state.lock();
        if !state.is_settled() {
            return self.on_settled.lock().push(Box::new(action));
        }
        drop(state);
        action();
    }

    pub fn start(&self, resident: Resident, ending: Ending) {
        self.set(State::Running(resident, ending));
    }

    /// Takes the result of a launch that has ended, and notes where its bytes are.
    pub fn finish(&self, resident: Resident) {
        let view = self.view(&resident);
        self.set(State::Ready { resident: Some(resident), bytes: None, view, exclusive: None });
    }

    /// Gives it one dense, row-major shard for each device.
    pub fn fill(&self, shards: Vec<Bytes>) {
        self.set(State::ready(None, Some(shards)));
    }

    /// Fills a buffer that was made by [`on_host`](Self::on_host).
    pub fn fill_from_device(&self, shard: Bytes, delay: Duration) {
        self.delay.get_or_init(|| delay);
        self.fill(vec![shard]);
    }

    pub fn delay(&self) -> Duration {
        self.delay.get().copied().unwrap_or_default()
    }

    /// Like [`fill`](Self::fill), for memory that nothing else refers to. Replicas may share it.
    pub fn fill_exclusive(&self, shards: Vec<Bytes>) {
        let token = Arc::new(());
        let track =
            |bytes: &Bytes| Bytes::from_owner(Pinned { bytes: bytes.clone(), _pin: token.clone() });
        let bytes = Some(shards.iter().map(track).collect());
        let exclusive = Some(Exclusive { shards, readers: Arc::downgrade(&token) });
        self.set(State::Ready { resident: None, bytes, view: None, exclusive });
    }

    /// Like [`fill`](Self::fill), for shards that an engine with memory of its own is importing.
    pub fn fill_imported(&self, resident: Resident, shards: Vec<Bytes>) {
        self.set(State::ready(Some(resident), Some(shards)));
    }

    /// Leaves its value to the engine that has imported it.
    pub fn forget_bytes(&self) {
        self.update(|state| match state {
            State::Ready { resident: Some(resident), .. } => {
                Some(State::ready(Some(resident.clone()), None))
            }
            _ => None,
        });
    }

    /// Ends a launch's result, or fails any slot that has no value yet.
    pub fn settle(&self, error: Option<&Error>) {
        self.update(|state| match (state, error) {
            (State::Pending | State::Running(..), Some(error)) => {
                Some(State::Failed(error.clone()))
            }
            (State::Running(resident, _), None) => Some(State::ready(Some(resident.clone()), None)),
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
                State::Pending | State::Running(..) => {}
            }
            settled.await;
        }
    }

    /// Blocks until a launch can take it, or with `finished` until it can be read. Returns the end
    /// of the op that is still making it.
    pub fn wait(&self, finished: bool) -> Result<Option<Ending>> {
        let mut state = self.state.lock();
        loop {
            match &*state {
                State::Running(_, ending) if !finished => return Ok(Some(ending.clone())),
                State::Ready { .. } => return Ok(None),
                State::Failed(error) => return Err(error.clone()),
                State::Pending | State::Running(..) => self.changed.wait(&mut state),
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
            _ => unreachable!("a ready buffer keeps its value"),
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

    /// Like [`read`](Self::read), but cheaper, for a ready buffer and bytes that are soon dropped.
    pub fn glance(&self, shard: usize) -> Result<Bytes> {
        let look = || Some(self.pinned(self.view(&self.resident()?)?));
        self.try_glance(shard).or_else(look).map_or_else(|| self.read(shard), Ok)
    }

    /// Its value as an array of this engine, in the layout of its own port. Blocks.
    pub fn array(&self, engine: &Arc<dyn Engine>) -> Result<EngineObject> {
        if let Some(resident) = self.resident().filter(|held| Arc::ptr_eq(&held.engine, engine)) {
            return Ok(resident.array);
        }
        let bytes = self.read_all()?;
        let array = engine.import(&self.port, &self.by_device(&bytes))?;
        let resident = Some(Resident { engine: engine.clone(), array: array.clone() });
        // An array that was rearranged for a layout cannot be exported again.
        let is_moved = engine.own_memory().is_some() && self.port.layout.is_none();
        self.update(|state| match state {
            State::Ready { exclusive, .. } if !is_moved => {
                let exclusive = exclusive.clone();
                Some(State::Ready { resident, bytes: Some(bytes), view: None, exclusive })
            }
            _ => Some(State::ready(resident, None)),
        });
        Ok(array)
    }

    /// Like [`array`](Self::array), for a launch that alone holds it and will overwrite it. `drain`
    /// waits for earlier launches, and frees what they held. If the snapshot that kept it has been
    /// dropped, `eviction` is how long its tasks get to let go. Blocks.
    pub fn donate(
        &self,
        engine: &Arc<dyn Engine>,
        drain: &dyn Fn(),
        eviction: Option<Instant>,
    ) -> Result<EngineObject> {
        let (shards, readers) = match &*self.state.lock() {
            State::Ready { exclusive: Some(Exclusive { shards, readers }), .. }
                if !self.is_kept() || eviction.is_some() =>
            {
                (Some(shards.clone()), Some(readers.clone()))
            }
            State::Ready { bytes, .. } => (bytes.clone(), None),
            _ => (None, None),
        };
        let Some(shards) = shards.filter(|_| engine.own_memory().is_none()) else {
            return self.array(engine);
        };
        let was_lent = self.resident().is_some();
        self.update(|_| Some(State::ready(None, Some(shards.clone()))));
        let is_unread = readers.map(|readers| {
            move || {
                // XLA lets go of an argument a moment after its launch has ended.
                for pause in (0..5).filter(|_| was_lent && readers.strong_count() > 0) {
                    std::thread::sleep(Duration::from_millis(pause * pause));
                    drain();
                }
                while readers.strong_count() > 0 && eviction.is_some_and(|end| Instant::now() < end)
                {
                    std::thread::sleep(Duration::from_millis(5));
                    drain();
                }
                readers.strong_count() == 0
            }
        });
        let is_unread = is_unread.as_ref().map(|is_unread| is_unread as _);
        let array = engine.import_writable(&self.port, &self.by_device(&shards), is_unread)?;
        let resident = Some(Resident { engine: engine.clone(), array: array.clone() });
        self.update(|_| Some(State::ready(resident, self.port.layout.as_ref().map(|_| shards))));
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

    /// Fills a [`subset`](Self::subset) of this ready buffer, without a copy. Blocks.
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

    pub fn by_device(&self, shards: &[Bytes]) -> Vec<(DeviceId, Bytes)> {
        self.devices.iter().copied().zip(shards.iter().cloned()).collect()
    }

    fn read_all(&self) -> Result<Vec<Bytes>> {
        (0..self.devices.len()).map(|shard| self.read(shard)).collect()
    }

    pub fn resident(&self) -> Option<Resident> {
        match &*self.state.lock() {
            State::Running(resident, _) => Some(resident.clone()),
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
        let due = state.is_settled().then(|| std::mem::take(&mut *self.on_settled.lock()));
        drop(state);
        drop(old);
        self.changed.notify_all();
        self.settled.notify_waiters();
        due.into_iter().flatten().for_each(|action| action());
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if *self.charged.get_mut() {
            self.budget.subtract(&self.devices, self.cost);
        }
    }
}

#[cfg(test)]
mod tests {
    use byway_array::{DType, Shape};
    use byway_transport::Outbox;

    use super::*;
    use crate::buffers::shares::Shares;

    /// Two threads race, so a fault shows only if they run side by side.
    #[tokio::test]
    async fn a_buffer_stays_shared_while_a_reader_trades_its_hold_for_a_pin() {
        let shares = Shares::new(0, Outbox::new(tokio::io::sink()));
        let budget = Arc::new(MemoryBudget::new(0..1, u64::MAX, None, shares));
        let shape = Shape::new(vec![1]).unwrap();
        let spec = ShardSpec { dtype: DType::U8, shape, memory: MemoryKind::Device };
        let port = Arc::new(ShardLayout { spec, layout: None });
        let new = |_| Buffer::new(Arc::new([]), port.clone(), budget.clone());
        for _ in 0..500 {
            let buffers = Vec::from_iter((0..500).map(new));
            let holds = buffers.clone();
            let reader = std::thread::spawn(move || {
                Vec::from_iter(holds.into_iter().map(|buffer| {
                    (0..20).for_each(|_| std::hint::spin_loop());
                    buffer.pinned(Bytes::new())
                }))
            });
            for buffer in &buffers {
                while Arc::strong_count(buffer) > 1 {
                    assert!(buffer.is_shared(1));
                }
            }
            reader.join().unwrap();
        }
    }
}
