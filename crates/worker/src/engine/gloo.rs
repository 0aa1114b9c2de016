//! What Gloo has no call for: refusing a connection, and aborting.
//!
//! It is aborted by shutting down its sockets and no others, and then timing out the waits that are
//! left. Each engine's Gloo has one epoll instance. Its listener and all its connections are
//! registered there, and `/proc` lists them.
#![allow(unsafe_code)]

mod abort;
pub(crate) mod admission;
mod backoff;
mod clock;
mod imports;
pub(crate) mod waits;

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// The epoll instance of one engine's Gloo. It is valid while that engine lives.
pub struct Sockets {
    epoll: RawFd,
    owner: abort::Owner,
}

impl Sockets {
    /// Runs `start`, and finds the Gloo that it has made by its new listener.
    pub fn made_by<T>(start: impl FnOnce() -> T) -> (T, Option<Self>) {
        static STARTING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _alone = STARTING.lock();
        let known: HashSet<u64> = listeners().map(|(_, inode)| inode).collect();
        let owner = abort::Owner::default();
        let started = owner.enter(start);
        let listener = listeners().find(|(_, inode)| !known.contains(inode));
        (started, listener.map(|(epoll, _)| Self { epoll, owner }))
    }

    /// Runs a call in which XLA may wait for this Gloo on the calling thread, so that
    /// [`shut_down`](Self::shut_down) ends that wait too.
    pub fn enter<T>(&self, call: impl FnOnce() -> T) -> T {
        self.owner.enter(call)
    }

    /// Warns if anyone may connect to it.
    pub fn check_admission(&self) {
        if !admission::install() {
            tracing::warn!("this jaxlib's Gloo cannot be made to refuse other users and machines");
        }
    }

    /// Has its connections break when the other machine has been silent for this long. Two workers
    /// that lose each other but not their controller would otherwise wait for Gloo's 30 minutes.
    /// Each connection inherits this from the listener at one of its ends.
    pub fn keep_alive(&self, silence_timeout: Duration) {
        for listener in self.sockets().filter(|socket| is_listener(socket.as_raw_fd())) {
            let _ = byway_transport::keep_alive(&listener, silence_timeout, true);
        }
    }

    /// Fails every collective of this Gloo, now and for good.
    pub fn shut_down(&self) {
        for socket in self.sockets().filter(|socket| !is_listener(socket.as_raw_fd())) {
            // SAFETY: the call touches no memory, and the descriptor is our own.
            unsafe { libc::shutdown(socket.as_raw_fd(), libc::SHUT_RDWR) };
        }
        self.owner.abort(self.epoll);
    }

    fn sockets(&self) -> impl Iterator<Item = File> {
        registered(self.epoll).into_iter().filter_map(|(number, inode)| duplicate(number, inode))
    }
}

/// Our own descriptor for a file, if the number still names it. Gloo may have closed it since it
/// was listed, and the number may by now be that of the link to the controller.
fn duplicate(number: RawFd, inode: u64) -> Option<File> {
    // SAFETY: the call touches no memory, and fails if the number is not open.
    let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) };
    // SAFETY: the descriptor is new, and nothing else owns it.
    let file = (copy >= 0).then(|| unsafe { File::from_raw_fd(copy) })?;
    file.metadata().is_ok_and(|found| found.ino() == inode).then_some(file)
}

/// Each TCP listener that an epoll instance watches, as that instance and the listener's inode.
fn listeners() -> impl Iterator<Item = (RawFd, u64)> {
    let is_epoll = |entry: &fs::DirEntry| {
        fs::read_link(entry.path())
            .is_ok_and(|target| target.as_os_str() == "anon_inode:[eventpoll]")
    };
    let epolls = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().filter(is_epoll);
    epolls.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).flat_map(|epoll| {
        let watched = registered(epoll).into_iter().filter(|&(socket, _)| is_listener(socket));
        watched.map(move |(_, inode)| (epoll, inode))
    })
}

/// The descriptors in an epoll instance, each with its inode.
fn registered(epoll: RawFd) -> Vec<(RawFd, u64)> {
    let parse = |line: &str| {
        let descriptor = line.strip_prefix("tfd:")?.split_whitespace().next()?.parse().ok()?;
        let inode = line.split_whitespace().find_map(|word| word.strip_prefix("ino:"))?;
        Some((descriptor, u64::from_str_radix(inode, 16).ok()?))
    };
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{epoll}")).unwrap_or_default();
    info.lines().filter_map(parse).collect()
}

fn is_listener(socket: RawFd) -> bool {
    let option = |name| {
        let (mut value, mut len) = (0, size_of::<libc::c_int>() as libc::socklen_t);
        // SAFETY: `value` has room for `len` bytes. On a bad descriptor it stays 0.
        unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut len)
        };
        value
    };
    option(libc::SO_ACCEPTCONN) == 1 && option(libc::SO_PROTOCOL) == libc::IPPROTO_TCP
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    #[test]
    fn a_number_that_has_come_to_name_another_socket_is_left_alone() {
        let open =
            || File::from(std::os::fd::OwnedFd::from(UdpSocket::bind("127.0.0.1:0").unwrap()));
        let (listed, other) = (open(), open());
        let inode = listed.metadata().unwrap().ino();
        assert!(duplicate(listed.as_raw_fd(), inode).is_some());
        assert!(duplicate(other.as_raw_fd(), inode).is_none());
    }
}
