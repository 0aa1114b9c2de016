//! Reading the memory of another process of this machine, where the system allows it.

use std::io::IoSliceMut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use byway_protocol::ReadToken;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

/// The kernel copies less than 2 GiB in one call.
const STEP_BYTES: usize = 1 << 30;

/// The same for all processes that share a kernel, its process ids and its network.
static MACHINE: LazyLock<Option<String>> = LazyLock::new(|| {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = |kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).ok();
    Some(format!("{boot} {:?} {:?}", namespace("pid")?, namespace("net")?))
});

static PROCESS_TOKEN: AtomicU64 = AtomicU64::new(0);

/// Puts a random number in `place`, unless this process cannot tell which machine it is on.
pub fn issue(place: &AtomicU64) -> Option<ReadToken> {
    let (machine, value) = (MACHINE.clone()?, getrandom::u64().ok()? | 1);
    place.store(value, SeqCst);
    let (pid, address) = (std::process::id(), place.as_ptr().expose_provenance());
    Some(ReadToken { machine, pid, address, value })
}

/// A token that is valid until this process ends or [revokes it](revoke_process_token).
pub fn process_token() -> Option<ReadToken> {
    static TOKEN: LazyLock<Option<ReadToken>> = LazyLock::new(|| issue(&PROCESS_TOKEN));
    TOKEN.clone()
}

/// Ends every lease under the process's token, for good.
pub fn revoke_process_token() {
    PROCESS_TOKEN.store(0, SeqCst);
}

/// Whether this process can read the token's number, and finds it unchanged.
pub fn is_valid(token: &ReadToken) -> bool {
    let mut value = [0; 8];
    MACHINE.as_ref() == Some(&token.machine)
        && read(token, token.address, &mut value)
        && u64::from_ne_bytes(value) == token.value
}

/// Copies out of the memory of the token's process, if the token is valid both before and after.
pub fn copy(token: &ReadToken, address: usize, place: &mut [u8]) -> bool {
    let mut steps = place.chunks_mut(STEP_BYTES).zip((address..).step_by(STEP_BYTES));
    is_valid(token) && steps.all(|(step, from)| read(token, from, step)) && is_valid(token)
}

fn read(token: &ReadToken, base: usize, into: &mut [u8]) -> bool {
    let (pid, len) = (Pid::from_raw(token.pid.cast_signed()), into.len());
    process_vm_readv(pid, &mut [IoSliceMut::new(into)], &[RemoteIoVec { base, len }]) == Ok(len)
}

/// Where Yama lets only ancestors read this process, lets the descendants of `pid` do so too.
#[allow(unsafe_code)]
pub fn admit_readers(pid: u32) {
    // SAFETY: the call takes two numbers, and changes no memory. It fails where there is no Yama.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(pid)) };
}
