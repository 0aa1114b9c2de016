//! Threads that call the engine, each of which takes its work in order.

use std::hash::Hash;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::Platform;

/// It is told when the work before it in its lane ended.
type Work = Box<dyn FnOnce(Instant) + Send>;

/// A thread for each key, which starts with its first work.
pub struct Lanes<K> {
    platform: Arc<dyn Platform>,
    name: &'static str,
    lanes: Mutex<FxHashMap<K, mpsc::Sender<Work>>>,
}

impl<K: Hash + Eq> Lanes<K> {
    pub fn new(platform: Arc<dyn Platform>, name: &'static str) -> Self {
        Self { platform, name, lanes: Mutex::default() }
    }

    /// Queues work, which is given the time since which its lane has been free.
    pub fn push(&self, key: K, work: impl FnOnce(Instant) + Send + 'static) {
        let mut lanes = self.lanes.lock();
        let lane = lanes.entry(key).or_insert_with(|| self.open());
        lane.send(Box::new(work)).expect("a lane never ends");
    }

    fn open(&self) -> mpsc::Sender<Work> {
        let (sender, queue) = mpsc::channel::<Work>();
        let mut free = Instant::now();
        spawn(&self.platform, self.name, move || {
            for work in queue {
                work(free);
                free = Instant::now();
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
