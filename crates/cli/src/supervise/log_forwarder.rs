//! Carries the output of a worker that has no supervisor to its controller.
//!
//! The log forwarder is a child process that reads the worker's stdout and stderr, so it also gets the last
//! lines of one that crashes. All that it reads still reaches the stderr that the worker was given.
#![allow(unsafe_code)]

use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use byway_protocol::{AdminRequest, Output, WorkerId};
use byway_transport::{Address, AdminClient, Credentials};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::time::timeout;

use super::local::LINE_BYTES;

/// Set by a supervisor, which reads its workers' output itself.
pub const SUPERVISED: &str = "BYWAY_SUPERVISED";

/// Begins the line in which the worker tells the log forwarder its id.
const SLOT_LINE: &str = "\0worker ";

/// How many lines are kept while the controller cannot be told.
const BACKLOG: usize = 1000;

/// How often the log forwarder looks whether the worker lives, whose own children may hold the pipe open.
const TICK: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it gives this process its stdout and stderr back.
pub struct LogForwarder {
    pid: Pid,
    streams: [OwnedFd; 2],
}

impl LogForwarder {
    /// This process must have no other thread yet. The first process of a container gets no log forwarder,
    /// which would be killed with it and take its last lines along.
    pub fn start(controller: &Address, credentials: Option<&Credentials>) -> Result<Option<Self>> {
        let worker = getpid();
        if std::env::var_os(SUPERVISED).is_some() || worker.as_raw() == 1 {
            return Ok(None);
        }
        let (reader, writer) = std::io::pipe()?;
        let streams = [
            std::io::stdout().as_fd().try_clone_to_owned()?,
            std::io::stderr().as_fd().try_clone_to_owned()?,
        ];
        // SAFETY: there is only this thread, and the child never returns into its caller.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            redirect([&writer, &writer]);
            return Ok(Some(Self { pid: child, streams }));
        }
        drop(writer);
        for number in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            // SAFETY: ignoring a signal installs no code.
            let _ = unsafe { signal(number, SigHandler::SigIgn) };
        }
        let _ = crate::process::block_on(relay(reader.into(), worker, controller, credentials));
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(0) }
    }
}

impl Drop for LogForwarder {
    fn drop(&mut self) {
        redirect([&self.streams[0], &self.streams[1]]);
        let began = Instant::now();
        while waitpid(self.pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
            && began.elapsed() < 2 * TIMEOUT
        {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Tells the log forwarder which worker it serves.
pub fn announce_slot(worker: WorkerId) {
    crate::process::say(format_args!("{SLOT_LINE}{worker}"));
}

fn redirect(streams: [&impl AsRawFd; 2]) {
    for (stream, standard) in streams.into_iter().zip([libc::STDOUT_FILENO, libc::STDERR_FILENO]) {
        // SAFETY: both descriptors are open, and stay so.
        unsafe { libc::dup2(stream.as_raw_fd(), standard) };
    }
}

async fn relay(
    output: OwnedFd,
    pid: Pid,
    controller: &Address,
    credentials: Option<&Credentials>,
) -> Result<i32> {
    let mut output = pipe::Receiver::from_owned_fd(output)?;
    let (mut unread, mut lines) = (Vec::new(), Vec::new());
    let (mut slot, mut link) = (None, None);
    let mut is_over = false;
    while !is_over {
        unread.reserve(64 << 10);
        let is_orphan = getppid() != pid;
        let count = timeout(TICK, output.read_buf(&mut unread)).await;
        is_over = is_orphan || matches!(count, Ok(Ok(0) | Err(_)));
        while let Some(line) = next_line(&mut unread, is_over) {
            match line.split_once(SLOT_LINE) {
                Some((_, id)) => slot = id.parse().ok().map(WorkerId),
                None => {
                    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
                    lines.push(line);
                }
            }
        }
        if let Some(worker) = slot.filter(|_| is_over || !lines.is_empty()) {
            let pid = pid.as_raw() as u32;
            let output = Output { worker, pid, lines: lines.clone(), has_ended: is_over };
            let write = async {
                let mut client = match link.take() {
                    Some(client) => client,
                    None => AdminClient::connect(controller, credentials).await?,
                };
                client.call(&AdminRequest::WriteLogs(output)).await.map(|()| client)
            };
            if let Ok(Ok(client)) = timeout(TIMEOUT, write).await {
                (link, lines) = (Some(client), Vec::new());
            }
        }
        lines.drain(..lines.len().saturating_sub(BACKLOG));
    }
    Ok(0)
}

fn next_line(unread: &mut Vec<u8>, is_over: bool) -> Option<String> {
    let most = unread.len().min(LINE_BYTES);
    let end = unread[..most].iter().position(|&byte| byte == b'\n').map(|index| index + 1);
    let end = end.or((most == LINE_BYTES || (is_over && most > 0)).then_some(most))?;
    Some(String::from_utf8_lossy(unread.drain(..end).as_slice()).trim_end().to_owned())
}
