//! Lets only the cluster's workers connect to Gloo.
//!
//! Gloo takes any connection that names a sequence number, and has no hook to refuse one. So jaxlib's
//! calls of `accept` are led here, through its table of imported functions. gRPC, the other listener
//! in jaxlib, calls `accept4`. A refused connection is closed before Gloo has seen it.

use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::FromRawFd;
use std::sync::{LazyLock, OnceLock};

use byway_protocol::{ControllerRequest, Result, decode};
use byway_transport::ConnectionFilter;
use libc::{c_int, sockaddr, socklen_t};

use super::imports;
use crate::Uplink;

static FILTER: LazyLock<ConnectionFilter> = LazyLock::new(ConnectionFilter::default);

/// Filters the connections of every Gloo in this process from now on. Returns whether it could.
pub fn install() -> bool {
    static IS_INSTALLED: OnceLock<bool> = OnceLock::new();
    // SAFETY: the function has the type of `accept`, and keeps its contract.
    *IS_INSTALLED.get_or_init(|| unsafe { imports::replace("/jaxlib/", c"accept", accept as _) })
}

/// Learns who the workers are by now. A peer connects only after it has read this worker's address
/// in the rendezvous store, so it is enough to call this before each entry there.
pub async fn refresh(uplink: &Uplink) -> Result<()> {
    FILTER.allow(decode(&uplink.ask(ControllerRequest::Allowlist).await?)?);
    Ok(())
}

/// Gloo's listener is TCP and does not block. After a refusal Gloo is told that nobody waits, so
/// that a flood does not keep its thread from the other sockets. Epoll reports the next connection.
unsafe extern "C" fn accept(listener: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
    // SAFETY: the caller has met the conditions of `accept`.
    let accepted = unsafe { libc::accept(listener, address, len) };
    // SAFETY: the call touches no memory.
    let blocks = || unsafe { libc::fcntl(listener, libc::F_GETFL) } & libc::O_NONBLOCK == 0;
    if accepted < 0 || !super::is_listener(listener) || blocks() {
        return accepted;
    }
    // SAFETY: the descriptor is new, and nothing else knows it yet.
    let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(accepted) });
    if FILTER.admits(&socket) {
        return accepted;
    }
    drop(ManuallyDrop::into_inner(socket));
    nix::errno::Errno::EAGAIN.set();
    -1
}
