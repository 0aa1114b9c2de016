//! Starting processes so that none is left behind.
#![allow(unsafe_code)]

use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{getpid, getppid};

/// XLA's large buffers are several times cheaper to touch for the first time in huge pages.
const MALLOC_TUNABLES: &str = "glibc.malloc.hugetlb=1";

/// A `byway` subcommand in a process group of its own, which a terminal's Ctrl-C does not reach.
/// `-P` keeps the user's folder, whose files could hide real modules, off the import path.
pub fn byway(python: &Path, subcommand: &str) -> Command {
    let mut command = Command::new(python);
    command.args(["-P", "-m", "byway", subcommand]).process_group(0);
    let tunables = match std::env::var("GLIBC_TUNABLES") {
        // The last setting of each name holds.
        Ok(own) => format!("{MALLOC_TUNABLES}:{own}"),
        Err(_) => MALLOC_TUNABLES.into(),
    };
    command.env("GLIBC_TUNABLES", tunables);
    // A process outside the foreground group must still be able to write to the terminal.
    ignore(&mut command, &[Signal::SIGTTOU]);
    command
}

/// Has the child killed when the thread that starts it ends, however that happens.
pub fn die_with_parent(command: &mut Command) -> &mut Command {
    let parent = getpid();
    let arm = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() == parent { Ok(()) } else { Err(std::io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(arm) }
}

/// Has the child start with these signals ignored.
pub fn ignore<'a>(command: &'a mut Command, signals: &'static [Signal]) -> &'a mut Command {
    let ignore = move || {
        for &number in signals {
            // SAFETY: ignoring a signal installs no code.
            unsafe { signal(number, SigHandler::SigIgn) }?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure only makes system calls.
    unsafe { command.pre_exec(ignore) }
}

/// An upload allocates and frees a few MiB at a time. By default glibc gives them back to the
/// system as often, which then clears them anew.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls only change two of the allocator's numbers, under its own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
    }
}

/// Gloo takes a socket for each pair of devices, which soon passes the usual soft limit.
pub fn raise_file_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// How a process ended, as the rest of a sentence about it.
pub fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal().and_then(|number| Signal::try_from(number).ok())) {
        (Some(code), _) => format!("exited with code {code}"),
        (_, Some(signal)) => format!("was killed by {signal}"),
        _ => format!("ended with {status}"),
    }
}

/// The code that a shell would report.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// Writes one whole line to stderr, and does not mind if nobody reads it.
pub fn say(line: std::fmt::Arguments<'_>) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Whether this process was started with the signal ignored, as `nohup` does.
pub fn is_ignored(number: i32) -> bool {
    // SAFETY: a zeroed `sigaction` is valid, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
