//! Frees the threads that still wait in an aborted Gloo once its sockets have been shut down.
//!
//! When a connection ends, Gloo fails the transfers that have not begun, but forgets one that is
//! under way. Nor does anything tell a thread that waits for a lost peer to connect. Such threads
//! would hold their launch's memory until Gloo's timeouts, so their waits are made to time out now,
//! and Gloo unwinds as it always does after a timeout.
//!
//! First its event loop is halted: jaxlib's calls of `epoll_wait` are led here, and give that loop
//! no more events. Otherwise a peer that connects late would make it call a freed connection.
//!
//! Other Gloos run in the process meanwhile: the next epoch's, and that of colocated Python. So each
//! thread has an [`Owner`], which it passes on through jaxlib's calls of `pthread_create`.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use libc::{c_int, epoll_event, pthread_attr_t, pthread_cond_t, pthread_t};
use parking_lot::{Mutex, MutexGuard};

use super::{backoff, clock, imports};

/// How long the event loop goes on after an abort, to fail most waits in the ordinary way.
const GRACE: Duration = Duration::from_millis(100);

thread_local! {
    static OWNER: RefCell<Option<Owner>> = const { RefCell::new(None) };
    /// If this thread is the event loop of an aborted Gloo, when it is to halt.
    static HALT_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The Gloo that some threads work for.
#[derive(Clone, Default)]
pub struct Owner(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    phase: Phase,
    sleepers: Vec<Sleeper>,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Phase {
    #[default]
    Running,
    /// The thread that waits on this epoll instance has yet to learn of the abort.
    Aborted(RawFd),
    Halting,
    Halted,
}

/// The condition variable of a thread in [`wait`], which is valid while it is listed.
#[derive(Clone, Copy, PartialEq)]
struct Sleeper(*mut pthread_cond_t);

// SAFETY: any thread may signal a condition variable.
unsafe impl Send for Sleeper {}

/// Python ends a thread at exit by unwinding it.
type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

impl Owner {
    /// Runs `work` for this Gloo. The threads that jaxlib starts in it work for this Gloo for good.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        static INSTALL: Once = Once::new();
        // SAFETY: both functions have the types of those that they replace, and keep their
        // contracts. `epoll_wait` may always report no event.
        INSTALL.call_once(|| unsafe {
            imports::replace("/jaxlib/", c"pthread_create", pthread_create as _);
            imports::replace("/jaxlib/", c"epoll_wait", epoll_wait as _);
        });
        let outer = OWNER.replace(Some(self.clone()));
        let outcome = work();
        OWNER.set(outer);
        outcome
    }

    /// Has the event loop of this epoll instance halt soon, and then time out all waits.
    pub fn abort(&self, epoll: RawFd) {
        let mut state = self.0.lock();
        if state.phase == Phase::Running {
            state.phase = Phase::Aborted(epoll);
        }
    }

    fn current() -> Option<Self> {
        OWNER.try_with(|owner| owner.borrow().clone()).ok().flatten()
    }

    /// A turn of a thread that waits on an epoll instance. Returns whether it is to get no events.
    fn is_halted(&self, epoll: RawFd) -> bool {
        let mut state = self.0.lock();
        // The instance is named only once, because its number is reused when this Gloo has gone.
        if state.phase == Phase::Aborted(epoll) {
            state.phase = Phase::Halting;
            HALT_AT.set(Some(Instant::now() + GRACE));
        }
        if HALT_AT.get().is_none_or(|time| Instant::now() < time) {
            return false;
        }
        state.phase = Phase::Halted;
        // A thread is listed just before it sleeps. If it misses this signal, it gets the next.
        for &Sleeper(condition) in &state.sleepers {
            // SAFETY: the sleeper stays listed while we hold the lock.
            unsafe { libc::pthread_cond_broadcast(condition) };
        }
        true
    }
}

/// Runs `sleep`, which waits on `condition` for `timeout`, unless this thread's Gloo has halted.
///
/// # Safety
///
/// `condition` must be valid until this returns.
pub unsafe fn wait(
    condition: *mut pthread_cond_t,
    timeout: Duration,
    sleep: impl FnOnce() -> c_int,
) -> c_int {
    let Some(Owner(owner)) = Owner::current().filter(|_| clock::can_jump()) else { return sleep() };
    let mut state = owner.lock();
    if state.phase != Phase::Halted {
        state.sleepers.push(Sleeper(condition));
        let outcome = MutexGuard::unlocked(&mut state, sleep);
        let position = state.sleepers.iter().position(|&listed| listed == Sleeper(condition));
        state.sleepers.swap_remove(position.expect("only a sleeper takes itself off the list"));
        if state.phase != Phase::Halted {
            return outcome;
        }
    }
    drop(state);
    clock::jump_past(timeout);
    libc::ETIMEDOUT
}

/// A halted loop still turns, every 10 ms, because closing a connection waits for a turn.
unsafe extern "C" fn epoll_wait(
    epoll: RawFd,
    events: *mut epoll_event,
    capacity: c_int,
    milliseconds: c_int,
) -> c_int {
    if Owner::current().is_some_and(|owner| owner.is_halted(epoll)) {
        std::thread::sleep(Duration::from_millis(10));
        return 0;
    }
    backoff::before_turn();
    // SAFETY: the caller has met the conditions of `epoll_wait`.
    unsafe { libc::epoll_wait(epoll, events, capacity, milliseconds) }
}

unsafe extern "C" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    routine: Routine,
    argument: *mut c_void,
) -> c_int {
    type Start = (Option<Owner>, Routine, *mut c_void);
    unsafe extern "C-unwind" fn run(start: *mut c_void) -> *mut c_void {
        // SAFETY: this is the box below, which the new thread alone has.
        let (owner, routine, argument) = *unsafe { Box::from_raw(start.cast::<Start>()) };
        OWNER.set(owner);
        // SAFETY: the caller of `pthread_create` has asked for this call.
        unsafe { routine(argument) }
    }
    let start = Box::into_raw(Box::<Start>::new((Owner::current(), routine, argument)));
    // SAFETY: the caller has met the conditions of `pthread_create`. The two types of function are
    // called alike. If no thread has started, nobody else has the box.
    unsafe {
        let run = std::mem::transmute::<Routine, extern "C" fn(*mut c_void) -> *mut c_void>(run);
        let outcome = libc::pthread_create(thread, attributes, run, start.cast());
        if outcome != 0 {
            drop(Box::from_raw(start));
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::{null, null_mut};
    use std::thread;

    use super::*;

    const HALF_AN_HOUR: Duration = Duration::from_secs(1800);

    /// No such descriptor is open, so the real `epoll_wait` fails.
    const EPOLL: RawFd = -10;

    fn is_given_no_events(epoll: RawFd) -> bool {
        // SAFETY: the kernel checks the arguments.
        unsafe { epoll_wait(epoll, null_mut(), 1, 0) == 0 }
    }

    fn halt(owner: &Owner) {
        owner.abort(EPOLL);
        while !owner.enter(|| is_given_no_events(EPOLL)) {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn times_out() -> bool {
        let mut condition = libc::PTHREAD_COND_INITIALIZER;
        // SAFETY: the condition variable outlives the call.
        unsafe { wait(&raw mut condition, HALF_AN_HOUR, || 0) == libc::ETIMEDOUT }
    }

    #[test]
    fn waits_time_out_only_in_the_aborted_gloo_and_once_its_loop_has_halted() {
        let (aborted, other) = (Owner::default(), Owner::default());
        aborted.abort(EPOLL);
        assert!(!aborted.enter(times_out));
        halt(&aborted);
        assert!(aborted.enter(times_out));
        assert!(!other.enter(times_out) && !times_out());
    }

    #[test]
    fn no_other_loop_is_halted_even_if_it_reuses_the_number() {
        let owner = Owner::default();
        halt(&owner);
        owner.abort(EPOLL);
        let other_loop = move || {
            assert!(!owner.enter(|| is_given_no_events(EPOLL)));
            HALT_AT.get()
        };
        assert_eq!(thread::spawn(other_loop).join().unwrap(), None);
    }

    #[test]
    fn a_new_thread_works_for_the_gloo_that_started_it() {
        unsafe extern "C-unwind" fn routine(argument: *mut c_void) -> *mut c_void {
            if times_out() { argument } else { null_mut() }
        }
        let times_out_in_a_new_thread = || {
            let (mut thread, mut result) = (0, null_mut());
            // SAFETY: the routine does not follow its argument, and the thread is joined once.
            unsafe {
                let argument = std::ptr::dangling_mut();
                assert_eq!(pthread_create(&raw mut thread, null(), routine, argument), 0);
                libc::pthread_join(thread, &raw mut result);
            }
            !result.is_null()
        };
        let owner = Owner::default();
        halt(&owner);
        assert!(owner.enter(times_out_in_a_new_thread) && !times_out_in_a_new_thread());
    }

    #[test]
    fn a_wait_that_ignores_the_clock_goes_to_sleep_in_the_end() {
        let owner = Owner::default();
        halt(&owner);
        assert!((0..100).any(|_| !owner.enter(times_out)));
    }
}
