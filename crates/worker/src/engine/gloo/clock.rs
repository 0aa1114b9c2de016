//! Makes one thread's wait in jaxlib time out early.
//!
//! The C++ library takes a wait to have timed out if the steady clock says so, whatever the wait has
//! returned. So jaxlib's calls of `clock_gettime` are led here, and the clock jumps ahead for that
//! thread alone. It never jumps back, so this is for a thread that will end soon.

use std::cell::Cell;
use std::sync::Once;
use std::time::Duration;

use libc::{c_int, clockid_t, time_t, timespec};

use super::imports;

/// A jaxlib that reads the clock in another way waits again after each jump, and must not spin.
const MOST_JUMPS: u32 = 16;

thread_local! {
    static JUMPS: Cell<u32> = const { Cell::new(0) };
    static SECONDS_AHEAD: Cell<time_t> = const { Cell::new(0) };
}

pub fn can_jump() -> bool {
    JUMPS.get() < MOST_JUMPS
}

/// Moves this thread's steady clock beyond a timeout, which may have been rounded down to seconds.
pub fn jump_past(timeout: Duration) {
    static INSTALL: Once = Once::new();
    // SAFETY: the function has the type of `clock_gettime`, and no thread's clock goes backwards.
    INSTALL.call_once(|| unsafe {
        imports::replace("/jaxlib/", c"clock_gettime", clock_gettime as _);
    });
    JUMPS.set(JUMPS.get() + 1);
    SECONDS_AHEAD.set(SECONDS_AHEAD.get() + timeout.as_secs() as time_t + 2);
}

unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let ahead = if clock == libc::CLOCK_MONOTONIC { SECONDS_AHEAD.get() } else { 0 };
    // SAFETY: the caller has met the conditions of `clock_gettime`.
    unsafe {
        let outcome = libc::clock_gettime(clock, time);
        if outcome == 0 {
            (*time).tv_sec += ahead;
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds() -> [time_t; 2] {
        [libc::CLOCK_MONOTONIC, libc::CLOCK_REALTIME].map(|clock| {
            let mut time = timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: there is room for the time.
            unsafe { clock_gettime(clock, &raw mut time) };
            time.tv_sec
        })
    }

    #[test]
    fn only_the_steady_clock_of_one_thread_jumps() {
        let jumped = std::thread::spawn(|| {
            jump_past(Duration::from_secs(1800));
            seconds()
        });
        let ([steady, wall], [own_steady, own_wall]) = (jumped.join().unwrap(), seconds());
        assert!(steady > own_steady + 1500 && wall <= own_wall);
    }
}
