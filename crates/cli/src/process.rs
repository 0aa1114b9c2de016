//! This process and its children: starting them so that none is left behind, and ending.
#![allow(unsafe_code)]

use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{getpid, getppid};

/// The exit code of a process that has met a bug of its own, as in `sysexits.h`.
const SOFTWARE_ERROR: i32 = 70;

/// What Python is given to run the `byway` command. `-P` keeps the user's folder, whose files could
/// hide real modules, off the import path.
pub const AS_MODULE: [&str; 3] = ["-P", "-m", "byway"];

/// A `byway` subcommand in a process group of its own, which a terminal's Ctrl-C does not reach.
pub fn byway(python: &Path, subcommand: &str) -> Command {
    let mut command = Command::new(python);
    command.args(AS_MODULE).arg(subcommand).process_group(0);
    crate::tunables::apply(&mut command);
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

/// Has glibc keep one arena for each core, and not eight. Each loss gives a worker new threads, which
/// would spread over all arenas, and each arena keeps about as much as it has ever held.
pub fn limit_arenas() {
    #[cfg(target_env = "gnu")]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // SAFETY: the call only changes one of the allocator's numbers, under its own lock.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, cores.max(4) as i32) };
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

/// Everything but launches runs on this one thread, so that no message waits for a thread to wake.
pub fn block_on(main: impl Future<Output = Result<i32>>) -> Result<i32> {
    raise_file_limit();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // XLA compiles on these threads, and recurses deeply.
    let runtime = builder.enable_all().thread_stack_size(16 << 20).build()?;
    let outcome = runtime.block_on(main);
    runtime.shutdown_background();
    outcome
}

/// Ends the process at any panic. The runtime would only end that one task, and a controller without
/// one of its tasks may leave every client waiting.
pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        say(format_args!("byway: the controller has stopped because of a bug in byway"));
        // SAFETY: it only ends the process. Python's exit handlers must not run from this thread.
        unsafe { libc::_exit(SOFTWARE_ERROR) }
    }));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_a_task_ends_the_process_with_a_message() {
        if std::env::var_os("BYWAY_TEST_PANIC").is_some() {
            exit_on_panic();
            let _ = block_on(async {
                Ok(tokio::spawn(async { panic!("oh") }).await.map_or(0, |()| 0))
            });
            return;
        }
        let mut this = Command::new(std::env::current_exe().unwrap());
        let ended =
            this.args(["a_panic_in_a_task", "--nocapture"]).env("BYWAY_TEST_PANIC", "1").output();
        let std::process::Output { status, stderr, .. } = ended.unwrap();
        assert_eq!(status.code(), Some(SOFTWARE_ERROR));
        assert!(String::from_utf8_lossy(&stderr).contains("stopped because of a bug"));
    }
}
