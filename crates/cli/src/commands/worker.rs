//! `byway worker`.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result};
use byway_protocol::WorkerId;
use byway_transport::Address;
use byway_worker::End;
use clap::{Args, value_parser};

use crate::flags::cluster::MAX_DEVICES;
use crate::flags::seconds;
use crate::flags::share::Share;
use crate::host::Host;
use crate::process::{block_on, limit_arenas};
use crate::supervise::log_forwarder::{self, LogForwarder};
use crate::supervise::preemption::Grace;
use crate::supervise::rejoin::{self, Joining};
use crate::supervise::scheduler::Tether;

#[derive(Debug, Args)]
pub struct WorkerArgs {
    /// The controller's address
    #[arg(long, value_name = "HOST:PORT")]
    pub join: Address,
    /// How long to wait for the controller to listen
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    pub join_timeout: Duration,
    /// The worker id to take, or to wait for [default: any]
    #[arg(long, value_name = "ID")]
    pub slot: Option<u32>,
    /// Take no slot until the cluster has had all its workers
    #[arg(long)]
    pub spare: bool,
    /// As a spare without GPUs of its own, take those of the worker that it follows on this machine
    #[arg(long, requires = "spare")]
    pub any_share: bool,
    /// The number of its supervisor
    #[arg(long, hide = true)]
    pub supervisor: Option<u32>,
    /// How many devices it has [default: 1, or its share of the machine's GPUs]
    #[arg(long, visible_alias = "devices-per-worker", value_name = "K")]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_DEVICES))]
    pub devices: Option<u32>,
    /// Take part I, counted from 0, of N equal parts of the machine's GPUs and memory
    #[arg(long, value_name = "I/N", default_value = "0/1")]
    pub share: Share,
    /// The kind of device: cpu, cuda, or the name or path of another PJRT plugin
    #[arg(long, default_value = "cpu")]
    pub platform: String,
    /// The most that its arrays may take, such as 16GiB [default: 90% of the machine's memory]
    #[arg(long, visible_alias = "memory-per-worker", value_name = "SIZE", value_parser = crate::flags::memory::parse)]
    pub memory: Option<u64>,
    /// What it may be lost together with, such as a rack. Its snapshots are mirrored elsewhere
    /// [default: its host's name]
    #[arg(long, value_name = "NAME", env = "BYWAY_FAILURE_DOMAIN")]
    pub failure_domain: Option<String>,
    #[command(flatten)]
    pub joining: Joining,
    #[command(flatten)]
    pub grace: Grace,
    #[command(flatten)]
    pub tether: Tether,
}

/// `command` is what this process runs again if it loses its controller.
pub fn main(args: WorkerArgs, command: &[OsString], host: &dyn Host) -> Result<i32> {
    crate::tunables::adopt(&host.python())?;
    args.tether.tie()?;
    limit_arenas();
    let restart = rejoin::Restart::new(&host.python(), command);
    let credentials = args.joining.access.load()?;
    let forwarder = LogForwarder::start(&args.join, credentials.as_ref())?;
    let (platform, features) =
        host.worker(&args.platform, args.devices, args.share).context("cannot start a worker")?;
    let (notice, noticed) = tokio::sync::watch::channel(false);
    let options = byway_worker::Options {
        controller: args.join,
        credentials,
        advertise: args.joining.advertise.clone(),
        slot: args.slot.map(WorkerId),
        former_slot: rejoin::former_slot(),
        is_spare: args.spare,
        takes_any_gpus: args.any_share,
        supervisor: args.supervisor,
        memory: args.memory.unwrap_or_else(|| args.share.default_memory(&args.platform)),
        snapshot_memory: crate::flags::memory::default_budget(args.share.count) / 2,
        failure_domain: args.failure_domain,
        join_timeout: args.join_timeout,
        on_join: if forwarder.is_some() { log_forwarder::announce_slot } else { drop },
        notice: noticed,
    };
    block_on(async {
        let end = tokio::select! {
            () = args.grace.worker(notice)? => End::Released,
            end = byway_worker::run(options, platform, features) => end,
        };
        drop(forwarder);
        restart.after(end, &args.joining)
    })
}
