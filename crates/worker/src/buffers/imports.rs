//! Moves what a task has received to devices that have memory of their own, as soon as it is whole.
//!
//! A GPU fills new memory only after the launches that it has queued. One of those may be a
//! collective whose peer waits for these very bytes, so they can be read on the host until the
//! device has them.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use byway_array::{DType, DeviceId};
use byway_protocol::Result;
use tokio::sync::oneshot;

use crate::buffers::buffer::{Buffer, Resident, SETTLING};
use crate::engine::lanes::Lanes;
use crate::{Engine, Platform};

pub struct Imports {
    starts: Lanes<DeviceId>,
    ends: Lanes<DeviceId>,
}

/// A buffer's value, which the engine has begun to take.
pub struct Import {
    buffer: Arc<Buffer>,
    resident: Resident,
    shards: Vec<Bytes>,
}

impl Imports {
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self {
            starts: Lanes::new(platform.clone(), "import"),
            ends: Lanes::new(platform, "imported"),
        }
    }

    /// Gives the engine a buffer's shards, if they belong on its devices. Safe to cancel.
    pub async fn start(
        &self,
        engine: Arc<dyn Engine>,
        buffer: &Arc<Buffer>,
        shards: &[Bytes],
    ) -> Result<Option<Import>> {
        if !buffer.is_on_device() || buffer.bytes() == 0 || buffer.port.spec.dtype == DType::String
        {
            return Ok(None);
        }
        let (port, by_device) = (buffer.port.clone(), buffer.by_device(shards));
        let (sender, started) = oneshot::channel();
        self.starts.push(buffer.devices[0], move |_| {
            if !sender.is_closed() {
                let array = engine.import(&port, &by_device);
                let _ = sender.send(array.map(|array| Resident { engine, array }));
            }
        });
        let resident = started.await.expect("a lane never ends")?;
        Ok(Some(Import { buffer: buffer.clone(), resident, shards: shards.to_vec() }))
    }

    /// Gives the buffer its value, and frees the host's bytes once the devices have theirs.
    pub fn settle(&self, Import { buffer, resident, shards }: Import) {
        buffer.fill_imported(resident, shards);
        let weak = Arc::downgrade(&buffer);
        self.ends.push(buffer.devices[0], move |_| {
            if let Some(Resident { engine, array }) = briefly(&weak, Buffer::resident).flatten()
                && engine.wait_for_array(&array).is_ok()
            {
                briefly(&weak, Buffer::forget_bytes);
            }
        });
    }
}

/// Holds a buffer in such a way that a launch may still overwrite it in place.
fn briefly<T>(buffer: &Weak<Buffer>, action: impl FnOnce(&Buffer) -> T) -> Option<T> {
    let _settling = SETTLING.read();
    buffer.upgrade().map(|buffer| action(&buffer))
}
