//! `byway run`: a command whose JAX uses a cluster, and that otherwise behaves as if run directly.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Instant;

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
use crate::supervise::restarts::{self, Attempts, Wait};
use crate::supervise::scheduler::Scheduler;

const FORWARDED: [i32; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

/// After one of these, the command is not run again.
const STOPPING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

#[derive(Debug, Args)]
pub struct RunArgs {
    /// Use the cluster at this address instead of starting one
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["Cluster", "Scheduler"])]
    pub connect: Option<Address>,
    /// Run the command again if it fails, at most this often, once the cluster is whole
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub restarts: u32,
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

/// The command, and the cluster that it runs on.
struct Job {
    command: Command,
    address: Address,
    /// There is none for a cluster that JAX reaches directly.
    helper: Option<Helper>,
    signals: SignalsInfo<WithOrigin>,
    shares_terminal: bool,
    /// Whether one of [`STOPPING`] has come.
    is_stopping: bool,
}

/// A private cluster, or a tunnel.
struct Helper {
    name: &'static str,
    process: Attached,
    has_ended: bool,
}

/// How one attempt has ended.
enum Ending {
    Ran(ExitStatus),
    /// The command could not use its cluster or could not start, and this is the exit code.
    NotRun(i32),
}

/// `flags` are those for a private cluster.
pub fn main(args: RunArgs, flags: Vec<OsString>, python: &Path) -> Result<i32> {
    let RunArgs { connect, restarts, access, code, mut cluster, grace, scheduler, command } = args;
    let mut command = {
        let mut new = Command::new(&command[0]);
        new.args(&command[1..]).env(restarts::ATTEMPT, "1");
        code.hand_to(&mut new);
        grace.hand_to(&mut new);
        new
    };
    let mut direct = None;
    if let Some(address) = &connect {
        // The JAX client would retry in silence for minutes.
        let reach = async { Ok(access.connect(address).await?.is_encrypted().into()) };
        direct = (process::block_on(reach)? == 0).then_some(address);
    } else {
        scheduler.take_role(&mut cluster, python)?;
        cluster.check()?;
    }
    if let (Some(address), 0) = (direct, restarts) {
        let error = point_at(&mut command, address).exec();
        return Ok(cannot_run(&command, &error));
    }
    let caught =
        FORWARDED.into_iter().filter(|&signal| signal != SIGHUP || !process::is_ignored(signal));
    let signals = SignalsInfo::<WithOrigin>::new(caught.chain([SIGCHLD]))?;
    let open = || match (&connect, direct) {
        (_, Some(address)) => Ok(Some((address.clone(), None))),
        (Some(address), None) => {
            let mut tunnel = Attached::command(python, "tunnel");
            tunnel.arg("--credentials").args(access.path()).arg(address.to_string());
            Helper::start("tunnel", tunnel)
        }
        (None, _) => {
            let mut up = Attached::command(python, "up");
            up.args(&flags);
            Helper::start("controller", up)
        }
    };
    // The command starts while the workers do. Its first use of JAX waits for them.
    let Some((address, helper)) = open()? else { return Ok(1) };
    let shares_terminal = is_foreground();
    if !shares_terminal {
        command.process_group(0);
    }
    process::die_with_parent(&mut command);
    let mut job = Job { command, address, helper, signals, shares_terminal, is_stopping: false };
    let mut attempts = Attempts::new(restarts);
    loop {
        let began = Instant::now();
        let (status, group) = match job.run(attempts.number)? {
            (Ending::Ran(status), group) => (status, group),
            (Ending::NotRun(code), _) => return Ok(code),
        };
        let is_over = job.has_been_stopped() || status.signal() == Some(SIGINT);
        let pause = (!is_over).then(|| attempts.next(status, began.elapsed())).flatten();
        let Some(pause) = pause else { return Ok(process::exit_code(status)) };
        // What the attempt has left behind may hold its session, and so the workers' memory.
        group.into_iter().for_each(|group| _ = killpg(group, Signal::SIGKILL));
        match restarts::wait(pause, &job.address.clone(), connect.is_none(), || job.news())? {
            Wait::Ready => {}
            Wait::Stopped => return Ok(process::exit_code(status)),
            Wait::NeedsNewCluster => {
                if let Some(old) = job.helper.take() {
                    process::say(format_args!("byway: starting a new {}", old.name));
                }
                let Some(new) = open()? else { return Ok(process::exit_code(status)) };
                (job.address, job.helper) = new;
            }
        }
    }
}

impl Helper {
    /// Gives its address too, or nothing if it has ended at once and said why.
    fn start(name: &'static str, command: Command) -> Result<Option<(Address, Option<Self>)>> {
        let mut process =
            Attached::start(command).with_context(|| format!("cannot start the {name}"))?;
        let address = process.next_address();
        Ok(address.map(|address| (address, Some(Self { name, process, has_ended: false }))))
    }

    /// Whether it has just been found to have ended without ever serving a client.
    fn has_never_formed(&mut self) -> Result<bool> {
        let ended = self.process.process.try_wait()?.filter(|_| !self.has_ended);
        let Some(status) = ended else { return Ok(false) };
        self.has_ended = true;
        let never_formed = self.process.next_address().is_none();
        if !never_formed || status.code().is_none() {
            process::say(format_args!("byway: the {} {}", self.name, process::describe(status)));
        }
        Ok(never_formed)
    }
}

impl Job {
    /// Runs the command once. Also gives its process group, if it has had one of its own.
    fn run(&mut self, attempt: u64) -> Result<(Ending, Option<Pid>)> {
        let (command, shares_terminal) = (&mut self.command, self.shares_terminal);
        command.env(restarts::ATTEMPT, attempt.to_string());
        let mut child = match point_at(command, &self.address).spawn() {
            Ok(child) => child,
            Err(error) => return Ok((Ending::NotRun(cannot_run(command, &error)), None)),
        };
        let pid = Pid::from_raw(child.id() as i32);
        let group = (!shares_terminal).then_some(pid);
        if let Some((helper, group)) = self.helper.as_mut().zip(group) {
            helper.process.adopt(group);
        }
        let send = |signal| if shares_terminal { kill(pid, signal) } else { killpg(pid, signal) };
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok((Ending::Ran(status), group));
            }
            // A command that has a session gets an error from it. One that has none would wait.
            if self.helper.as_mut().map_or(Ok(false), Helper::has_never_formed)? {
                let _ = send(Signal::SIGKILL);
                child.wait()?;
                return Ok((Ending::NotRun(1), group));
            }
            for origin in self.signals.wait().filter(|origin| origin.signal != SIGCHLD) {
                self.is_stopping |= STOPPING.contains(&origin.signal);
                // What a terminal sends has reached the command already.
                if !(shares_terminal && origin.cause == Cause::Kernel) {
                    let _ = send(Signal::try_from(origin.signal)?);
                }
            }
        }
    }

    /// Takes the signals that have come while no command ran.
    fn has_been_stopped(&mut self) -> bool {
        self.is_stopping |= self.signals.pending().any(|origin| STOPPING.contains(&origin.signal));
        self.is_stopping
    }

    /// What ends the wait for the next attempt, whatever the cluster says.
    fn news(&mut self) -> Option<Wait> {
        if self.has_been_stopped() {
            return Some(Wait::Stopped);
        }
        let ended = self.helper.as_mut()?.process.process.try_wait().ok()?;
        ended.map(|_| Wait::NeedsNewCluster)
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
