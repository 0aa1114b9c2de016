//! Memory that is mapped on its own, and a short-lived stock of it.
//!
//! The kernel takes several times longer to hand out fresh pages than it takes to fill them, so
//! buffers that are made at every step are kept for the next.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub const HUGE_PAGE: usize = 2 << 20;

/// Sizes are rounded up to a multiple of this, so that nearly equal ones can share.
const GRAIN: usize = 64 << 10;

const STOCK_BYTES: usize = 512 << 20;
const STOCK_AGE: Duration = Duration::from_secs(10);

static STOCK: Mutex<Stock> = Mutex::new(Stock::new());

/// An anonymous mapping.
pub struct Pages {
    pub start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping is owned, like the memory of a `Vec<u8>`.
unsafe impl Send for Pages {}

/// Unused mappings, oldest first.
struct Stock {
    unused: VecDeque<(Instant, Pages)>,
    bytes: usize,
}

impl Pages {
    /// At least `len` bytes of zeros.
    pub fn fresh(len: usize) -> Option<Self> {
        let len = len.checked_next_multiple_of(GRAIN)?;
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a fresh anonymous mapping aliases nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        if len >= HUGE_PAGE {
            // SAFETY: the advice is only a hint, about memory that we own.
            unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
        }
        Some(Self { start: NonNull::new(start.cast())?, len })
    }

    /// At least `len` bytes, which hold whatever was last written to them.
    pub fn used(len: usize) -> Option<Self> {
        let found = STOCK.lock().take(len.checked_next_multiple_of(GRAIN)?);
        found.or_else(|| Self::fresh(len))
    }

    /// Offers them to a later [`used`](Self::used).
    pub fn give_back(self) {
        // Unmapping is slow, and so happens without the lock.
        let surplus = STOCK.lock().put(self, Instant::now());
        drop(surplus);
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and its owner is going.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Returns to the system the buffers that were kept for reuse and have not been wanted lately.
pub fn release_unused_buffers() {
    let surplus = STOCK.lock().surplus(Instant::now());
    drop(surplus);
}

impl Stock {
    const fn new() -> Self {
        Self { unused: VecDeque::new(), bytes: 0 }
    }

    /// The newest, which is the likeliest to be in a cache.
    fn take(&mut self, len: usize) -> Option<Pages> {
        let index = self.unused.iter().rposition(|(_, pages)| pages.len == len)?;
        self.bytes -= len;
        self.unused.remove(index).map(|(_, pages)| pages)
    }

    fn put(&mut self, pages: Pages, now: Instant) -> Vec<Pages> {
        if pages.len > STOCK_BYTES {
            return vec![pages];
        }
        self.bytes += pages.len;
        self.unused.push_back((now, pages));
        self.surplus(now)
    }

    fn surplus(&mut self, now: Instant) -> Vec<Pages> {
        let mut surplus = Vec::new();
        while let Some((since, oldest)) = self.unused.front()
            && (self.bytes > STOCK_BYTES || now - *since > STOCK_AGE)
        {
            self.bytes -= oldest.len;
            surplus.extend(self.unused.pop_front().map(|(_, pages)| pages));
        }
        surplus
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stock_gives_back_equal_sizes_and_is_bounded_in_bytes_and_time() {
        let (mut stock, now, half) = (Stock::new(), Instant::now(), STOCK_BYTES / 2);
        let mut put = |len| stock.put(Pages::fresh(len).unwrap(), now).len();
        assert_eq!([put(half), put(GRAIN), put(2 * STOCK_BYTES), put(half)], [0, 0, 1, 1]);
        assert!(stock.take(2 * GRAIN).is_none());
        assert_eq!(stock.take(half).map(|pages| pages.len), Some(half));
        assert!(stock.take(half).is_none());
        assert_eq!(stock.surplus(now + STOCK_AGE / 2).len(), 0);
        assert_eq!(stock.surplus(now + 2 * STOCK_AGE).len(), 1);
        assert_eq!(stock.bytes, 0);
    }
}
