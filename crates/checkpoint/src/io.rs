//! One operation's use of storage: its threads, its counters and its end.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use byway_protocol::{Code, Error, Result};
use parking_lot::Mutex;

/// Counts the bytes of one save or restore on one worker, and lets it be stopped.
#[derive(Default)]
pub struct Io {
    requested: AtomicU64,
    raw: AtomicU64,
    zstd: Mutex<Option<i32>>,
    stopped: AtomicBool,
}

impl Io {
    /// The array bytes that were asked for.
    pub fn requested_bytes(&self) -> u64 {
        self.requested.load(Relaxed)
    }

    /// The bytes that moved to or from storage.
    pub fn raw_bytes(&self) -> u64 {
        self.raw.load(Relaxed)
    }

    /// The level of zstd, if any array was compressed.
    pub fn zstd(&self) -> Option<i32> {
        *self.zstd.lock()
    }

    /// Makes all its threads fail at their next access to storage.
    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.stopped.load(Relaxed) {
            true => Err(Error::new(Code::Cancelled, "the operation was stopped")),
            false => Ok(()),
        }
    }

    pub(crate) fn request(&self, bytes: usize) {
        self.requested.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn compressed(&self, zstd: Option<i32>) {
        if zstd.is_some() {
            *self.zstd.lock() = zstd;
        }
    }

    pub(crate) fn moved(&self, bytes: usize) {
        self.raw.fetch_add(bytes as u64, Relaxed);
    }

    /// Runs `work` on up to `threads` threads that share the jobs. The first error stops them all.
    pub(crate) fn share<J: Send>(
        &self,
        threads: usize,
        jobs: Vec<J>,
        work: impl Fn(&mut dyn Iterator<Item = J>) -> Result<()> + Sync,
    ) -> Result<()> {
        let helpers = threads.min(jobs.len()).saturating_sub(1);
        let (jobs, failure) = (Mutex::new(jobs.into_iter()), Mutex::new(None));
        let run = || {
            let next = || self.check().ok().and_then(|()| jobs.lock().next());
            if let Err(error) = work(&mut std::iter::from_fn(next)) {
                // Where threads share threads, the echo of a stop may come before its cause.
                let mut first = failure.lock();
                if first.as_ref().is_none_or(|first: &Error| first.code == Code::Cancelled) {
                    *first = Some(error);
                }
                drop(first);
                self.stop();
            }
        };
        std::thread::scope(|scope| {
            // Whatever threads the system refuses, this one gets through all the jobs.
            (0..helpers).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, run)));
            run();
        });
        failure.into_inner().map_or_else(|| self.check(), Err)
    }

    /// The results of `work` for all items, in their order.
    pub(crate) fn map<J: Send, T: Send>(
        &self,
        threads: usize,
        items: impl IntoIterator<Item = J>,
        work: impl Fn(J) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let items: Vec<J> = items.into_iter().collect();
        let mut results: Vec<Option<T>> = items.iter().map(|_| None).collect();
        self.share(threads, items.into_iter().zip(&mut results).collect(), |jobs| {
            for (item, result) in jobs {
                *result = Some(work(item)?);
            }
            Ok(())
        })?;
        Ok(results.into_iter().flatten().collect())
    }
}
