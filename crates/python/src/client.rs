//! What the client package must do without the GIL, or behind the back of the JAX client.
#![allow(unsafe_code)]

use std::io::{PipeReader, PipeWriter, Read};
use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::time::Duration;

use bytes::Bytes;
use byway_link::{Address, Client};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::to_python;

const PATIENCE: Duration = Duration::from_millis(500);

/// Reads Python's wake-up descriptor. At SIGINT it has the controller read on in a session, since a
/// script that the controller holds back may be holding the GIL.
#[pyclass(frozen, module = "byway._native")]
struct SignalWatch {
    pipe: (PipeReader, PipeWriter),
    session: Mutex<Option<(Address, Bytes)>>,
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(sever_connections, module)?)?;
    module.add_function(wrap_pyfunction!(crate::errands::concerns_xla, module)?)?;
    module.add_class::<SignalWatch>()
}

#[pymethods]
impl SignalWatch {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self { pipe: std::io::pipe()?, session: Mutex::default() })
    }

    #[getter]
    fn fd(&self) -> RawFd {
        self.pipe.1.as_raw_fd()
    }

    fn aim(&self, address: &str, secret: &[u8]) -> PyResult<()> {
        let address = address.parse().map_err(to_python)?;
        *self.session.lock() = Some((address, Bytes::copy_from_slice(secret)));
        Ok(())
    }

    /// The number of the next signal, as one byte.
    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let number = py.detach(|| {
            let mut number = [0];
            (&self.pipe.0).read_exact(&mut number)?;
            let session = self.session.lock().clone();
            if let Some((address, secret)) = session.filter(|_| number == [libc::SIGINT as u8]) {
                let hurry = async {
                    Client::connect(&address, None).await?.call("session.hurry", secret).await
                };
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                let _ = runtime.block_on(async { tokio::time::timeout(PATIENCE, hurry).await });
            }
            Ok::<_, std::io::Error>(number)
        })?;
        Ok(PyBytes::new(py, &number))
    }
}

/// Puts `/dev/null` in the place of each of this process's connections to these ports on loopback.
#[pyfunction]
fn sever_connections(ports: Vec<u16>) -> PyResult<()> {
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    let entries = std::fs::read_dir("/proc/self/fd")?.flatten();
    for descriptor in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        // SAFETY: it is only asked for its peer, which fails unless it is a socket, and not closed.
        let peer = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(descriptor) }).peer_addr();
        if peer.is_ok_and(|p| p.ip().to_canonical().is_loopback() && ports.contains(&p.port())) {
            // SAFETY: the number stays open, so its owner cannot come to use another's file.
            unsafe { libc::dup3(null.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
        }
    }
    Ok(())
}
