//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use byway_link::{Address, DEFAULT_PORT};
use clap::{Args, Parser, Subcommand, value_parser};

use crate::access::Access;
use crate::grace::Grace;
use crate::scheduler::{Scheduler, Tether};

/// XLA numbers a process's CPU devices within a block of this size.
const MAX_DEVICES: i64 = 2048;
const MAX_WORKERS: i64 = 65_536;

/// One ordinary JAX program, on the devices of many processes.
#[derive(Debug, Parser)]
#[command(name = "byway", bin_name = "byway", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a command on a private cluster, or on one that is up
    Run(RunArgs),
    /// Start a cluster on this machine and stay up
    Up(UpArgs),
    /// Show a cluster's workers and clients
    Status(StatusArgs),
    /// Show what the workers have printed
    Logs(crate::logs::LogsArgs),
    /// Trace a running cluster, for XProf
    Profile(crate::profile::ProfileArgs),
    /// Start only a controller, which waits for workers to join
    Controller(ControllerArgs),
    /// Start only a worker, which joins a controller
    Worker(WorkerArgs),
    /// Make the credentials that a cluster of several hosts takes
    #[command(subcommand)]
    Credentials(crate::access::Command),
    /// Offer a cluster that takes credentials on loopback, to stock JAX and browsers
    Tunnel(crate::tunnel::TunnelArgs),
    /// Look at calibration statistics
    #[command(subcommand)]
    Calibration(crate::calibration::Command),
    /// Check stored checkpoints
    #[command(subcommand)]
    Checkpoint(crate::checkpoint::Command),
}

#[derive(Debug, Args)]
pub struct RunArgs {
    /// Use the cluster at this address instead of starting one
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["Cluster", "Scheduler"])]
    pub connect: Option<Address>,
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub code: crate::code::Code,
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

#[derive(Debug, Args)]
pub struct UpArgs {
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = DEFAULT_PORT)]
    pub port: u16,
    /// The address to listen on, for clients on other machines [default: 127.0.0.1]
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "port")]
    pub listen: Option<Address>,
    #[command(flatten)]
    pub access: Access,
    /// Belong to the parent process: print the address at once, leave signals to the parent, and
    /// stop when stdin closes or the parent is gone
    #[arg(long, hide = true)]
    pub attached: bool,
    #[command(flatten)]
    pub code: crate::code::Code,
    #[command(flatten)]
    pub cluster: Cluster,
    #[command(flatten)]
    pub grace: Grace,
    #[command(flatten)]
    pub scheduler: Scheduler,
}

#[derive(Debug, Args)]
pub struct ControllerArgs {
    /// The address to listen on, such as 0.0.0.0 or :: for all of them
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1")]
    pub listen: Address,
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub code: crate::code::Code,
    #[command(flatten)]
    pub cluster: Cluster,
    #[command(flatten)]
    pub grace: Grace,
}

#[derive(Debug, Args)]
pub struct WorkerArgs {
    /// The controller's address
    #[arg(long, value_name = "HOST:PORT")]
    pub join: Address,
    /// How long to wait for the controller to listen
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    pub join_timeout: Duration,
    /// The worker id to take [default: any free one]
    #[arg(long, value_name = "ID")]
    pub slot: Option<u32>,
    /// How many devices it has [default: 1, or its share of the machine's GPUs]
    #[arg(long, visible_alias = "devices-per-worker", value_name = "K")]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_DEVICES))]
    pub devices: Option<u32>,
    /// Take part I, counted from 0, of N equal parts of the machine's GPUs and memory
    #[arg(long, value_name = "I/N", default_value = "0/1")]
    pub share: crate::Share,
    /// The kind of device: cpu, cuda, or the name or path of another PJRT plugin
    #[arg(long, default_value = "cpu")]
    pub platform: String,
    /// The most that its arrays may take, such as 16GiB [default: 90% of the machine's memory]
    #[arg(long, visible_alias = "memory-per-worker", value_name = "SIZE", value_parser = crate::memory::parse)]
    pub memory: Option<u64>,
    #[command(flatten)]
    pub joining: crate::rejoin::Joining,
    #[command(flatten)]
    pub grace: Grace,
    #[command(flatten)]
    pub tether: Tether,
}

#[derive(Debug, Args)]
pub struct StatusArgs {
    /// The cluster's address
    #[arg(value_name = "HOST:PORT", env = "BYWAY_ADDRESS", default_value = "127.0.0.1")]
    pub address: Address,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Cluster")]
pub struct Cluster {
    /// How many worker processes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_WORKERS))]
    pub workers: u32,
    /// How many devices each worker has [default: 1, or an equal share of the machine's GPUs]
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..=MAX_DEVICES))]
    pub devices_per_worker: Option<u32>,
    /// Into how many equal slices the workers are grouped
    #[arg(long, value_name = "S", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub slices: u32,
    /// The kind of device: cpu, cuda, or the name or path of another PJRT plugin
    #[arg(long, default_value = "cpu")]
    pub platform: String,
    /// The most that one worker's arrays may take, such as 16GiB [default: an equal share of 90%
    /// of the machine's memory]
    #[arg(long, value_name = "SIZE", value_parser = crate::memory::parse)]
    pub memory_per_worker: Option<u64>,
    /// Set a variable in the workers' environment; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub worker_env: Vec<(String, String)>,
    /// A worker that is silent for this long is lost
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub heartbeat_timeout: Duration,
    /// A worker that is not up this long after its start is ended
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    pub start_timeout: Duration,
    /// Say what a program waits for once it has taken this long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub stall_warning: Duration,
    /// Fail a program that has taken this long [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub launch_deadline: Option<Duration>,
    /// Fail a callback that its client leaves unanswered this long while other clients wait
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub client_timeout: Duration,
    /// How many replacements in a row may fail to come up; 0 never replaces a worker
    #[arg(long, value_name = "N", default_value_t = 5)]
    pub max_restarts: u32,
    /// Send commands through one worker in every N; 1 sends to each directly [default: 1 below 64
    /// workers, and then about the root of their number]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(byway_server::LARGEST_TEAM)))]
    pub team_size: Option<u32>,
}

impl Cluster {
    pub fn check(&self) -> Result<()> {
        let Self { workers, slices, .. } = self;
        ensure!(
            workers.is_multiple_of(*slices),
            "--slices {slices} does not divide --workers {workers}"
        );
        Ok(())
    }

    /// The flags that give another `byway` process the same cluster.
    pub fn flags(&self) -> Vec<String> {
        let Self {
            workers,
            devices_per_worker,
            slices,
            platform,
            memory_per_worker,
            worker_env,
            heartbeat_timeout,
            start_timeout,
            stall_warning,
            launch_deadline,
            client_timeout,
            max_restarts,
            team_size,
        } = self;
        let mut flags = vec![
            format!("--workers={workers}"),
            format!("--slices={slices}"),
            format!("--platform={platform}"),
            format!("--heartbeat-timeout={}", heartbeat_timeout.as_secs_f64()),
            format!("--start-timeout={}", start_timeout.as_secs_f64()),
            format!("--stall-warning={}", stall_warning.as_secs_f64()),
            format!("--client-timeout={}", client_timeout.as_secs_f64()),
            format!("--max-restarts={max_restarts}"),
        ];
        flags.extend(
            launch_deadline.map(|limit| format!("--launch-deadline={}", limit.as_secs_f64())),
        );
        flags.extend(devices_per_worker.map(|count| format!("--devices-per-worker={count}")));
        flags.extend(team_size.map(|size| format!("--team-size={size}")));
        flags.extend(memory_per_worker.map(|bytes| format!("--memory-per-worker={bytes}")));
        flags.extend(worker_env.iter().map(|(name, value)| format!("--worker-env={name}={value}")));
        flags
    }

    pub fn server_options(&self, listen: Address) -> byway_server::Options {
        let Self {
            workers,
            slices,
            heartbeat_timeout,
            stall_warning,
            launch_deadline,
            client_timeout,
            ..
        } = *self;
        byway_server::Options {
            listen,
            credentials: None,
            workers,
            slices,
            heartbeat_timeout,
            stall_warning,
            launch_deadline,
            client_timeout,
            cache_dir: cache_dir(),
        }
    }
}

/// `BYWAY_CACHE_DIR`, where an empty value turns the cache off, or else the user's cache folder.
fn cache_dir() -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if std::env::var_os("BYWAY_CACHE_DIR").is_some() {
        return variable("BYWAY_CACHE_DIR");
    }
    let base = variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    Some(base.join("byway/programs"))
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().trim_end_matches('s').parse::<f64>().ok();
    let seconds = number.filter(|seconds| (0.01..1e9).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected a number of seconds, at least 0.01".into())
}

fn assignment(text: &str) -> Result<(String, String), String> {
    let (name, value) =
        text.split_once('=').filter(|parts| !parts.0.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}
