//! How a process finds out whether it can read the memory of another.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use serde::{Deserialize, Serialize};

/// The same for all processes that share a kernel, its process ids and its network.
static MACHINE: LazyLock<Option<String>> = LazyLock::new(|| {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = |kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).ok();
    Some(format!("{boot} {:?} {:?}", namespace("pid")?, namespace("net")?))
});

/// A random number in a process's memory.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Seal {
    /// Where the process id has its meaning.
    pub machine: String,
    /// The process.
    pub pid: u32,
    /// Where the number is.
    pub address: usize,
    /// The number.
    pub value: u64,
}

impl Seal {
    /// Puts a random number in `place`, unless this process cannot tell which machine it is on.
    pub fn set(place: &AtomicU64) -> Option<Self> {
        let (machine, value) = (MACHINE.clone()?, getrandom::u64().ok()? | 1);
        place.store(value, SeqCst);
        let (pid, address) = (std::process::id(), place.as_ptr().expose_provenance());
        Some(Self { machine, pid, address, value })
    }

    /// Whether its process id means the same here.
    pub fn is_local(&self) -> bool {
        MACHINE.as_ref() == Some(&self.machine)
    }
}

/// Where Yama lets only ancestors read this process, lets the descendants of `pid` do so too.
#[allow(unsafe_code)]
pub fn admit_readers(pid: u32) {
    // SAFETY: the call takes two numbers, and changes no memory. It fails where there is no Yama.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(pid)) };
}
