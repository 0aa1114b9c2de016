//! The worker's engine, which is replaced when the epoch rises.
//!
//! Gloo never repairs a group of devices that has lost a member or been aborted, so a new epoch means
//! a new engine with an empty rendezvous store. Values and programs move over to it.
//! An engine that reserves its devices' memory stays, and is told of the epoch by its store.

use std::sync::Arc;

use byway_protocol::{Epoch, Result};
use parking_lot::Mutex;

use crate::buffers::table::Table;
use crate::engine::rendezvous::Rendezvous;
use crate::launch::programs::Programs;
use crate::{Engine, Platform, Setup};

pub struct Epochs {
    pub platform: Arc<dyn Platform>,
    setup: Setup,
    runtime: tokio::runtime::Handle,
    current: Mutex<Current>,
    /// Held while an engine that is kept moves on.
    renewing: Mutex<()>,
}

struct Current {
    epoch: Epoch,
    engine: Arc<dyn Engine>,
    store: Arc<Rendezvous>,
}

impl Epochs {
    /// Blocks.
    pub fn start(platform: Arc<dyn Platform>, setup: Setup, epoch: Epoch) -> Result<Self> {
        let current = Mutex::new(begin(&platform, &setup, epoch)?);
        let (runtime, renewing) = (tokio::runtime::Handle::current(), Mutex::new(()));
        Ok(Self { platform, setup, runtime, current, renewing })
    }

    pub fn engine(&self) -> Arc<dyn Engine> {
        self.current.lock().engine.clone()
    }

    /// Moves on to `epoch` unless it has been reached. Unless the engine is kept, only the launch
    /// thread may call this, and only while nothing runs. Blocks.
    pub fn reach(&self, epoch: Epoch, table: &Table, programs: &Programs) -> Result<()> {
        let _renewing = self.platform.keeps_engine().then(|| self.renewing.lock());
        if self.current.lock().epoch >= epoch {
            return Ok(());
        }
        if self.platform.keeps_engine() {
            let store = self.current.lock().store.clone();
            store.advance(epoch);
            self.engine().renew()?;
            self.current.lock().epoch = epoch;
            return Ok(());
        }
        let _runtime = self.runtime.enter();
        let next = begin(&self.platform, &self.setup, epoch)?;
        let old = std::mem::replace(&mut *self.current.lock(), next);
        programs.evacuate();
        table.all().iter().for_each(|buffer| buffer.evacuate());
        drop(old);
        release_free_memory();
        tracing::debug!("entered epoch {epoch}");
        Ok(())
    }
}

/// Gives the system the free pages that earlier engines have left in glibc's arenas.
#[allow(unsafe_code)]
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call touches only free memory, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

fn begin(platform: &Arc<dyn Platform>, setup: &Setup, epoch: Epoch) -> Result<Current> {
    let store = Rendezvous::open(epoch, setup.clone(), platform.clone())?;
    let engine = platform.start(&Setup { store: store.target.clone(), ..setup.clone() })?;
    Ok(Current { epoch, engine, store: Arc::new(store) })
}
