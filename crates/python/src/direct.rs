//! The client package's end of direct uploads and downloads, between NumPy's memory and a socket.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytes::Bytes;
use byway_protocol::{AdminRequest, SessionRequest, Ticket};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::connection::Connection;
use crate::memory::{Lent, prefaulted};

/// Reads the bytes of a download in their order.
#[pyclass(frozen, module = "byway._native")]
pub struct Download(pub Arc<Connection>);

#[pymethods]
impl Download {
    /// Fills a dense array of bytes, which nothing else may use meanwhile, with the next ones.
    fn read_into(&self, py: Python<'_>, place: PyBuffer<u8>) -> PyResult<()> {
        if place.readonly() || !place.is_c_contiguous() {
            return Err(PyValueError::new_err("a download needs dense, writable memory"));
        }
        // SAFETY: the buffer keeps its memory, which has just been checked, until this call ends.
        let place =
            unsafe { std::slice::from_raw_parts_mut(place.buf_ptr().cast(), place.len_bytes()) };
        prefaulted(place, |place| {
            self.0.with_client(py, async |client| client.read_bytes(place).await)
        })
    }
}

/// Announces an upload, calls `start` to have the session ask for it, and sends its parts, which
/// are dense and of one size. Gives what `start` has returned.
pub fn upload<'py>(
    connection: &Connection,
    (secret, ticket): (u64, Ticket),
    parts: Vec<PyBuffer<u8>>,
    start: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let size = parts.first().map_or(0, |part| part.len_bytes());
    if parts.iter().any(|part| part.len_bytes() != size || !part.is_c_contiguous()) {
        return Err(PyValueError::new_err("the parts of an upload are dense and of one size"));
    }
    let request = SessionRequest::Upload { ticket, parts: parts.len() as u32, size: size as u64 };
    connection.call::<()>(start.py(), AdminRequest::Session(secret, request))?;
    let result = start.call0()?;
    let lend = |part: PyBuffer<u8>| {
        Bytes::from_owner(Lent { address: part.buf_ptr() as usize, len: size, _owner: part })
    };
    // These outlive the call, since letting go of a buffer takes the GIL.
    let parts: Vec<_> = parts.into_iter().map(lend).collect();
    connection.with_client(start.py(), async |client| client.write_parts(&parts).await)?;
    Ok(result)
}
