//! What the client package must do behind the back of the JAX client.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, FromRawFd};

use pyo3::prelude::*;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("CALLBACK_STREAM", byway_protocol::CALLBACK_STREAM)?;
    module.add("FIRST_PREFETCH_STREAM", byway_protocol::FIRST_PREFETCH_STREAM)?;
    module.add_function(wrap_pyfunction!(sever_connections, module)?)?;
    module.add_function(wrap_pyfunction!(crate::buffers::forward_buffers, module)?)?;
    module.add_function(wrap_pyfunction!(crate::buffers::raise_export_interrupt, module)?)?;
    module.add_function(wrap_pyfunction!(crate::host::concerns_xla, module)?)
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
