//! The part of a checkpoint that the client writes itself.
#![allow(unsafe_code)]

use byway_array::{DType, Shape};
use byway_checkpoint::{Format, HostArray, S3Access, Zarr};
use byway_protocol::Error;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use crate::memory;

/// A name, the name of a dtype, a shape, a size for its chunks, and a `byway._worker.shards.Lease`.
type Described<'py> = (String, String, Vec<usize>, Option<usize>, Bound<'py, PyAny>);

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(s3_access, module)?)?;
    module.add_function(wrap_pyfunction!(save_host_arrays, module)?)
}

/// A key's id, its secret and the token of its session.
type Keys = (String, String, Option<String>);

/// A bucket's endpoint unless that is Amazon's, its region, and keys for it.
#[pyfunction]
fn s3_access(py: Python<'_>, bucket: &str) -> PyResult<(Option<String>, String, Keys)> {
    let access = py.detach(|| byway_checkpoint::s3_access(bucket));
    let S3Access { endpoint, region, keys } =
        access.map_err(|error| PyOSError::new_err(error.to_string()))?;
    Ok((endpoint, region, (keys.key_id.clone(), keys.secret_key.clone(), keys.token.clone())))
}

/// Adds arrays to the folder of an Orbax checkpoint, and returns once they are durable.
#[pyfunction]
fn save_host_arrays(
    py: Python<'_>,
    location: &str,
    arrays: Vec<Described<'_>>,
    layout: (bool, bool, Option<i32>),
    attempt: u64,
) -> PyResult<()> {
    let failure = |error: Error| PyOSError::new_err(format!("saving to {location}: {error}"));
    let parse = |(name, dtype, shape, chunk_bytes, lease): Described<'_>| {
        let unknown = || failure(Error::invalid(format!("{name:?} has the unknown dtype {dtype}")));
        let dtype = DType::from_name(&dtype).ok_or_else(unknown)?;
        let shape = Shape::new(shape).map_err(|error| failure(error.into()))?;
        // SAFETY: the package gives a lease on a copy that it made for this save.
        let bytes = unsafe { memory::borrow(&lease)? };
        Ok(HostArray { name, dtype, shape, chunk_bytes, bytes })
    };
    let arrays = arrays.into_iter().map(parse).collect::<PyResult<Vec<_>>>()?;
    let (ocdbt, zarr3, zstd) = layout;
    let format = Format::Zarr(Zarr { ocdbt, zarr3, zstd });
    py.detach(|| byway_checkpoint::save_host_arrays(location, &arrays, &format, attempt))
        .map_err(failure)
}
