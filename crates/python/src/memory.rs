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
struct Lent {
    _owner: Py<PyAny>,
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `borrow` states what the Python side promises of this memory.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

/// Takes a `byway._worker.shards.Loan`: an owner, and the address and size of memory that stays
/// valid and unchanged for as long as the owner lives.
pub fn borrow(loan: &Bound<'_, PyAny>) -> PyResult<Bytes> {
    let (_owner, address, len) = loan.extract()?;
    Ok(if len == 0 { Bytes::new() } else { Bytes::from_owner(Lent { _owner, address, len }) })
}

/// A copy of an object's bytes, if it offers this many, densely, through the buffer protocol.
pub fn copy(object: &Bound<'_, PyAny>, len: usize) -> Option<Bytes> {
    let buffer = PyUntypedBuffer::get(object).ok()?;
    let fits = buffer.is_c_contiguous() && buffer.len_bytes() == len;
    // SAFETY: the buffer is `len` bytes without gaps, and stays valid until it is released.
    let bytes =
        fits.then(|| unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast(), len) })?;
    let copy = Bytes::copy_from_slice(bytes);
    buffer.release(object.py());
    Some(copy)
}
