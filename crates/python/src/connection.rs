//! The client package's own connection to the controller, with a method for each admin request.

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use byway_protocol::{
    AdminRequest, CallbackAnswer, CallbackMessage, CallbackQueueId, LogLine, SessionRequest,
    Status, TraceClock,
};
use byway_transport::{Address, AdminClient, Credentials};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde::de::DeserializeOwned;
use tokio::runtime::Runtime;

use crate::errors::{ClusterError, to_python};

/// How often a wait lets Python handle a signal such as Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Makes one request at a time. A request that is interrupted closes it.
#[pyclass(frozen, module = "byway._native")]
pub struct Connection(Mutex<Option<(AdminClient, Runtime)>>);

type Files<'py> = Vec<(String, Bound<'py, PyBytes>)>;

/// The host and port in an address as people type it.
#[pyfunction]
pub fn parse_address(text: &str) -> PyResult<(String, u16)> {
    let Address { host, port } = address(text)?;
    Ok((host, port))
}

impl Connection {
    pub fn call<T: DeserializeOwned + Send>(
        &self,
        py: Python<'_>,
        request: AdminRequest,
    ) -> PyResult<T> {
        self.with_client(py, async move |client| client.call(&request).await)
    }

    pub fn with_client<T: Send>(
        &self,
        py: Python<'_>,
        talk: impl AsyncFnOnce(&mut AdminClient) -> byway_protocol::Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| {
            let mut open = self.0.lock();
            let (mut client, runtime) =
                open.take().ok_or_else(|| ClusterError::new_err("the connection is closed"))?;
            let reply = wait(&runtime, async { Ok(talk(&mut client).await) })?;
            *open = Some((client, runtime));
            reply.map_err(to_python)
        })
    }

    pub fn call_for_bytes<'py>(
        &self,
        py: Python<'py>,
        request: AdminRequest,
    ) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.call::<Bytes>(py, request)?))
    }
}

#[pymethods]
impl Connection {
    #[new]
    #[pyo3(signature = (text, credentials = None))]
    pub fn new(py: Python<'_>, text: &str, credentials: Option<PathBuf>) -> PyResult<Self> {
        let address = address(text)?;
        let credentials = credentials.map(|path| Credentials::load(&path)).transpose();
        let credentials = credentials.map_err(to_python)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client =
            py.detach(|| wait(&runtime, AdminClient::connect(&address, credentials.as_ref())))?;
        Ok(Self(Mutex::new(Some((client, runtime)))))
    }

    /// As JSON.
    fn status(&self, py: Python<'_>) -> PyResult<String> {
        let status: Status = self.call(py, AdminRequest::Status)?;
        Ok(serde_json::to_string(&status).expect("it is plain data"))
    }

    /// A device's bytes in use, their peak, and its part of the budget.
    fn memory(&self, py: Python<'_>, device: u32) -> PyResult<(u64, u64, u64)> {
        self.call(py, AdminRequest::Memory(byway_array::DeviceId(device)))
    }

    fn platform(&self, py: Python<'_>) -> PyResult<String> {
        self.call(py, AdminRequest::Platform)
    }

    fn describe_safetensors<'py>(
        &self,
        py: Python<'py>,
        location: String,
    ) -> PyResult<Bound<'py, PyBytes>> {
        self.call_for_bytes(py, AdminRequest::DescribeSafetensors(location))
    }

    fn open_calibration(&self, py: Python<'_>, sink: u64) -> PyResult<()> {
        self.call(py, AdminRequest::OpenCalibration { sink })
    }

    fn read_calibration<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        self.call_for_bytes(py, AdminRequest::ReadCalibration)
    }

    fn open_callback_queue(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.call::<CallbackQueueId>(py, AdminRequest::OpenCallbackQueue)?.0)
    }

    /// A call's number and body, or the number of a group that is gone and no body.
    fn take_callback<'py>(
        &self,
        py: Python<'py>,
        queue: u64,
    ) -> PyResult<(u64, Option<Bound<'py, PyBytes>>)> {
        Ok(match self.call(py, AdminRequest::TakeCallback(CallbackQueueId(queue)))? {
            CallbackMessage::Call(number, body) => (number, Some(PyBytes::new(py, &body))),
            CallbackMessage::Unloaded(group) => (group, None),
        })
    }

    fn answer_callback(
        &self,
        py: Python<'_>,
        queue: u64,
        number: u64,
        answer: &[u8],
        is_void: bool,
    ) -> PyResult<()> {
        let answer = CallbackAnswer { body: Bytes::copy_from_slice(answer), is_void };
        self.call(py, AdminRequest::AnswerCallback(CallbackQueueId(queue), number, answer))
    }

    fn follow_output(&self, py: Python<'_>, secret: u64) -> PyResult<()> {
        self.call(py, AdminRequest::Session(secret, SessionRequest::FollowOutput))
    }

    /// As users see them. The text is empty at the end.
    fn next_lines(&self, py: Python<'_>) -> PyResult<String> {
        let lines: Vec<LogLine> = self.call(py, AdminRequest::NextLines)?;
        Ok(lines.iter().map(|line| format!("{line}\n")).collect())
    }

    fn start_profile(&self, py: Python<'_>, options: String) -> PyResult<()> {
        self.call(py, AdminRequest::StartProfile(options))
    }

    fn stop_profile<'py>(&self, py: Python<'py>) -> PyResult<(Files<'py>, Vec<String>)> {
        let byway_profile::Profile { files, warnings } =
            self.call(py, AdminRequest::StopProfile)?;
        let files = files.into_iter().map(|(name, file)| (name, PyBytes::new(py, &file)));
        Ok((files.collect(), warnings))
    }

    fn profile_clock(&self, py: Python<'_>) -> PyResult<(i64, i64, Option<String>)> {
        let TraceClock { now_ns, origin_ns, run } = self.call(py, AdminRequest::ProfileClock)?;
        Ok((now_ns, origin_ns, run))
    }

    /// Whether it is open and uses TLS, in which case JAX needs a tunnel to this controller.
    fn is_encrypted(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.lock().as_ref().is_some_and(|(client, _)| client.is_encrypted()))
    }

    pub fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.lock().take()));
    }
}

fn address(text: &str) -> PyResult<Address> {
    text.parse().map_err(|error: byway_protocol::Error| PyValueError::new_err(error.to_string()))
}

/// Only the main thread handles signals. The others must not take the GIL while they wait, since
/// the interpreter may be shutting down.
fn wait<T>(
    runtime: &Runtime,
    future: impl Future<Output = byway_protocol::Result<T>>,
) -> PyResult<T> {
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
