//! `byway._native`: the Python extension. No other crate knows Python.
//!
//! It holds the `byway` command, the client package's way to the controller, and the worker's
//! engine, whose calls into jaxlib are in `byway/_worker/engine.py`.

mod buffers;
mod calibration;
mod checkpoint;
mod client;
mod colocated;
mod connection;
mod direct;
mod engine;
mod errors;
mod hlo;
mod host;
mod launcher;
mod memory;
mod platform;
mod profile;
mod session;
mod stacks;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use byway_worker::{Features, Platform, Reduction};
use pyo3::prelude::*;

struct Interpreter(PathBuf);

impl byway_cli::Host for Interpreter {
    fn python(&self) -> PathBuf {
        self.0.clone()
    }

    fn worker(
        &self,
        platform: &str,
        devices: Option<u32>,
        share: byway_cli::Share,
    ) -> byway_protocol::Result<(Arc<dyn Platform>, Features)> {
        let platform = Arc::new(platform::Jaxlib::new(platform, devices, share)?);
        let mut features = Features::new();
        features.insert(byway_protocol::COLOCATED, Arc::new(colocated::Colocated::default()));
        features.insert(byway_protocol::HOST, Arc::new(host::Host::default()));
        features.insert(byway_calibration::launches::FEATURE, Arc::new(calibration::Saver::new()?));
        features
            .insert(byway_profile::FEATURE, Arc::new(byway_profile::Capture::new(profile::Xla)));
        features.insert(byway_protocol::STACKS, Arc::new(stacks::Stacks::new()?));
        features.insert(byway_protocol::HASH, Arc::new(byway_worker::Hasher));
        features.insert(byway_protocol::PACKING, Arc::new(byway_worker::Packing(platform.clone())));
        features.insert(Reduction::NAME, Arc::new(Reduction::new(platform.clone())));
        features.insert(byway_worker::CHECKPOINT, Arc::new(byway_worker::Checkpoints::default()));
        Ok((platform, features))
    }
}

/// Runs the `byway` command and returns its exit code.
#[pyfunction]
fn main(py: Python<'_>, args: Vec<OsString>, python: PathBuf) -> i32 {
    py.detach(|| byway_cli::main(args, &Interpreter(python)))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", byway_protocol::VERSION)?;
    module.add("ClusterError", module.py().get_type::<errors::ClusterError>())?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(connection::parse_address, module)?)?;
    module.add_function(wrap_pyfunction!(colocated::note_progress, module)?)?;
    calibration::add_to(module)?;
    checkpoint::add_to(module)?;
    client::add_to(module)?;
    launcher::add_to(module)?;
    profile::register(module)?;
    module.add_class::<session::Session>()?;
    module.add_class::<connection::Connection>()?;
    module.add_class::<direct::Download>()?;
    module.add_class::<memory::SharedBytes>()?;
    module.add_class::<platform::Place>()
}
