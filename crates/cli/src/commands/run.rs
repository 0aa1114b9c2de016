//! `byway run`: a command whose JAX uses a cluster, and that otherwise behaves as if run directly.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use byway_transport::Address;
use clap::Args;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp, tcgetpgrp};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

use crate::attached::Attached;
use crate::client_environment::point_at;
use crate::flags::cluster::Cluster;
use crate::flags::credentials::Access;
use crate::flags::user_code::UserCode;
use crate::process;
use crate::supervise::preemption::Grace;
use crate::supervise::scheduler::Scheduler;

const FORWARDED: [i32; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

#[derive(Debug, Args)]
pub struct RunArgs {
    /// Use the cluster at this address instead of starting one
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["Cluster", "Scheduler"])]
    pub connect: Option<Address>,
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub code: UserCode,
    #[command(flatten)]
    pub cluster: Cluster,
    #[command(flatten)]
    pub grace: Grace,
    #[command(flatten)]
    pub scheduler: Scheduler,
    /// The command, such as `python train.py`
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

/// `flags` are those for a private cluster.
pub fn main(args: RunArgs, flags: Vec<OsString>, python: &Path) -> Result<i32> {
    let RunArgs { connect, access, code, mut cluster, grace, scheduler, command } = args;
    let mut command = {
        let mut new = Command::new(&command[0]);
        new.args(&command[1..]);
        code.hand_to(&mut new);
        grace.hand_to(&mut new);
        new
    };
    let (name, helper) = match connect {
        Some(address) => {
            // The JAX client would retry in silence for minutes.
            let reach = async { Ok(access.connect(&address).await?.is_encrypted().into()) };
            if crate::process::block_on(reach)? == 0 {
                let error = point_at(&mut command, &address).exec();
                return Ok(cannot_run(&command, &error));
            }
            let mut tunnel = Attached::command(python, "tunnel");
            tunnel.arg("--credentials").args(access.path()).arg(address.to_string());
            ("tunnel", tunnel)
        }
        None => {
            scheduler.take_role(&mut cluster, python)?;
            cluster.check()?;
            let mut up = Attached::command(python, "up");
            up.args(flags);
            ("controller", up)
        }
    };
    let caught =
        FORWARDED.into_iter().filter(|&signal| signal != SIGHUP || !process::is_ignored(signal));
    let mut signals = SignalsInfo::<WithOrigin>::new(caught.chain([SIGCHLD]))?;
    let mut private =
        Attached::start(helper).with_context(|| format!("cannot start the {name}"))?;
    // The command starts while the workers do. Its first use of JAX waits for them.
    let Some(address) = private.next_address() else { return Ok(1) };
    let shares_terminal = is_foreground();
    if !shares_terminal {
        command.process_group(0);
    }
    let mut child = match process::die_with_parent(point_at(&mut command, &address)).spawn() {
        Ok(child) => child,
        Err(error) => return Ok(cannot_run(&command, &error)),
    };
    let pid = Pid::from_raw(child.id() as i32);
    if !shares_terminal {
        private.adopt(pid);
    }
    // What a terminal sends has reached the command already.
    let send = |signal| if shares_terminal { kill(pid, signal) } else { killpg(pid, signal) };
    let mut is_watching = true;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(process::exit_code(status));
        }
        if let Some(status) = private.process.try_wait()?.filter(|_| is_watching) {
            is_watching = false;
            // A command that has a session gets an error from it. One that has none would wait.
            let never_formed = private.next_address().is_none();
            if !never_formed || status.code().is_none() {
                process::say(format_args!("byway: the {name} {}", process::describe(status)));
            }
            if never_formed {
                let _ = send(Signal::SIGKILL);
                child.wait()?;
                return Ok(1);
            }
        }
        for origin in signals.wait().filter(|origin| origin.signal != SIGCHLD) {
            if !(shares_terminal && origin.cause == Cause::Kernel) {
                let _ = send(Signal::try_from(origin.signal)?);
            }
        }
    }
}

/// Whether this process's group has a terminal, which the command must then share to read from it.
fn is_foreground() -> bool {
    std::fs::File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}

/// Reports like a shell.
fn cannot_run(command: &Command, error: &std::io::Error) -> i32 {
    process::say(format_args!("byway: cannot run {}: {error}", command.get_program().display()));
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}
