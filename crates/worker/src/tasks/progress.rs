//! What a task shows of itself while it runs, so that a long one is not taken for a stuck one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use byway_protocol::{OpId, Phase, Progress};
use parking_lot::Mutex;

type Counter = Box<dyn FnMut() -> u64 + Send>;

/// One task's progress on this worker.
#[derive(Clone, Default)]
pub struct TaskProgress(Arc<Inner>);

#[derive(Default)]
struct Inner {
    has_inputs: AtomicBool,
    peer_waits: AtomicUsize,
    steps: AtomicU64,
    counters: Mutex<Vec<Counter>>,
}

struct PeerWait<'a>(&'a Inner);

impl TaskProgress {
    /// Notes that the task has come further.
    pub fn step(&self) {
        self.0.steps.fetch_add(1, Relaxed);
    }

    /// Has every rise of this number count as a step. It is read on the network thread, and only
    /// while the task takes long.
    pub fn follow(&self, counter: impl FnMut() -> u64 + Send + 'static) {
        self.0.counters.lock().push(Box::new(counter));
    }

    pub(crate) fn follow_io(&self, io: Arc<byway_checkpoint::Io>) {
        self.follow(move || io.raw_bytes() + io.requested_bytes());
    }

    pub(crate) fn note_inputs(&self) {
        self.0.has_inputs.store(true, Relaxed);
    }

    /// Counts the task as waiting for another process until `wait` has ended.
    pub(crate) async fn waiting<T>(&self, wait: impl Future<Output = T>) -> T {
        self.0.peer_waits.fetch_add(1, Relaxed);
        let _wait = PeerWait(&self.0);
        wait.await
    }

    /// Whether anything else still has a clone, as a thread does that outlives its task.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Gives nothing for a task that waits for its inputs.
    pub(crate) fn read(&self, op: OpId) -> Option<Progress> {
        let Inner { has_inputs, peer_waits, steps, counters } = &*self.0;
        let phase = if peer_waits.load(Relaxed) > 0 { Phase::Waiting } else { Phase::Running };
        let counted: u64 = counters.lock().iter_mut().map(|counter| counter()).sum();
        has_inputs.load(Relaxed).then_some(Progress {
            op,
            phase,
            steps: steps.load(Relaxed) + counted,
        })
    }
}

impl Drop for PeerWait<'_> {
    fn drop(&mut self) {
        self.0.peer_waits.fetch_sub(1, Relaxed);
        self.0.steps.fetch_add(1, Relaxed);
    }
}
