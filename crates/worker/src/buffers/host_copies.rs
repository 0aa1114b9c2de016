//! Copies shards off devices that have memory of their own, for tasks that want them on the host.
//!
//! Such a task holds its copies and not the device's shards, however long it takes. A launch that
//! is donated one of those shards overwrites it in place, so its copy must come first. For a large
//! shard the launch waits. Small ones cost more in calls than in bytes, so an engine that queues its
//! work [offloads](Engine::offload) them all in one call, and the launch is queued behind that.

use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_array::DeviceId;
use byway_protocol::{Result, ShardLayout};
use parking_lot::Mutex;

use crate::buffers::buffer::{Buffer, Ending, Resident};
use crate::buffers::table::{Input, Picks};
use crate::engine::lanes::Lanes;
use crate::{Engine, Platform};

/// The largest shard that is offloaded, and the most bytes for one launch. XLA never gives the
/// host's pinned memory back.
const OFFLOADED_BYTES: (usize, u64) = (1 << 20, 256 << 20);

/// A thread for each device. A copy joins its queue only once its source has been made, so one
/// whose source is slow to come holds up no other.
#[derive(Clone)]
pub struct HostCopies {
    platform: Arc<dyn Platform>,
    lanes: Arc<Lanes<DeviceId>>,
}

/// One shard on its way to the host.
pub struct HostCopy {
    /// It is let go as soon as the copy is made.
    source: Mutex<Option<Source>>,
    /// The shard's position in it, and its device.
    shard: (usize, DeviceId),
    target: Weak<Buffer>,
    threads: HostCopies,
}

enum Source {
    Device(Arc<Buffer>),
    Offloaded(Arc<Offloaded>),
}

/// A buffer's value in the host's pinned memory, where it may not have arrived yet.
struct Offloaded {
    resident: Resident,
    port: Arc<ShardLayout>,
    /// The end of the op that was still making the buffer. The engine may not know of its error.
    ending: Option<Ending>,
    /// Its part of the time that the launch thread took.
    delay: Duration,
}

impl HostCopies {
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self { lanes: Arc::new(Lanes::new(platform.clone(), "to-host")), platform }
    }

    /// An input that has only the shards on these devices, and none in a device's own memory.
    pub fn of(&self, input: &Input, is_wanted: impl Fn(DeviceId) -> bool) -> Input {
        let wanted = input.shards().filter(|(buffer, shard)| is_wanted(buffer.devices[*shard]));
        let copy = |(buffer, shard): (&Arc<Buffer>, usize)| {
            if !buffer.is_on_device() {
                return (buffer.clone(), shard);
            }
            let target = buffer.on_host(shard);
            let copy = Arc::new(HostCopy {
                source: Mutex::new(Some(Source::Device(buffer.clone()))),
                shard: (shard, buffer.devices[shard]),
                target: Arc::downgrade(&target),
                threads: self.clone(),
            });
            buffer.expect_host_copy(&copy);
            buffer.when_settled(move || copy.queue());
            (target, 0)
        };
        Input(Picks::Some(wanted.map(copy).collect()))
    }
}

/// Frees a launch's donated arguments of the small copies that are due, without waiting for any
/// device. If the engine refuses, the launch makes them as it does the large ones.
pub fn offload<'a>(engine: &Arc<dyn Engine>, donated: impl Iterator<Item = &'a Input>) {
    let (began, mut room) = (Instant::now(), OFFLOADED_BYTES.1);
    let mut due: Vec<(&Arc<Buffer>, Resident)> = Vec::new();
    for (buffer, _) in donated.flat_map(Input::shards) {
        if buffer.port.spec.bytes() <= OFFLOADED_BYTES.0
            && due.last().is_none_or(|last| !Arc::ptr_eq(last.0, buffer))
            && buffer.expects_host_copy()
            && buffer.port.layout.is_none()
            && !buffer.has_bytes()
            && let Some((resident, left)) = buffer.resident().zip(room.checked_sub(buffer.bytes()))
        {
            room = left;
            due.push((buffer, resident));
        }
    }
    if due.is_empty() {
        return;
    }
    let arrays = Vec::from_iter(due.iter().map(|(_, resident)| resident.array.clone()));
    let arrays = match engine.offload(&arrays) {
        Ok(arrays) => arrays,
        Err(error) => {
            static WARNING: Once = Once::new();
            let warn = || tracing::warn!("launches will wait for copies to the host: {error}");
            return WARNING.call_once(warn);
        }
    };
    let delay = began.elapsed() / due.len() as u32;
    for ((buffer, Resident { engine, .. }), array) in due.into_iter().zip(arrays) {
        let Ok(ending) = buffer.wait(false) else { continue };
        let (resident, port) = (Resident { engine, array }, buffer.port.clone());
        let offloaded = Arc::new(Offloaded { resident, port, ending, delay });
        for copy in buffer.take_host_copies() {
            if let Some(source) = copy.source.lock().as_mut() {
                *source = Source::Offloaded(offloaded.clone());
            }
            copy.queue();
        }
    }
}

impl HostCopy {
    /// Makes the copy, or waits for the thread that is making it. Blocks.
    pub fn finish(&self) {
        let mut source = self.source.lock();
        let (Some(from), Some(target)) = (source.take(), self.target.upgrade()) else { return };
        match from.read(self.shard.0) {
            Ok((bytes, delay)) => target.fill_from_device(bytes, delay),
            Err(error) => target.settle(Some(&error)),
        }
    }

    fn queue(self: Arc<Self>) {
        self.threads.lanes.clone().push(self.shard.1, move |_| {
            self.finish();
            self.threads.platform.collect_garbage();
        });
    }
}

impl Source {
    /// One shard, and for how long it may have held up a launch. Blocks.
    fn read(self, shard: usize) -> Result<(Bytes, Duration)> {
        match self {
            Self::Device(buffer) => {
                buffer.wait(true)?;
                let began = Instant::now();
                Ok((buffer.read(shard)?, began.elapsed()))
            }
            Self::Offloaded(offloaded) => {
                let Offloaded { resident, port, ending, delay } = &*offloaded;
                ending.iter().try_for_each(|ending| ending.wait().clone())?;
                // This waits for the bytes, as the launch does, and takes the engine's lock from it.
                let began = Instant::now();
                let bytes = resident.engine.export(port, &resident.array, shard)?;
                Ok((bytes, *delay + began.elapsed()))
            }
        }
    }
}
