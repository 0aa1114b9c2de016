//! The subcommands, one in each file.

mod calibration;
mod checkpoint;
mod credentials;
mod doctor;
mod drain;
mod join_progress;
mod logs;
mod profile;
mod run;
mod stacks;
mod status;
mod tunnel;
mod up;
mod worker;

use std::ffi::OsString;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::host::Host;
use crate::process::block_on;

/// One ordinary JAX program, on the devices of many processes.
#[derive(Debug, Parser)]
#[command(name = "byway", bin_name = "byway", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run a command on a private cluster, or on one that is up
    Run(run::RunArgs),
    /// Start a cluster on this machine and stay up
    Up(up::UpArgs),
    /// Show a cluster's workers and clients
    Status(status::StatusArgs),
    /// Show what every worker is running, and its Python threads
    Stacks(stacks::StacksArgs),
    /// Show what the workers have printed
    Logs(logs::LogsArgs),
    /// Check this machine, or a cluster and its network
    Doctor(doctor::DoctorArgs),
    /// Move a worker's slot to another process, and let the worker exit
    Drain(drain::DrainArgs),
    /// Trace a running cluster, for XProf
    Profile(profile::ProfileArgs),
    /// Start only a controller, which waits for workers to join
    Controller(up::ControllerArgs),
    /// Start only a worker, which joins a controller
    Worker(worker::WorkerArgs),
    /// Make the credentials that a cluster of several hosts takes
    #[command(subcommand)]
    Credentials(credentials::Command),
    /// Offer a cluster that takes credentials on loopback, to stock JAX and browsers
    Tunnel(tunnel::TunnelArgs),
    /// Look at calibration statistics
    #[command(subcommand)]
    Calibration(calibration::Command),
    /// Check stored checkpoints
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
}

pub fn run(args: &[OsString], host: &dyn Host) -> Result<i32> {
    let matches = match Cli::command().try_get_matches_from(args) {
        Ok(matches) => matches,
        Err(error) => {
            let _ = error.print();
            return Ok(error.exit_code());
        }
    };
    match Cli::from_arg_matches(&matches)?.command {
        Command::Run(args) => run::main(args, flags_for_up(&matches), &host.python()),
        Command::Up(args) => block_on(up::up(args, host.python())),
        Command::Controller(args) => block_on(up::controller(args)),
        Command::Worker(flags) => worker::main(flags, &args[1..], host),
        Command::Credentials(command) => credentials::main(command),
        Command::Tunnel(args) => block_on(tunnel::main(args)),
        Command::Calibration(command) => calibration::main(command),
        Command::Checkpoint(command) => checkpoint::main(command),
        Command::Doctor(args) => doctor::main(args, &host.python()),
        Command::Drain(args) => block_on(drain::main(args)),
        Command::Logs(args) => block_on(logs::main(args)),
        Command::Profile(args) => block_on(profile::main(args)),
        Command::Stacks(args) => block_on(stacks::main(args)),
        Command::Status(args) => block_on(status::main(args)),
    }
}

/// The flags of a `byway run` that describe its private cluster, as they were given.
fn flags_for_up(matches: &ArgMatches) -> Vec<OsString> {
    let (cli, mut flags) = (Cli::command(), Vec::new());
    let run = cli.find_subcommand("run").expect("it is a subcommand");
    let given = matches.subcommand_matches("run").expect("it is this one");
    for flag in run.get_arguments().filter(|flag| flag.get_help_heading().is_some()) {
        for value in given.get_raw(flag.get_id().as_str()).into_iter().flatten() {
            let Some(name) = flag.get_long() else { continue };
            flags.push(OsString::from_iter([format!("--{name}=").as_ref(), value]));
        }
    }
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_cluster_gets_the_flags_that_describe_it_and_no_others() {
        let line = "byway run --workers 2 --worker-env A=1 --worker-env B=2 --slurm --grace-period 5s \
                    --credentials file --worker-import kernels -- python --slices 3";
        let flags = flags_for_up(&Cli::command().get_matches_from(line.split_whitespace()));
        let has = |flag: &str| flags.iter().any(|given| given == flag);
        assert!(has("--workers=2") && has("--worker-env=A=1") && has("--worker-env=B=2"));
        assert!(has("--slurm=~/.cache/byway/slurm") && has("--grace-period=5s"));
        assert!(has("--platform=cpu") && !has("--slices=3"));
        assert!(!has("--credentials=file") && !has("--worker-import=kernels"));
    }
}
