//! `byway up` and `byway controller`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use byway_server::{LogFolder, Options, Server};
use byway_transport::{Address, Credentials, DEFAULT_PORT};
use clap::Args;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::join_progress;
use crate::attached::{Stage, announce, orphaned};
use crate::flags::cluster::Cluster;
use crate::flags::credentials::Access;
use crate::flags::user_code::UserCode;
use crate::flags::{cache_dir, log_dir};
use crate::supervise::local::Supervisor;
use crate::supervise::preemption::Grace;
use crate::supervise::scheduler::Scheduler;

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
    pub code: UserCode,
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
    pub code: UserCode,
    #[command(flatten)]
    pub cluster: Cluster,
    #[command(flatten)]
    pub grace: Grace,
}

/// Runs a controller and its workers until it is told to stop.
pub async fn up(args: UpArgs, python: PathBuf) -> Result<i32> {
    let UpArgs { port, listen, access, attached, code, mut cluster, grace, scheduler } = args;
    scheduler.take_role(&mut cluster, &python)?;
    cluster.check()?;
    let signalled = grace.controller(attached)?;
    let listen = listen.unwrap_or(Address { host: "127.0.0.1".into(), port });
    // A private cluster has no use for the variable, which is meant for some other one.
    let credentials =
        if attached && access.credentials.is_none() { None } else { access.load()? };
    let placement = scheduler.placement(grace, credentials.as_ref())?;
    let credentials = placement.as_ref().map(|placed| placed.credentials.clone()).or(credentials);
    let server = start(listen, credentials, &cluster, code).await?;
    server.echo_logs(attached);
    if attached {
        announce(Stage::Listening, server.address());
    }
    let (stop, stopping) = watch::channel(false);
    let numbers = 0..cluster.workers + cluster.spares;
    let supervisor = Arc::new(Supervisor::new(server.clone(), cluster, python, stopping));
    let mut slots: JoinSet<_> = match placement {
        Some(placement) => JoinSet::from_iter([placement.keep(supervisor)]),
        None => numbers.map(|number| supervisor.clone().keep(number)).collect(),
    };
    let first_failure = async {
        while let Some(ended) = slots.join_next().await {
            ended??;
        }
        std::future::pending().await
    };
    let outcome = tokio::select! {
        () = signalled(&server) => Ok(0),
        () = orphaned(), if attached => Ok(0),
        () = announce_when_ready(&server, !attached) => unreachable!("it goes on waiting"),
        failure = first_failure => failure,
    };
    server.stop();
    stop.send_replace(true);
    slots.join_all().await;
    server.remove_snapshots().await;
    server.flush_logs().await;
    outcome
}

/// Runs a controller, whose workers are started by someone else.
pub async fn controller(args: ControllerArgs) -> Result<i32> {
    let ControllerArgs { listen, access, code, cluster, grace } = args;
    cluster.check()?;
    let signalled = grace.controller(false)?;
    let server = start(listen, access.load()?, &cluster, code).await?;
    tokio::select! {
        () = signalled(&server) => {
            server.remove_snapshots().await;
            server.flush_logs().await;
            Ok(0)
        }
        () = join_progress::report(&server, cluster.workers) => unreachable!("it goes on waiting"),
        () = announce_when_ready(&server, true) => unreachable!("it goes on waiting"),
    }
}

async fn start(
    listen: Address,
    credentials: Option<Credentials>,
    cluster: &Cluster,
    code: UserCode,
) -> Result<Server> {
    crate::process::keep_freed_memory();
    crate::process::exit_on_panic();
    let snapshot_dir = cluster.snapshot_dir.clone();
    let (cluster, imports, cache_dir) = (cluster.config(), code.worker_import, cache_dir());
    let server =
        Server::start(Options { listen, credentials, cluster, imports, cache_dir }).await?;
    if let Some(base) = snapshot_dir {
        server.store_snapshots_in(base).await.context("cannot use --snapshot-dir")?;
    }
    if let Some(base) = log_dir() {
        match LogFolder::create(&base, &Address::from(server.address())) {
            Ok(folder) => server.keep_logs(folder),
            Err(error) => tracing::warn!(
                "cannot keep the workers' logs in {}: {error}; set BYWAY_LOG_DIR",
                base.display()
            ),
        }
    }
    Ok(server)
}

async fn announce_when_ready(server: &Server, with_page: bool) {
    server.formed().await;
    let address = server.address();
    announce(Stage::Ready, address);
    if with_page && address.ip().is_loopback() {
        crate::process::say(format_args!("byway: status page at http://{address}/"));
    }
    std::future::pending().await
}
