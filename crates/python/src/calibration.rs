//! Calibration: the bindings of `byway.calibration`, and the worker's half of the feature.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use byway_calibration::launches::Launches;
use byway_calibration::sinks::{self, SinkId};
use byway_calibration::{Error, Method, Options, ffi};
use byway_protocol::{decode, encode};
use byway_worker::{Feature, blocking};
use futures_util::future::BoxFuture;
use pyo3::exceptions::{PyKeyError, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::errors::with_python;

pyo3::create_exception!(
    byway.calibration,
    UnknownNameError,
    PyKeyError,
    "No value was observed under a name."
);

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let (py, unknown_name) = (module.py(), module.py().get_type::<UnknownNameError>());
    // `KeyError` would show its message as a quoted key.
    let plain = py.get_type::<pyo3::exceptions::PyBaseException>().getattr("__str__")?;
    unknown_name.setattr("__str__", plain)?;
    module.add("UnknownNameError", unknown_name)?;
    module.add("CALIBRATION_METHODS", Method::ALL.map(Method::name))?;
    module.add_function(wrap_pyfunction!(staged_calibration_handlers, module)?)?;
    module.add_class::<Sink>()?;
    module.add_class::<Statistics>()
}

/// Keeps the statistics that a worker's programs count.
pub struct Saver(&'static Launches);

impl Saver {
    pub fn new() -> byway_protocol::Result<Self> {
        with_python(register_handlers).map(|()| Self(Launches::start()))
    }
}

impl Feature for Saver {
    fn query(self: Arc<Self>, body: Bytes) -> BoxFuture<'static, byway_protocol::Result<Bytes>> {
        let failure = |error: Error| byway_protocol::Error::invalid(error.to_string());
        Box::pin(blocking(move || Ok(encode(&self.0.collect(decode(&body)?).map_err(failure)?))))
    }

    fn count(&self, counters: &mut byway_protocol::Counters) {
        counters.calibrations = self.0.count() as u64;
    }
}

/// Keeps the statistics that programs on this process's own devices count.
#[pyclass(frozen, module = "byway._native", name = "CalibrationSink")]
struct Sink(SinkId);

#[pymethods]
impl Sink {
    #[new]
    fn new(py: Python<'_>, id: u64) -> PyResult<Self> {
        register_handlers(py)?;
        sinks::open(SinkId(id));
        Ok(Self(SinkId(id)))
    }

    /// What it has counted, together with the encoded statistics of a cluster.
    fn read(&self, py: Python<'_>, cluster: Option<&[u8]>) -> PyResult<Statistics> {
        let read = || {
            let mut all = sinks::read(self.0)?;
            if let Some(encoded) = cluster {
                all.merge(byway_calibration::Statistics::decode(encoded)?)?;
            }
            Ok(Statistics(all))
        };
        py.detach(read).map_err(raise)
    }

    fn close(&self) {
        sinks::close(self.0);
    }
}

#[pyclass(frozen, eq, module = "byway._native", name = "CalibrationStatistics")]
#[derive(PartialEq)]
struct Statistics(byway_calibration::Statistics);

#[pymethods]
impl Statistics {
    #[new]
    fn new(encoded: &[u8]) -> PyResult<Self> {
        byway_calibration::Statistics::decode(encoded).map(Self).map_err(raise)
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyBytes>,) {
        (PyBytes::new(py, &self.0.encode()),)
    }

    #[staticmethod]
    fn load(py: Python<'_>, paths: Vec<PathBuf>) -> PyResult<Self> {
        let mut all = byway_calibration::Statistics::default();
        let load = |path: &PathBuf| all.merge(byway_calibration::Statistics::load(path)?);
        py.detach(|| paths.iter().try_for_each(load)).map_err(raise)?;
        Ok(Self(all))
    }

    #[staticmethod]
    fn check_writable(path: PathBuf) -> PyResult<()> {
        byway_calibration::check_writable(&path).map_err(raise)
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.save(&path)).map_err(raise)
    }

    fn names(&self) -> Vec<&String> {
        self.0.0.keys().collect()
    }

    fn range(
        &self,
        py: Python<'_>,
        name: &str,
        method: &str,
        percentiles: (f32, f32),
        num_bits: i64,
        symmetric: bool,
    ) -> PyResult<(f64, f64)> {
        let (min_percentile, max_percentile) = percentiles;
        let options = Options { min_percentile, max_percentile, num_bits, symmetric };
        py.detach(|| self.0.range(name, method.parse()?, &options)).map_err(raise)
    }

    fn summary<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyDict>> {
        let (summary, parts) = (self.0.summary(name).map_err(raise)?, PyDict::new(py));
        let channels = summary.channels.iter().map(|c| c.map_or([f32::NAN; 2], |e| [e.min, e.max]));
        let totals =
            summary.totals.map(|t| (t.finite, t.nan, t.negative_infinity, t.positive_infinity));
        let histogram = summary.histogram.as_ref().map(|h| (h.lower, h.width, &h.counts));
        parts.set_item("extremes", summary.extremes.map(|both| (both.min, both.max)))?;
        parts.set_item("batches", summary.average.map(|sums| sums.batches))?;
        parts.set_item("channels", channels.collect::<Vec<_>>())?;
        parts.set_item("totals", totals)?;
        parts.set_item("histogram", histogram)?;
        Ok(parts)
    }
}

/// Tells this process's XLA of the saver's handlers, once.
fn register_handlers(py: Python<'_>) -> PyResult<()> {
    static DONE: OnceLock<()> = OnceLock::new();
    if DONE.get().is_none() {
        let jax_ffi = py.import("jax.ffi")?;
        let pointer = py.import("ctypes")?.getattr("c_void_p")?;
        for (name, handler) in ffi::HANDLERS {
            let capsule =
                jax_ffi.call_method1("pycapsule", (pointer.call1((handler as usize,))?,))?;
            jax_ffi.call_method1("register_ffi_target", (name, capsule, "cpu"))?;
        }
        let _ = DONE.set(());
    }
    Ok(())
}

/// The names and addresses of the saver's handlers for CUDA, given those of the driver's functions.
#[pyfunction]
#[allow(unsafe_code)]
fn staged_calibration_handlers(
    to_host: usize,
    to_device: usize,
    wait: usize,
) -> Vec<(&'static str, usize)> {
    // SAFETY: `byway.calibration._staging` has looked them up, and ctypes never unloads a library.
    unsafe { ffi::use_driver(to_host, to_device, wait) };
    ffi::STAGED_HANDLERS.map(|(name, handler)| (name, handler as usize)).into()
}

fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        // With a number, Python picks the subclass, such as `FileNotFoundError`.
        Error::Io { cause, .. } => match cause.raw_os_error() {
            Some(number) => {
                PyOSError::new_err((number, message.replace(&format!(" (os error {number})"), "")))
            }
            None => PyOSError::new_err(message),
        },
        Error::UnknownName(_) => UnknownNameError::new_err(message),
        Error::Invalid(_) => PyValueError::new_err(message),
    }
}
