//! `byway run`: a command whose JAX uses a cluster, and that otherwise behaves as if run directly.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use byway_link::Address;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp, tcgetpgrp};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

use crate::args::RunArgs;
use crate::process;

const FORWARDED: [i32; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

/// A `byway up` or `byway tunnel` that belongs to this process. Dropping it stops that and waits.
struct Private {
    process: Child,
    output: BufReader<std::process::ChildStdout>,
}

pub fn main(args: RunArgs, python: &Path) -> Result<i32> {
    let RunArgs { connect, access, code, mut cluster, grace, scheduler, command } = args;
    let mut command = {
        let mut new = Command::new(&command[0]);
        new.args(&command[1..]);
        code.hand_to(&mut new);
        grace.hand_to(&mut new);
        new
    };
    let (name, mut helper) = match connect {
        Some(address) => {
            // The JAX client would retry in silence for minutes.
            let reach = async { Ok(access.connect(&address).await?.is_encrypted().into()) };
            if crate::block_on(reach)? == 0 {
                let error = point_at(&mut command, &address).exec();
                return Ok(cannot_run(&command, &error));
            }
            let mut tunnel = process::byway(python, "tunnel");
            tunnel.arg("--credentials").args(access.path()).arg(address.to_string());
            ("tunnel", tunnel)
        }
        None => {
            scheduler.take_role(&mut cluster, python)?;
            cluster.check()?;
            let mut up = process::byway(python, "up");
            up.args(cluster.flags()).args(grace.flag()).args(scheduler.flags());
            ("controller", up)
        }
    };
    let caught =
        FORWARDED.into_iter().filter(|&signal| signal != SIGHUP || !process::is_ignored(signal));
    let mut signals = SignalsInfo::<WithOrigin>::new(caught.chain([SIGCHLD]))?;
    let mut private =
        Private::start(&mut helper).with_context(|| format!("cannot start the {name}"))?;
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
        private.tell(&format!("adopt {pid}"));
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

impl Private {
    fn start(command: &mut Command) -> std::io::Result<Self> {
        command.args(["--attached", "--port=0"]);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(process.stdout.take().expect("it is piped"));
        Ok(Self { process, output })
    }

    fn tell(&mut self, line: &str) {
        let _ = self.process.stdin.as_mut().map(|stdin| writeln!(stdin, "{line}"));
    }

    /// The address in its next line: `listening`, then `ready`. If it ends first, it has said why.
    fn next_address(&mut self) -> Option<Address> {
        let mut lines = (&mut self.output).lines().map_while(Result::ok);
        lines.find_map(|line| line.split_once(" grpc://")?.1.parse().ok())
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        self.tell("stop");
        // It may have been suspended.
        if let Ok(None) = self.process.try_wait() {
            let _ = kill(Pid::from_raw(self.process.id() as i32), Signal::SIGCONT);
        }
        let _ = self.process.wait();
    }
}

/// Sets the variables with which stock JAX finds a cluster.
fn point_at<'a>(command: &'a mut Command, address: &Address) -> &'a mut Command {
    // gRPC obeys `http_proxy` even on loopback, and reads only the first of these that is set.
    let direct =
        ["no_grpc_proxy", "no_proxy"].into_iter().find_map(|name| std::env::var(name).ok());
    let direct: Vec<_> = direct.into_iter().chain([address.host.clone()]).collect();
    // The client warns that loopback is not encrypted, and logs a stack trace at a clean exit.
    let log_level = std::env::var("TF_CPP_MIN_LOG_LEVEL").ok().filter(|level| level != "1");
    command
        .env("TF_CPP_MIN_LOG_LEVEL", log_level.as_deref().unwrap_or("2"))
        .env("BYWAY_ADDRESS", address.to_string())
        // Callbacks and host-side code need the local CPU as well.
        .env("JAX_PLATFORMS", "proxy,cpu")
        .env("JAX_BACKEND_TARGET", format!("grpc://{address}"))
        .env("IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS", "true")
        .env("no_grpc_proxy", direct.join(","))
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
