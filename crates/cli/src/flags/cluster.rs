//! The flags that describe a cluster.

use std::time::Duration;

use anyhow::{Result, ensure};
use byway_server::{Config, Limits, RecoveryConfig, RecoveryMode};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum, value_parser};

use super::seconds;

/// XLA numbers a process's CPU devices within a block of this size.
pub const MAX_DEVICES: i64 = 2048;
const MAX_WORKERS: i64 = 65_536;

#[derive(Debug, Args)]
#[command(next_help_heading = "Cluster")]
pub struct Cluster {
    /// How many worker processes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_WORKERS))]
    pub workers: u32,
    /// How many more workers start, and wait to take the slot of one that is lost or drained
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(0..=MAX_WORKERS))]
    pub spares: u32,
    /// How many devices each worker has [default: 1, or an equal share of the machine's GPUs]
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..=MAX_DEVICES))]
    pub devices_per_worker: Option<u32>,
    /// Into how many equal slices the workers are grouped [default: 1, or one for each host of GPUs]
    #[arg(long, value_name = "S", value_parser = value_parser!(u32).range(1..))]
    pub slices: Option<u32>,
    /// The kind of device: cpu, cuda, or the name or path of another PJRT plugin
    #[arg(long, default_value = "cpu")]
    pub platform: String,
    /// The most that one worker's arrays may take, such as 16GiB [default: an equal share of 90%
    /// of the machine's memory]
    #[arg(long, value_name = "SIZE", value_parser = crate::flags::memory::parse)]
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
    /// Say whom a program or a task waits for once it has been stuck this long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub stall_warning: Duration,
    /// After this long, replace the worker that it is stuck on, and fail it if it sticks again
    /// [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub launch_deadline: Option<Duration>,
    /// Fail a callback that its client leaves unanswered this long while other clients wait
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub client_timeout: Duration,
    /// How many replacements in a row may fail to come up; 0 never replaces a worker
    #[arg(long, value_name = "N", default_value_t = 5)]
    pub max_restarts: u32,
    /// What follows when a worker is lost
    #[arg(long, value_name = "MODE", default_value = "exact", ignore_case = true)]
    pub recovery: Recovery,
    /// How long a script waits for a lost worker's replacement
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub recovery_timeout: Duration,
    /// The most that the controller keeps for recoveries: uploads, the results of callbacks, and
    /// the snapshot of a worker that has no peer
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = crate::flags::memory::parse)]
    pub recovery_memory: u64,
    /// A folder or bucket that the controller and all workers see. Snapshots go there when workers
    /// are preempted, and scripts then wait for as long as the workers are away
    #[arg(long, value_name = "PATH", value_parser = NonEmptyStringValueParser::new())]
    pub snapshot_dir: Option<String>,
    /// What the workers that this command starts may be lost together with [default: each one's host]
    #[arg(long, value_name = "NAME")]
    pub failure_domain: Option<String>,
    /// Send commands through one worker in every N; 1 sends to each directly [default: 1 below 64
    /// workers, and then about the root of their number]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(byway_server::LARGEST_TEAM)))]
    pub team_size: Option<u32>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Recovery {
    /// Make the lost arrays again, and give up if a value differs from one that the script has seen
    Exact,
    /// Make them again, and only warn of such a value
    Loose,
    /// Raise DATA_LOSS
    Off,
}

impl Cluster {
    pub fn check(&self) -> Result<()> {
        let (workers, slices) = (self.workers, self.slices.unwrap_or(1));
        ensure!(
            workers.is_multiple_of(slices),
            "--slices {slices} does not divide --workers {workers}"
        );
        if self.snapshot_dir.is_some() {
            let is_off = matches!(self.recovery, Recovery::Off);
            ensure!(!is_off, "--snapshot-dir is of no use with --recovery off");
            ensure!(self.max_restarts > 0, "--snapshot-dir is of no use with --max-restarts 0");
        }
        ensure!(
            self.spares == 0 || self.max_restarts > 0,
            "--spares replace workers, which --max-restarts 0 forbids"
        );
        Ok(())
    }

    pub fn config(&self) -> Config {
        Config {
            workers: self.workers,
            slices: self.slices,
            team_size: self.team_size,
            heartbeat_timeout: self.heartbeat_timeout,
            stall_warning: self.stall_warning,
            launch_deadline: self.launch_deadline,
            client_timeout: self.client_timeout,
            recovery: RecoveryConfig {
                mode: match self.recovery {
                    Recovery::Exact => RecoveryMode::Exact,
                    Recovery::Loose => RecoveryMode::Loose,
                    Recovery::Off => RecoveryMode::Off,
                },
                timeout: (self.max_restarts > 0).then_some(self.recovery_timeout),
                memory: self.recovery_memory,
            },
            limits: Limits::default(),
            nonce: getrandom::u64().expect("the system has no source of randomness"),
        }
    }
}

fn assignment(text: &str) -> Result<(String, String), String> {
    let (name, value) =
        text.split_once('=').filter(|parts| !parts.0.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}
