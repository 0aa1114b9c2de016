//! Bytes that Rust and Python share without a copy.
#![allow(unsafe_code)]

use bytes::Bytes;
use byway_array::ShardSpec;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::PyDict;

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
struct Lent<T> {
    _owner: T,
    address: usize,
    len: usize,
}

impl<T> AsRef<[u8]> for Lent<T> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `borrow` and `view` state what their callers promise of this memory.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

/// Takes a `byway._worker.shards.Loan`: an owner, and the address and size of memory that stays
/// valid and unchanged for as long as the owner lives.
pub fn borrow(loan: &Bound<'_, PyAny>) -> PyResult<Bytes> {
    let (_owner, address, len): (Py<PyAny>, _, _) = loan.extract()?;
    Ok(if len == 0 { Bytes::new() } else { Bytes::from_owner(Lent { _owner, address, len }) })
}

/// The memory of a jaxlib array, if it offers this many bytes, densely, through the buffer protocol.
/// `_owner` must keep the array alive, and nobody may donate it while the bytes are in use.
pub fn view(array: &Bound<'_, PyAny>, _owner: impl Send + 'static, len: usize) -> Option<Bytes> {
    let buffer = PyUntypedBuffer::get(array).ok()?;
    let fits = buffer.is_c_contiguous() && buffer.len_bytes() == len;
    let address = buffer.buf_ptr() as usize;
    // It is the array's own memory, so it stays. Releasing it later would take the GIL.
    buffer.release(array.py());
    fits.then(|| Bytes::from_owner(Lent { _owner, address, len }))
}
