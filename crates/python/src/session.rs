//! Requests about one JAX session, from any thread. They never wait behind that session.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_protocol::{AdminRequest, CallbackQueueId, SessionRequest, Ticket};
use parking_lot::Mutex;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde::de::DeserializeOwned;

use crate::connection::Connection;
use crate::direct::{self, Download};

const IDLE_CONNECTIONS: usize = 4;

/// It does not keep its JAX backend alive.
#[pyclass(frozen, module = "byway._native")]
pub struct Session {
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    secret: u64,
    idle: Mutex<Vec<Arc<Connection>>>,
}

type Files<'py> = Vec<(Bound<'py, PyBytes>, Bound<'py, PyBytes>)>;

impl Session {
    fn call<T: DeserializeOwned + Send>(
        &self,
        py: Python<'_>,
        request: SessionRequest,
    ) -> PyResult<T> {
        self.with_connection(py, |it| it.call(py, AdminRequest::Session(self.secret, request)))
    }

    /// A connection is used again only if all has gone well.
    fn with_connection<T>(
        &self,
        py: Python<'_>,
        talk: impl FnOnce(&Arc<Connection>) -> PyResult<T>,
    ) -> PyResult<T> {
        let idle = self.idle.lock().pop();
        let open = || Connection::new(py, &self.address, None).map(Arc::new);
        let connection = idle.map_or_else(open, Ok)?;
        let reply = talk(&connection).inspect_err(|_| connection.close(py))?;
        let mut idle = self.idle.lock();
        if idle.len() < IDLE_CONNECTIONS {
            idle.push(connection);
        }
        Ok(reply)
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(address: String, secret: u64) -> Self {
        Self { address, secret, idle: Mutex::default() }
    }

    fn attach(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, SessionRequest::Attach(std::process::id()))
    }

    fn disable_recovery(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, SessionRequest::DisableRecovery)
    }

    fn grant(&self, py: Python<'_>, stream: u64) -> PyResult<u64> {
        self.call(py, SessionRequest::Grant(stream))
    }

    #[pyo3(signature = (seconds = None, stream = None))]
    fn finish(
        &self,
        py: Python<'_>,
        seconds: Option<u64>,
        stream: Option<u64>,
    ) -> PyResult<(usize, Vec<String>)> {
        self.call(py, SessionRequest::Finish { timeout: seconds.map(Duration::from_secs), stream })
    }

    /// Has `read` take all bytes of these shards from a [`Download`].
    fn download(&self, ticket: u32, shards: Vec<u32>, read: &Bound<'_, PyAny>) -> PyResult<()> {
        let request = SessionRequest::Download { ticket: Ticket(ticket), shards };
        let (py, request) = (read.py(), AdminRequest::Session(self.secret, request));
        self.with_connection(py, |connection| {
            connection.with_client(py, async |client| {
                client.send(&request);
                Ok(())
            })?;
            read.call1((Download(connection.clone()),))?;
            connection.with_client(py, async |client| client.response().await)
        })
    }

    fn upload<'py>(
        &self,
        ticket: u32,
        parts: Vec<PyBuffer<u8>>,
        start: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let names = (self.secret, Ticket(ticket));
        self.with_connection(start.py(), |it| direct::upload(it, names, parts, start))
    }

    fn set_logging(&self, py: Python<'_>, levels: &[u8]) -> PyResult<()> {
        self.call(py, SessionRequest::SetLogging(Bytes::copy_from_slice(levels)))
    }

    fn drain_output(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, SessionRequest::DrainOutput)
    }

    fn serve_modules(&self, py: Python<'_>, queue: u64) -> PyResult<()> {
        self.call(py, SessionRequest::ServeModules(CallbackQueueId(queue)))
    }

    fn import_on_workers(&self, py: Python<'_>, request: &[u8]) -> PyResult<()> {
        self.call(py, SessionRequest::Import(Bytes::copy_from_slice(request)))
    }

    fn cancel_compiles(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, SessionRequest::CancelCompiles)
    }

    fn was_shown(&self, py: Python<'_>, error: String) -> PyResult<bool> {
        self.call(py, SessionRequest::WasShown(error))
    }

    fn mark(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, SessionRequest::Mark)
    }

    #[pyo3(signature = (seconds = None))]
    fn settle(&self, py: Python<'_>, seconds: Option<u64>) -> PyResult<u64> {
        self.call(py, SessionRequest::Settle(seconds.map(Duration::from_secs)))
    }

    fn interrupt(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, SessionRequest::Interrupt)
    }

    fn environment<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.call::<Bytes>(py, SessionRequest::Environment)?))
    }

    #[pyo3(signature = (known = None))]
    fn membership(&self, py: Python<'_>, known: Option<u64>) -> PyResult<(u64, bool)> {
        self.call(py, SessionRequest::Membership(known))
    }

    fn preemptions(&self, py: Python<'_>, known: u64) -> PyResult<u64> {
        self.call(py, SessionRequest::Preemptions(known))
    }

    fn dump<'py>(
        &self,
        py: Python<'py>,
        module: &[u8],
        options: &[u8],
        flags: Vec<(String, String)>,
    ) -> PyResult<Files<'py>> {
        let [module, options] = [module, options].map(Bytes::copy_from_slice);
        let files: Vec<(Bytes, Bytes)> =
            self.call(py, SessionRequest::Dump { module, options, flags })?;
        Ok(files
            .iter()
            .map(|(name, file)| (PyBytes::new(py, name), PyBytes::new(py, file)))
            .collect())
    }
}
