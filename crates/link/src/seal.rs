//! Reading the memory of another process of this machine, where the system allows it.

use std::io::IoSliceMut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

/// The kernel copies less than 2 GiB in one call.
const STEP_BYTES: usize = 1 << 30;

/// The same for all processes that share a kernel, its process ids and its network.
static MACHINE: LazyLock<Option<String>> = LazyLock::new(|| {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = |kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).ok();
    Some(format!("{boot} {:?} {:?}", namespace("pid")?, namespace("net")?))
});

static LASTING: AtomicU64 = AtomicU64::new(0);

/// A random number in a process's memory, by which a reader knows that it reads the right one.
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

    /// One that holds until this process ends or [breaks it](Self::break_lasting).
    pub fn lasting() -> Option<Self> {
        static SEAL: LazyLock<Option<Seal>> = LazyLock::new(|| Seal::set(&LASTING));
        SEAL.clone()
    }

    /// Withdraws all that was lent under the lasting seal, for good.
    pub fn break_lasting() {
        LASTING.store(0, SeqCst);
    }

    /// Whether this process can read it, and finds it unchanged.
    pub fn holds(&self) -> bool {
        let mut value = [0; 8];
        MACHINE.as_ref() == Some(&self.machine)
            && self.read(self.address, &mut value)
            && u64::from_ne_bytes(value) == self.value
    }

    /// Copies out of the memory of its process, if it holds both before and after.
    pub fn copy(&self, address: usize, place: &mut [u8]) -> bool {
        let mut steps = place.chunks_mut(STEP_BYTES).zip((address..).step_by(STEP_BYTES));
        self.holds() && steps.all(|(step, from)| self.read(from, step)) && self.holds()
    }

    fn read(&self, base: usize, into: &mut [u8]) -> bool {
        let (pid, len) = (Pid::from_raw(self.pid.cast_signed()), into.len());
        process_vm_readv(pid, &mut [IoSliceMut::new(into)], &[RemoteIoVec { base, len }]) == Ok(len)
    }
}

/// Where Yama lets only ancestors read this process, lets the descendants of `pid` do so too.
#[allow(unsafe_code)]
pub fn admit_readers(pid: u32) {
    // SAFETY: the call takes two numbers, and changes no memory. It fails where there is no Yama.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(pid)) };
}
