//! Tells whether a collective launch computes or waits for its peers, which XLA does not say.
//!
//! Gloo waits on a condition variable, with XLA's timeout for collectives, which is half an hour.
//! Nothing else in jaxlib does with so long a timeout. So jaxlib's calls of `pthread_cond_timedwait`
//! are led here, as those of `accept` are. Only a thread that is about to sleep pays for this.

use std::sync::Once;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use libc::{c_int, pthread_cond_t, pthread_mutex_t, timespec};
use parking_lot::Mutex;

use super::{abort, imports};

/// A wait with a shorter timeout is not Gloo's.
const LEAST_TIMEOUT: Duration = Duration::from_secs(120);

static WAITS: Mutex<Waits> = Mutex::new(Waits::of(0));

/// The waits that have begun since the newest collective launch did.
#[derive(Clone, Copy)]
pub struct Waits {
    /// Counts launches. A thread that was abandoned with an earlier one may still be waiting.
    launch: u64,
    /// How many go on now.
    pub open: usize,
    /// How many have ended.
    pub ended: u64,
    /// How long those took together.
    pub time: Duration,
}

/// Counts as a wait for a peer until it is dropped.
pub struct Wait(u64, Instant);

impl Waits {
    const fn of(launch: u64) -> Self {
        Self { launch, open: 0, ended: 0, time: Duration::ZERO }
    }

    pub fn begin_launch() {
        let mut waits = WAITS.lock();
        *waits = Self::of(waits.launch + 1);
    }

    pub fn current() -> Self {
        *WAITS.lock()
    }
}

impl Wait {
    pub fn begin() -> Self {
        let mut waits = WAITS.lock();
        waits.open += 1;
        Self(waits.launch, Instant::now())
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        let (time, mut waits) = (self.1.elapsed(), WAITS.lock());
        if waits.launch == self.0 {
            (waits.open, waits.ended) = (waits.open - 1, waits.ended + 1);
            waits.time += time;
        }
    }
}

/// Counts the waits of every Gloo in this process from now on, and lets an abort end them.
pub fn install() {
    static INSTALL: Once = Once::new();
    // SAFETY: the function has the type of `pthread_cond_timedwait`, and keeps its contract.
    INSTALL.call_once(|| unsafe {
        imports::replace("/jaxlib/", c"pthread_cond_timedwait", timed_wait as _);
    });
}

unsafe extern "C" fn timed_wait(
    condition: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
    until: *const timespec,
) -> c_int {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    // SAFETY: the caller has met the conditions of `pthread_cond_timedwait`.
    unsafe {
        let sleep = || libc::pthread_cond_timedwait(condition, mutex, until);
        let timeout = Duration::from_secs((*until).tv_sec as u64).saturating_sub(now);
        if timeout <= LEAST_TIMEOUT {
            return sleep();
        }
        let _wait = Wait::begin();
        abort::wait(condition, timeout, sleep)
    }
}
