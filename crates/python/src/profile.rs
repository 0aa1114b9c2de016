//! Profiles: the worker's tracer, and what the client package needs to make its files.

use std::path::PathBuf;

use bytes::Bytes;
use byway_profile::{Clock, Folder, Options, Tracer};
use byway_protocol::Result;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::{to_python, with_python};

/// jaxlib's profiler, through `byway/_worker/profiler.py`.
pub struct Xla;

type Files<'py> = Vec<(String, Bound<'py, PyBytes>)>;

impl Tracer for Xla {
    fn trace(&self, options: &Options, during: &mut (dyn FnMut() + Send)) -> Result<Bytes> {
        with_python(|py| {
            let module = py.import("byway._worker.profiler")?;
            let session = module.call_method1("start", (options.to_json(),))?;
            py.detach(during);
            Ok(Bytes::copy_from_slice(session.call_method0("stop")?.extract()?))
        })
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(align_profile, module)?)?;
    module.add_function(wrap_pyfunction!(save_profile, module)?)
}

/// Moves this process's XSpace to the origin of a trace.
#[pyfunction]
fn align_profile<'py>(
    py: Python<'py>,
    xspace: &[u8],
    origin_ns: i64,
    offset_ns: i64,
    error_ns: i64,
) -> PyResult<Bound<'py, PyBytes>> {
    let clock = Clock { origin_ns, offset_ns, error_ns };
    let aligned = py.detach(|| byway_profile::align(Bytes::copy_from_slice(xspace), clock));
    Ok(PyBytes::new(py, &aligned.map_err(to_python)?))
}

/// Writes files to a run folder.
#[pyfunction]
fn save_profile(
    py: Python<'_>,
    location: PathBuf,
    run: Option<String>,
    files: Files<'_>,
) -> PyResult<()> {
    let copy = |(name, file): (String, Bound<'_, PyBytes>)| (name, file.as_bytes().to_vec().into());
    let files = files.into_iter().map(copy).collect();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let save = async { Folder::open(&location, run).await?.write(files).await };
    py.detach(|| runtime.block_on(save)).map_err(to_python)
}
