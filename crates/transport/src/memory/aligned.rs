//! Byte buffers that XLA can adopt without a copy.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytes::Bytes;
use byway_protocol::{Code, Error, Result};

use crate::memory::pool::{HUGE_PAGE, Pages};

/// XLA silently copies a buffer that is less aligned than this.
const ALIGNMENT: usize = 64;

/// Below this size the allocator reuses memory by itself.
const LEAST_REUSED: usize = 128 << 10;

/// Owned bytes, aligned for XLA.
pub struct AlignedBuf {
    start: NonNull<u8>,
    len: usize,
    /// Where they are, unless it is on the heap.
    pages: Option<Pages>,
    /// Has room to align them, which is far cheaper than asking the allocator to.
    _heap: Vec<u8>,
    is_reused: bool,
}

// SAFETY: the buffer owns its memory, like a `Vec<u8>`.
unsafe impl Send for AlignedBuf {}
// SAFETY: shared access only reads.
unsafe impl Sync for AlignedBuf {}

impl AlignedBuf {
    /// Fails with `RESOURCE_EXHAUSTED` instead of ending the process when memory runs out.
    pub fn zeroed(len: usize) -> Result<Self> {
        if len >= HUGE_PAGE {
            return Self::on(Pages::fresh(len), len, false);
        }
        let mut heap = vec![0; len + ALIGNMENT];
        let padding = heap.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let start = NonNull::from(&mut heap[padding..]).cast();
        Ok(Self { start, len, pages: None, _heap: heap, is_reused: false })
    }

    /// A cheaper buffer for a caller that writes all of it. Until then it may hold older arrays.
    pub fn to_overwrite(len: usize) -> Result<Self> {
        if len < LEAST_REUSED { Self::zeroed(len) } else { Self::on(Pages::used(len), len, true) }
    }

    /// A copy of these bytes.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        if bytes.len() >= LEAST_REUSED {
            let mut copy = Self::to_overwrite(bytes.len())?;
            copy.copy_from_slice(bytes);
            return Ok(copy);
        }
        let mut heap = Vec::<u8>::with_capacity(bytes.len() + ALIGNMENT);
        let padding = heap.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        heap.resize(padding, 0);
        heap.extend_from_slice(bytes);
        let start = NonNull::from(&mut heap[padding..]).cast();
        Ok(Self { start, len: bytes.len(), pages: None, _heap: heap, is_reused: false })
    }

    /// Shares the bytes, which can no longer change.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    fn on(pages: Option<Pages>, len: usize, is_reused: bool) -> Result<Self> {
        let pages = pages.ok_or_else(|| exhausted(len))?;
        Ok(Self { start: pages.start, len, pages: Some(pages), _heap: Vec::new(), is_reused })
    }
}

fn exhausted(len: usize) -> Error {
    Error::new(Code::ResourceExhausted, format!("cannot allocate {len} bytes"))
}

impl Deref for AlignedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `start` points at `len` initialised bytes that we own.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for AlignedBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for AlignedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for AlignedBuf {
    fn drop(&mut self) {
        if let Some(pages) = self.pages.take().filter(|_| self.is_reused) {
            pages.give_back();
        }
    }
}
