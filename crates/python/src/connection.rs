//! The client package's own connection to the controller.

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use byway_link::{Address, Client, Credentials};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tokio::runtime::Runtime;

use crate::errors::{ClusterError, to_python};

/// How often a wait lets Python handle a signal such as Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Makes one call at a time. A call that is interrupted closes it.
#[pyclass(frozen, module = "byway._native")]
pub struct Connection(Mutex<Option<(Client, Runtime)>>);

/// The host and port in an address as people type it.
#[pyfunction]
pub fn parse_address(text: &str) -> PyResult<(String, u16)> {
    let Address { host, port } = address(text)?;
    Ok((host, port))
}

#[pymethods]
impl Connection {
    #[new]
    #[pyo3(signature = (text, credentials = None))]
    fn new(py: Python<'_>, text: &str, credentials: Option<PathBuf>) -> PyResult<Self> {
        let address = address(text)?;
        let credentials = credentials.map(|path| Credentials::load(&path)).transpose();
        let credentials = credentials.map_err(to_python)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client =
            py.detach(|| wait(&runtime, Client::connect(&address, credentials.as_ref())))?;
        Ok(Self(Mutex::new(Some((client, runtime)))))
    }

    #[pyo3(signature = (name, body = b"".as_slice()))]
    fn call<'py>(&self, py: Python<'py>, name: &str, body: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
        let reply = py.detach(|| {
            let mut open = self.0.lock();
            let (mut client, runtime) =
                open.take().ok_or_else(|| ClusterError::new_err("the connection is closed"))?;
            let reply = wait(&runtime, async {
                Ok(client.call(name, Bytes::copy_from_slice(body)).await)
            })?;
            *open = Some((client, runtime));
            reply.map_err(to_python)
        })?;
        Ok(PyBytes::new(py, &reply))
    }

    /// Whether it is open and uses TLS, in which case JAX needs a tunnel to this controller.
    fn is_encrypted(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.lock().as_ref().is_some_and(|(client, _)| client.is_encrypted()))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.lock().take()));
    }
}

fn address(text: &str) -> PyResult<Address> {
    text.parse().map_err(|error: byway_link::Error| PyValueError::new_err(error.to_string()))
}

/// Only the main thread handles signals. The others must not take the GIL while they wait, since
/// the interpreter may be shutting down.
fn wait<T>(runtime: &Runtime, future: impl Future<Output = byway_link::Result<T>>) -> PyResult<T> {
    let is_main = nix::unistd::gettid() == nix::unistd::getpid();
    if !is_main {
        return runtime.block_on(future).map_err(to_python);
    }
    let mut future = std::pin::pin!(future);
    loop {
        match runtime.block_on(async { tokio::time::timeout(SIGNAL_CHECK, &mut future).await }) {
            Ok(result) => return result.map_err(to_python),
            // This must be outside the runtime, since a handler may make a call of its own.
            Err(_) => Python::attach(|py| py.check_signals())?,
        }
    }
}
