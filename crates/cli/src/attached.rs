//! Both ends of the protocol between a `byway up` or `byway tunnel` and the process that owns it.
//!
//! The child prints `listening grpc://ADDRESS` and then `ready grpc://ADDRESS`. It stops when it
//! reads `stop`, or when its parent is gone. A line does what closing the pipe would do, also while
//! a fork of the parent holds that open.

use std::io::{self, BufRead, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use byway_transport::Address;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getppid};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::process;

/// The line that stops the child.
pub const STOP: &str = "stop";

const FLAGS: [&str; 2] = ["--attached", "--port=0"];

/// How far the child has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It takes connections.
    Listening,
    /// It serves clients.
    Ready,
}

/// The parent's end. Dropping it stops the child and waits for it.
pub(crate) struct Attached {
    pub process: Child,
    output: io::BufReader<ChildStdout>,
}

/// What Python is given to run a subcommand as such a child.
pub fn arguments(subcommand: &str) -> Vec<&str> {
    [&process::AS_MODULE[..], &[subcommand], &FLAGS].concat()
}

/// What a line of the child's output announces, if anything.
pub fn parse(line: &str) -> Option<(Stage, Address)> {
    let (word, address) = line.trim_end().split_once(" grpc://")?;
    let stage = [Stage::Listening, Stage::Ready].into_iter().find(|stage| stage.word() == word)?;
    Some((stage, address.parse().ok()?))
}

impl Stage {
    fn word(self) -> &'static str {
        match self {
            Self::Listening => "listening",
            Self::Ready => "ready",
        }
    }
}

impl Attached {
    pub fn command(python: &Path, subcommand: &str) -> Command {
        let mut command = process::byway(python, subcommand);
        command.args(FLAGS).stdin(Stdio::piped()).stdout(Stdio::piped());
        command
    }

    pub fn start(mut command: Command) -> io::Result<Self> {
        let mut process = command.spawn()?;
        let output = io::BufReader::new(process.stdout.take().expect("it is piped"));
        Ok(Self { process, output })
    }

    /// Has the child kill this process group if its parent goes without a word.
    pub fn adopt(&mut self, group: Pid) {
        self.tell(&format!("adopt {group}"));
    }

    /// The address in its next announcement. If it ends first, it has said why.
    pub fn next_address(&mut self) -> Option<Address> {
        let mut lines = (&mut self.output).lines().map_while(Result::ok);
        lines.find_map(|line| parse(&line)).map(|(_, address)| address)
    }

    fn tell(&mut self, line: &str) {
        let _ = self.process.stdin.as_mut().map(|stdin| writeln!(stdin, "{line}"));
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.tell(STOP);
        // It may have been suspended.
        if let Ok(None) = self.process.try_wait() {
            let _ = kill(Pid::from_raw(self.process.id() as i32), Signal::SIGCONT);
        }
        let _ = self.process.wait();
    }
}

pub(crate) fn announce(stage: Stage, address: SocketAddr) {
    let mut stdout = io::stdout();
    let _ = writeln!(stdout, "{} grpc://{address}", stage.word()).and_then(|()| stdout.flush());
}

/// Resolves when the parent says `stop` on stdin, or is gone. If it has said `adopt GROUP` and
/// goes without a `stop`, that process group is killed.
pub(crate) async fn orphaned() {
    let parent = getppid();
    // A fork of the parent may hold stdin open.
    let adopted = async {
        while getppid() == parent {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let (mut lines, mut group) = (BufReader::new(tokio::io::stdin()).lines(), None);
    let read = async {
        while let Ok(Some(line)) = lines.next_line().await {
            group = line.strip_prefix("adopt ").and_then(|id| id.parse().ok()).map(Pid::from_raw);
            if group.is_none() {
                break;
            }
        }
    };
    tokio::select! {
        () = read => {}
        () = adopted => {}
    }
    if let Some(group) = group {
        let _ = killpg(group, Signal::SIGKILL);
    }
}
