//! Copies shards off devices that have memory of their own, for tasks that want them on the host.
//!
//! Such a task holds its copies and not the device's shards, however long it takes. A launch that
//! is donated one of those shards first finishes its copy, and then overwrites it in place.

use std::sync::{Arc, Weak};

use byway_array::DeviceId;
use parking_lot::Mutex;

use crate::Platform;
use crate::buffers::buffer::Buffer;
use crate::buffers::table::{Input, Picks};
use crate::engine::lanes::Lanes;

/// A thread for each device, which makes its copies in the order that they were asked for. What a
/// copy waits for was sent earlier, so it never waits for a later one.
pub struct HostCopies {
    platform: Arc<dyn Platform>,
    lanes: Lanes<DeviceId>,
}

/// One shard on its way to the host.
pub struct HostCopy {
    /// With the shard's position. It is let go as soon as the copy is made.
    source: Mutex<Option<(Arc<Buffer>, usize)>>,
    target: Weak<Buffer>,
}

impl HostCopies {
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self { lanes: Lanes::new(platform.clone(), "to-host"), platform }
    }

    /// An input that has only the shards on these devices, and none in a device's own memory.
    pub fn of(&self, input: &Input, is_wanted: impl Fn(DeviceId) -> bool) -> Input {
        let wanted = input.shards().filter(|(buffer, shard)| is_wanted(buffer.devices[*shard]));
        let copy = |(buffer, shard): (&Arc<Buffer>, usize)| {
            if !buffer.is_on_device() {
                return (buffer.clone(), shard);
            }
            let target = buffer.on_host(shard);
            let source = Mutex::new(Some((buffer.clone(), shard)));
            let copy = Arc::new(HostCopy { source, target: Arc::downgrade(&target) });
            buffer.expect_host_copy(&copy);
            let platform = self.platform.clone();
            self.lanes.push(buffer.devices[shard], move |_| {
                copy.finish();
                platform.collect_garbage();
            });
            (target, 0)
        };
        Input(Picks::Some(wanted.map(copy).collect()))
    }
}

impl HostCopy {
    /// Makes the copy, or waits for the thread that is making it. Blocks.
    pub fn finish(&self) {
        let mut source = self.source.lock();
        let (Some((buffer, shard)), Some(target)) = (source.take(), self.target.upgrade()) else {
            return;
        };
        let read = buffer.read(shard);
        drop(buffer);
        match read {
            Ok(bytes) => target.fill(vec![bytes]),
            Err(error) => target.settle(Some(&error)),
        }
    }
}
