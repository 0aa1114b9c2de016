//! A worker that has lost its controller starts afresh, as the same process.
//!
//! Its threads may be stuck inside XLA, and its memory holds arrays that nobody will free. Executing
//! the command again clears both, and whoever watches the process id sees no change.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use byway_protocol::WorkerId;
use byway_worker::End;
use clap::Args;

use crate::flags::credentials::Access;

const FORMER_SLOT: &str = "BYWAY_FORMER_SLOT";

/// The flags of a worker that has its own way to its controller.
#[derive(Debug, Default, Args)]
pub struct Joining {
    /// The name, address or interface at which the other workers reach this one [default: the
    /// address from which it reaches the controller]
    #[arg(long, value_name = "HOST")]
    pub advertise: Option<String>,
    /// Exit when the controller is lost, instead of waiting for it to be back
    #[arg(long)]
    pub no_rejoin: bool,
    #[command(flatten)]
    pub access: Access,
}

/// This process's command, as it was before the engine and the user's code could change anything.
pub struct Restart(Command);

/// The slot that this process had before it started afresh.
pub fn former_slot() -> Option<WorkerId> {
    std::env::var(FORMER_SLOT).ok()?.parse().ok().map(WorkerId)
}

impl Restart {
    /// `args` are those after the command's own name.
    pub fn new(python: &Path, args: &[OsString]) -> Self {
        let mut command = Command::new(python);
        command.args(crate::process::AS_MODULE).args(args).env_clear().envs(std::env::vars_os());
        if let Ok(folder) = std::env::current_dir() {
            command.current_dir(folder);
        }
        Self(command)
    }

    /// Gives the exit code, unless the worker starts afresh.
    pub fn after(mut self, end: End, joining: &Joining) -> Result<i32> {
        match end {
            End::Released => Ok(0),
            End::Orphaned(slot, why) if !joining.no_rejoin => {
                tracing::warn!("{why}; starting afresh to join again");
                close_on_exec();
                let error = self.0.env(FORMER_SLOT, slot.to_string()).exec();
                Err(error).context("cannot start afresh")
            }
            End::Orphaned(_, why) | End::Failed(why) => Err(why.into()),
        }
    }
}

/// Gloo's sockets would otherwise stay open, and keep its peers waiting.
fn close_on_exec() {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
    for descriptor in descriptors.filter(|&descriptor| descriptor > libc::STDERR_FILENO) {
        // SAFETY: the call touches no memory, and the descriptor stays open for its owner.
        unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}
