//! The `byway` command: its arguments, the processes that it starts and watches, and its output.

mod access;
mod args;
mod calibration;
mod checkpoint;
mod code;
mod grace;
mod logs;
mod memory;
mod process;
mod profile;
mod rejoin;
mod roll;
mod run;
mod scheduler;
mod scribe;
mod share;
mod status;
mod supervisor;
mod tunnel;
mod up;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use byway_worker::{Features, Platform};
use clap::Parser;
use tracing_subscriber::EnvFilter;

use crate::args::{Cli, Command, WorkerArgs};

pub use share::Share;

/// What the command needs from the Python that it runs in.
pub trait Host {
    /// The interpreter, in which the cluster's other processes are started too.
    fn python(&self) -> PathBuf;

    /// The engine and features of a worker with this many devices, or else the usual number.
    fn worker(
        &self,
        platform: &str,
        devices: Option<u32>,
        share: Share,
    ) -> byway_link::Result<(Arc<dyn Platform>, Features)>;
}

/// Runs the command and gives its exit code. `args` starts with the command's own name.
pub fn main(args: Vec<OsString>, host: &dyn Host) -> i32 {
    let cli = match Cli::try_parse_from(&args) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return error.exit_code();
        }
    };
    start_logging();
    let outcome = match cli.command {
        Command::Run(args) => run::main(args, &host.python()),
        Command::Up(args) => block_on(up::up(args, host.python())),
        Command::Controller(args) => block_on(up::controller(args)),
        Command::Worker(flags) => worker(flags, &args[1..], host),
        Command::Credentials(command) => access::main(command),
        Command::Tunnel(args) => block_on(tunnel::main(args)),
        Command::Calibration(command) => calibration::main(command),
        Command::Checkpoint(command) => checkpoint::main(command),
        Command::Logs(args) => block_on(logs::main(args)),
        Command::Profile(args) => block_on(profile::main(args)),
        Command::Status(args) => block_on(status::main(args)),
    };
    outcome.unwrap_or_else(|error| {
        process::say(format_args!("byway: {error:#}"));
        1
    })
}

/// Warnings go to stderr. `BYWAY_LOG` takes a filter, and `BYWAY_LOG_FORMAT=json` a format.
fn start_logging() {
    let filter = EnvFilter::try_from_env("BYWAY_LOG").unwrap_or_else(|_| EnvFilter::new("warn"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    let _ = match std::env::var("BYWAY_LOG_FORMAT").as_deref() {
        Ok("json") => logs.json().try_init(),
        _ => logs.try_init(),
    };
}

/// Everything but launches runs on this one thread, so that no message waits for a thread to wake.
fn block_on(main: impl Future<Output = Result<i32>>) -> Result<i32> {
    process::raise_file_limit();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // XLA compiles on these threads, and recurses deeply.
    let runtime = builder.enable_all().thread_stack_size(16 << 20).build()?;
    let outcome = runtime.block_on(main);
    runtime.shutdown_background();
    outcome
}

/// `command` is what this process runs again if it loses its controller.
fn worker(args: WorkerArgs, command: &[OsString], host: &dyn Host) -> Result<i32> {
    args.tether.tie()?;
    let restart = rejoin::Restart::new(&host.python(), command);
    let credentials = args.joining.access.load()?;
    let scribe = scribe::Scribe::start(&args.join, credentials.as_ref())?;
    let (platform, mut features) =
        host.worker(&args.platform, args.devices, args.share).context("cannot start a worker")?;
    scribe.iter().for_each(|scribe| scribe.enlist(&mut features));
    let options = byway_worker::Options {
        controller: args.join,
        credentials,
        advertise: args.joining.advertise.clone(),
        slot: args.slot.map(byway_link::WorkerId),
        former_slot: rejoin::former_slot(),
        memory: args.memory.unwrap_or_else(|| args.share.default_memory(&args.platform)),
        patience: args.join_timeout,
    };
    block_on(async {
        let end = args.grace.worker(options, platform, features).await?;
        drop(scribe);
        end.map_or(Ok(0), |end| restart.after(end, &args.joining))
    })
}
