//! Bytes that Rust and Python share without a copy.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{ptr, thread};

use bytes::Bytes;
use byway_array::ShardSpec;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// How much memory is handled at a time: a huge page.
const STEP: usize = 2 << 20;

/// The size from which a second thread saves more time on page faults than it takes to start.
const PREFAULT_BYTES: usize = 16 << 20;

/// Read-only bytes that `np.asarray` views as `uint8`.
#[pyclass(frozen, module = "byway._native")]
pub struct SharedBytes(pub Bytes);

#[pymethods]
impl SharedBytes {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.0.len(),))?;
        interface.set_item("data", (self.0.as_ptr() as usize, true))?;
        Ok(interface)
    }
}

/// A shard's type as `byway._worker.shards.Spec`.
pub fn spec(spec: &ShardSpec) -> (&'static str, Vec<usize>, &'static str) {
    (spec.dtype.name(), spec.shape.to_vec(), spec.memory.name())
}

/// Memory that a Python object keeps alive.
pub struct Lent<T> {
    pub _owner: T,
    pub address: usize,
    pub len: usize,
}

impl<T> AsRef<[u8]> for Lent<T> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: whoever makes one sees to it that the owner keeps this memory valid.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

/// Takes a `byway._worker.shards.Lease`: an owner, an address and a size.
///
/// # Safety
///
/// That memory must stay valid and unchanged for as long as the owner lives.
pub unsafe fn borrow(lease: &Bound<'_, PyAny>) -> PyResult<Bytes> {
    let (_owner, address, len): (Py<PyAny>, _, _) = lease.extract()?;
    Ok(if len == 0 { Bytes::new() } else { Bytes::from_owner(Lent { _owner, address, len }) })
}

/// The memory of a jaxlib array, if it offers this many bytes, densely, through the buffer protocol.
///
/// # Safety
///
/// `_owner` must keep the array alive, and nobody may donate it while the bytes are in use.
pub unsafe fn view(
    array: &Bound<'_, PyAny>,
    _owner: impl Send + 'static,
    len: usize,
) -> Option<Bytes> {
    let buffer = PyUntypedBuffer::get(array).ok()?;
    let fits = buffer.is_c_contiguous() && buffer.len_bytes() == len;
    let address = buffer.buf_ptr() as usize;
    // It is the array's own memory, so it stays. Releasing it later would take the GIL.
    buffer.release(array.py());
    fits.then(|| Bytes::from_owner(Lent { _owner, address, len }))
}

/// Copies each shard to the address beside it. With `release`, the shards' pages go back to the
/// system as they are copied, so that the memory in use hardly grows. Replicas may share theirs.
///
/// # Safety
///
/// Each address must be that of as many bytes as its shard has, which nothing else uses. With
/// `release`, nobody may read the shards afterwards.
pub unsafe fn pour(copies: &[(&Bytes, usize)], release: bool) {
    let len = copies.first().map_or(0, |copy| copy.0.len());
    for (_, address) in copies {
        // SAFETY: the advice is only a hint.
        unsafe { advise(*address, len, libc::MADV_HUGEPAGE) };
    }
    for start in (0..len).step_by(STEP) {
        let range = start..len.min(start + STEP);
        for (shard, address) in copies {
            let part = &shard[range.clone()];
            // SAFETY: the caller vouches for the target, which cannot overlap a shard.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), (address + start) as _, part.len()) };
        }
        for (shard, _) in copies.iter().filter(|_| release) {
            // SAFETY: the caller vouches that these bytes are never read again.
            unsafe { advise(shard.as_ptr().addr() + start, range.len(), libc::MADV_DONTNEED) };
        }
    }
}

/// Has `fill` write new memory from its start, while another thread faults its pages in from the
/// end. The kernel can take as long to hand out pages as a network takes to fill them.
pub fn prefaulted<T>(place: &mut [u8], fill: impl FnOnce(&mut [u8]) -> T) -> T {
    let (address, len, has_ended) = (place.as_ptr().addr(), place.len(), AtomicBool::new(false));
    if len < PREFAULT_BYTES {
        return fill(place);
    }
    let prefault = || {
        let starts = (address.next_multiple_of(STEP)..address + len - STEP).step_by(STEP).rev();
        for start in starts.take_while(|_| !has_ended.load(Relaxed)) {
            // SAFETY: the advice changes no byte.
            unsafe { advise(start, STEP, libc::MADV_POPULATE_WRITE) };
        }
    };
    thread::scope(|scope| {
        // Without the thread, `fill` takes all the faults.
        let _ = thread::Builder::new().name("byway-prefault".into()).spawn_scoped(scope, prefault);
        let result = fill(place);
        has_ended.store(true, Relaxed);
        result
    })
}

/// Gives advice about the whole pages in a range.
///
/// # Safety
///
/// The advice must do no harm to whoever uses the range.
unsafe fn advise(address: usize, len: usize, advice: i32) {
    // SAFETY: it only reads a constant of the system.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (start, end) = (address.next_multiple_of(page), (address + len) / page * page);
    if start < end {
        // SAFETY: the pages are inside the caller's range.
        unsafe { libc::madvise(start as _, end - start, advice) };
    }
}
