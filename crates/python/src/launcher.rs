//! What `byway.start` and `byway.connect` do just as `byway run` does.

use std::collections::HashMap;

use byway_cli::{attached, client_environment};
use pyo3::prelude::*;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("CLIENT_PLATFORMS", client_environment::PLATFORMS)?;
    module.add("STOP_LINE", attached::STOP)?;
    module.add_function(wrap_pyfunction!(attached_arguments, module)?)?;
    module.add_function(wrap_pyfunction!(ready_address, module)?)?;
    module.add_function(wrap_pyfunction!(grpc_variables, module)?)?;
    module.add_function(wrap_pyfunction!(bypass_proxy, module)?)
}

#[pyfunction]
fn attached_arguments(subcommand: &str) -> Vec<&str> {
    attached::arguments(subcommand)
}

/// The address in a line by which an attached child says that it is ready.
#[pyfunction]
fn ready_address(line: &str) -> Option<String> {
    let ready = attached::parse(line).filter(|(stage, _)| *stage == attached::Stage::Ready);
    ready.map(|(_, address)| address.to_string())
}

#[pyfunction]
fn grpc_variables(host: &str) -> HashMap<&'static str, String> {
    client_environment::for_grpc(host).into()
}

#[pyfunction]
fn bypass_proxy(host: &str) -> HashMap<&'static str, String> {
    [client_environment::bypass_proxy(host)].into()
}
