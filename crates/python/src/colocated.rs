//! The worker's half of colocated Python. The calls themselves are in `byway/_worker/colocated.py`.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use byway_array::{DType, ShardSpec};
use byway_ifrt::{decode_strings, encode_strings};
use byway_protocol::{
    Code, ColocatedCall, ColocatedRequest, ControllerRequest, Error, Import, Result, SessionId,
    decode,
};
use byway_worker::{
    Context, Feature, Input, Outcome, Output, Rendezvous, Setup, TaskProgress, Uplink, blocking,
    gloo,
};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tokio::sync::watch;

use crate::errors::{to_python, with_python};
use crate::memory::{self, SharedBytes};
use crate::platform::Place;

const MODULE: &str = "byway._worker.colocated";

/// Less than this between two looks may be the worker's own messages.
const LEAST_IO_BYTES: u64 = 64 << 10;

thread_local! {
    /// That of the call which this thread is running.
    static PROGRESS: RefCell<Option<TaskProgress>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub struct Colocated {
    /// The functions' JAX has a client of its own, which lasts through all epochs.
    setup: OnceLock<(Setup, Rendezvous)>,
    host: OnceLock<Result<Py<PyAny>>>,
    /// How often each session has been interrupted.
    interrupts: Mutex<BTreeMap<SessionId, watch::Sender<u64>>>,
}

/// Sends what a session's code prints to the controller, and returns once it is there.
#[pyclass(frozen, module = "byway._native")]
struct Printer(Uplink);

#[pymethods]
impl Printer {
    fn __call__(&self, py: Python<'_>, session: u64, lines: Vec<String>) {
        let _ =
            py.detach(|| self.0.ask_blocking(ControllerRequest::Print(SessionId(session), lines)));
    }
}

impl Feature for Colocated {
    fn start(&self, setup: &Setup, store: &dyn Fn() -> Result<Rendezvous>) -> Result<()> {
        let store = store()?;
        let _ = self.setup.set((Setup { store: store.target.clone(), ..setup.clone() }, store));
        Ok(())
    }

    fn prepare(self: Arc<Self>) -> BoxFuture<'static, Result<()>> {
        Box::pin(blocking(move || {
            let wanted = self.setup().uplink.ask_blocking(ControllerRequest::Imports)?;
            for import in decode::<Vec<Import>>(&wanted)? {
                match (self.import(&import), import) {
                    // One session's module must not cost all sessions the worker.
                    (Err(error), Import::Shipped(..)) => tracing::error!("{error}"),
                    (outcome, _) => outcome?,
                }
            }
            Ok(())
        }))
    }

    fn run(self: Arc<Self>, mut task: Context, body: Bytes) -> BoxFuture<'static, Result<Outcome>> {
        Box::pin(async move {
            let call: ColocatedCall = decode(&body)?;
            let (session, own) = (task.session, call.interrupts);
            let mut interrupts = self.interrupts.lock().entry(session).or_default().subscribe();
            let (inputs, outputs) = (std::mem::take(&mut task.inputs), task.outputs.clone());
            let progress = task.progress.clone();
            progress.follow(count_io());
            // The lane stays taken until the function returns, unless its session is interrupted.
            let turn = Arc::new(Mutex::new(Some(task)));
            let held = turn.clone();
            let returned = blocking(move || {
                let _held = held;
                PROGRESS.set(Some(progress));
                let outcome = self.call(session, &inputs, &outputs, call);
                PROGRESS.set(None);
                outcome
            });
            tokio::select! {
                biased;
                _ = interrupts.wait_for(|&count| count > own) => {
                    turn.lock().take();
                    Err(Error::new(Code::Cancelled, "Ctrl-C ended the call"))
                }
                outcome = returned => outcome,
            }
        })
    }

    fn query(self: Arc<Self>, body: Bytes) -> BoxFuture<'static, Result<Bytes>> {
        Box::pin(blocking(move || {
            match decode(&body)? {
                ColocatedRequest::Drop(session, function) => {
                    self.tell("drop", session, function)?
                }
                ColocatedRequest::Interrupt(session, count) => {
                    self.interrupts.lock().entry(session).or_default().send_replace(count);
                    self.tell("interrupt", session, count)?;
                }
                ColocatedRequest::Import(import) => self.import(&import)?,
            }
            Ok(Bytes::new())
        }))
    }

    fn end_session(self: Arc<Self>, session: SessionId) {
        self.interrupts.lock().remove(&session);
        if self.host.get().is_some() {
            tokio::spawn(blocking(move || {
                let host = self.host()?;
                with_python(|py| host.call_method1(py, "end_session", (session.0,)).map(drop))
            }));
        }
    }
}

impl Colocated {
    fn setup(&self) -> &Setup {
        &self.setup.get().expect("the feature has been started").0
    }

    fn host(&self) -> Result<&Py<PyAny>> {
        let start = || {
            let args = (Place(self.setup().clone()), Printer(self.setup().uplink.clone()));
            // Its Gloo must not be taken for that of an engine which starts at the same time.
            let (host, _) = gloo::Sockets::made_by(|| {
                with_python(|py| Ok(py.import(MODULE)?.call_method1("Host", args)?.unbind()))
            });
            host
        };
        self.host.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    /// Calls a method of the host, unless there is none yet.
    fn tell(&self, method: &str, session: SessionId, number: u64) -> Result<()> {
        let Some(Ok(host)) = self.host.get() else { return Ok(()) };
        with_python(|py| host.call_method1(py, method, (session.0, number)).map(drop))
    }

    fn import(&self, import: &Import) -> Result<()> {
        let host = self.host()?;
        with_python(|py| {
            let imported = match import {
                Import::Local(name) => host.call_method1(py, "import_local", (name,)),
                Import::Shipped(session, request) => {
                    host.call_method1(py, "import_shipped", (session.0, PyBytes::new(py, request)))
                }
            };
            imported.map(drop)
        })
    }

    fn call(
        &self,
        session: SessionId,
        inputs: &[Input],
        outputs: &[Output],
        call: ColocatedCall,
    ) -> Result<Outcome> {
        let read = |input: &Input| -> Result<Vec<_>> {
            let shard =
                |device| Ok((input.spec(device)?.clone(), device.0, input.read_blocking(device)?));
            input.devices().into_iter().map(shard).collect()
        };
        let inputs = inputs.iter().map(read).collect::<Result<Vec<_>>>()?;
        let host = self.host()?;
        with_python(|py| {
            let shard = |(spec, device, bytes): (ShardSpec, u32, Bytes)| {
                Ok((memory::spec(&spec), device, to_object(py, spec.dtype, bytes)?))
            };
            let inputs = inputs.into_iter().map(|shards| shards.into_iter().map(shard).collect());
            let inputs = inputs.collect::<PyResult<Vec<Vec<_>>>>()?;
            let devices: Vec<Vec<_>> =
                outputs.iter().map(|output| output.devices.iter().map(|d| d.0).collect()).collect();
            let pickle = call.pickle.map(|pickle| PyBytes::new(py, &pickle));
            let (function, logging) = ((call.function, pickle), PyBytes::new(py, &call.logging));
            let args = (session.0, call.interrupts, function, logging, inputs, devices);
            let results: Vec<Vec<Bound<'_, PyAny>>> =
                host.bind(py).call_method1("call", args)?.extract()?;
            let outputs = results.iter().zip(outputs).map(|(shards, output)| {
                shards.iter().map(|shard| from_object(output.spec.dtype, shard)).collect()
            });
            Ok(Outcome { outputs: outputs.collect::<PyResult<_>>()?, ..Outcome::default() })
        })
    }
}

/// Tells the controller that the colocated call of this thread is not stuck.
#[pyfunction]
pub fn note_progress() {
    PROGRESS.with_borrow(|progress| progress.iter().for_each(TaskProgress::step));
}

/// Counts the looks before which this process has read or written. A function that saves a
/// checkpoint does so on threads of its own, so nothing finer can be known of it.
fn count_io() -> impl FnMut() -> u64 {
    let (mut last, mut count) = (None, 0);
    move || {
        let text = std::fs::read_to_string("/proc/self/io").unwrap_or_default();
        let lines = text.lines().filter_map(|line| line.split_once("char: "));
        let bytes: u64 = lines.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
        count += u64::from(last.replace(bytes).is_some_and(|last| bytes >= last + LEAST_IO_BYTES));
        count
    }
}

/// Strings cross as lists of `bytes`, and everything else as shared memory.
fn to_object(py: Python<'_>, dtype: DType, bytes: Bytes) -> PyResult<Py<PyAny>> {
    if dtype != DType::String {
        return SharedBytes(bytes).into_py_any(py);
    }
    let strings = decode_strings(bytes).map_err(to_python)?;
    strings.iter().map(|string| PyBytes::new(py, string)).collect::<Vec<_>>().into_py_any(py)
}

fn from_object(dtype: DType, shard: &Bound<'_, PyAny>) -> PyResult<Bytes> {
    if dtype != DType::String {
        // SAFETY: the worker's Python gives a lease on a result that nothing else may change.
        return unsafe { memory::borrow(shard) };
    }
    Ok(encode_strings(shard.extract::<Vec<Vec<u8>>>()?.into_iter().map(Bytes::from).collect()))
}
