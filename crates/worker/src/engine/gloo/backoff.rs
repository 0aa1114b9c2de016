//! Keeps Gloo's event loop from spinning for long.
//!
//! The loop skips a connection whose lock another thread holds, and epoll reports that connection
//! again at once. If the loop has taken that thread's core, it spins for its whole time slice while
//! the collective stands still. So a loop that turns too fast to be doing any I/O sleeps briefly.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Enough to outlast a short write by a thread that is running on another core.
const TURNS: u32 = 32;

/// A turn that reads or writes a socket takes longer than this.
const EMPTY_TURN: Duration = Duration::from_micros(2);

/// The kernel adds its timer slack, which is 50 µs by default.
const SLEEP: Duration = Duration::from_micros(1);

thread_local! {
    static PACE: Cell<Pace> = Cell::new(Pace::since(Instant::now()));
}

/// Counts a turn of this thread's event loop.
pub fn before_turn() {
    let mut pace = PACE.get();
    if pace.is_spinning(Instant::now()) {
        std::thread::sleep(SLEEP);
        pace = Pace::since(Instant::now());
    }
    PACE.set(pace);
}

#[derive(Clone, Copy)]
struct Pace {
    start: Instant,
    turns: u32,
}

impl Pace {
    fn since(start: Instant) -> Self {
        Self { start, turns: 0 }
    }

    fn is_spinning(&mut self, now: Instant) -> bool {
        self.turns += 1;
        if now - self.start > EMPTY_TURN * self.turns {
            *self = Self::since(now);
        }
        self.turns >= TURNS
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;

    /// The number of the first turn before which the loop sleeps, given each turn's nanoseconds.
    fn first_sleep(turns: impl IntoIterator<Item = u64>) -> Option<usize> {
        let mut now = Instant::now();
        let mut pace = Pace::since(now);
        turns.into_iter().position(|nanoseconds| {
            now += Duration::from_nanos(nanoseconds);
            pace.is_spinning(now)
        })
    }

    #[test]
    fn only_a_long_run_of_empty_turns_sleeps() {
        let (empty, reading, waiting) = (400, 5_000, 10_000_000);
        assert_eq!(first_sleep(repeat_n(empty, 100)), Some(31));
        assert_eq!(first_sleep([waiting].into_iter().chain(repeat_n(empty, 100))), Some(32));
        assert_eq!(first_sleep(repeat_n(reading, 1000)), None);
        assert_eq!(first_sleep(repeat_n(empty, 20).chain([waiting]).cycle().take(1000)), None);
    }
}
