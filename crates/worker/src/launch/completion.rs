//! Waits for launches that run on after they were started. XLA has no completion callback.
//!
//! There is a thread for each device that a launch began with, so that a long program on one device
//! does not hide the end of a short one on another.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use byway_array::DeviceId;
use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

use crate::launch::programs::LoadedProgram;
use crate::reporter::Reporter;
use crate::{Engine, EngineObject, Platform, Uplink};

pub struct Completion {
    platform: Arc<dyn Platform>,
    uplink: Uplink,
    lanes: Mutex<FxHashMap<DeviceId, mpsc::Sender<Watched>>>,
    unfinished: Arc<(Mutex<usize>, Condvar)>,
}

struct Watched {
    reporter: Arc<Reporter>,
    program: Arc<LoadedProgram>,
    engine: Arc<dyn Engine>,
    running: EngineObject,
    began: Instant,
}

impl Completion {
    pub fn new(platform: Arc<dyn Platform>, uplink: Uplink) -> Self {
        Self { platform, uplink, lanes: Mutex::default(), unfinished: Arc::default() }
    }

    /// Answers the reporter when the launch ends.
    pub fn watch(
        &self,
        reporter: Arc<Reporter>,
        program: Arc<LoadedProgram>,
        engine: Arc<dyn Engine>,
        running: EngineObject,
        began: Instant,
    ) {
        *self.unfinished.0.lock() += 1;
        let mut lanes = self.lanes.lock();
        let lane = lanes.entry(program.devices[0]).or_insert_with(|| self.open_lane());
        lane.send(Watched { reporter, program, engine, running, began })
            .expect("a lane never ends");
    }

    /// Blocks until every watched launch has ended.
    pub fn drain(&self) {
        let (count, changed) = &*self.unfinished;
        changed.wait_while(&mut count.lock(), |count| *count > 0);
    }

    fn open_lane(&self) -> mpsc::Sender<Watched> {
        let (sender, watched) = mpsc::channel();
        let (uplink, unfinished) = (self.uplink.clone(), self.unfinished.clone());
        spawn(&self.platform, "complete", move || {
            let mut previous = Instant::now();
            for Watched { reporter, program, engine, running, began } in watched {
                let outcome = engine.wait(&running);
                let began = began.max(std::mem::replace(&mut previous, Instant::now()));
                match outcome {
                    Ok(()) => _ = reporter.succeed(previous - began, &[]),
                    Err(error) => {
                        reporter.fail(uplink.blame(&program.program.signature.name, error))
                    }
                }
                *unfinished.0.lock() -= 1;
                unfinished.1.notify_all();
            }
        });
        sender
    }
}

/// Starts a thread that calls engines. If it panics the process ends, and counts as a lost worker,
/// rather than live on with launches that nobody will answer.
pub fn spawn(platform: &Arc<dyn Platform>, name: &str, body: impl FnOnce() + Send + 'static) {
    // XLA may run a program, and deserializes one, on the calling thread.
    const STACK_BYTES: usize = 16 << 20;
    let platform = platform.clone();
    let guarded = move || {
        let run = std::panic::AssertUnwindSafe(|| platform.host_thread(Box::new(body)));
        if std::panic::catch_unwind(run).is_err() {
            std::process::abort();
        }
    };
    let builder = std::thread::Builder::new().name(format!("byway-{name}")).stack_size(STACK_BYTES);
    builder.spawn(guarded).expect("cannot start a thread");
}
