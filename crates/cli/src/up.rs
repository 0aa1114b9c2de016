//! `byway up` and `byway controller`.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use byway_link::{Address, WorkerId};
use byway_server::{Options, Server};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getppid};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::args::{ControllerArgs, UpArgs};
use crate::supervisor::Supervisor;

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
    let options = Options { credentials, ..cluster.server_options(listen) };
    crate::process::keep_freed_memory();
    let server = Server::start_with_teams(options, cluster.team_size).await?;
    code.apply(&server);
    server.echo_logs(attached);
    if attached {
        announce("listening", server.address());
    }
    let (stop, stopping) = watch::channel(false);
    let workers = (0..cluster.workers).map(WorkerId);
    let supervisor = Arc::new(Supervisor { server: server.clone(), cluster, python, stopping });
    let mut slots: JoinSet<_> = match placement {
        Some(placement) => JoinSet::from_iter([placement.keep(supervisor)]),
        None => workers.map(|worker| supervisor.clone().keep(worker)).collect(),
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
    server.flush_logs().await;
    outcome
}

/// Runs a controller, whose workers are started by someone else.
pub async fn controller(args: ControllerArgs) -> Result<i32> {
    let ControllerArgs { listen, access, code, cluster, grace } = args;
    cluster.check()?;
    let signalled = grace.controller(false)?;
    let options = Options { credentials: access.load()?, ..cluster.server_options(listen) };
    crate::process::keep_freed_memory();
    let server = Server::start_with_teams(options, cluster.team_size).await?;
    code.apply(&server);
    tokio::select! {
        () = signalled(&server) => {
            server.flush_logs().await;
            Ok(0)
        }
        () = crate::roll::call(&server, cluster.workers) => unreachable!("it goes on waiting"),
        () = announce_when_ready(&server, true) => unreachable!("it goes on waiting"),
    }
}

async fn announce_when_ready(server: &Server, with_page: bool) {
    server.formed().await;
    let address = server.address();
    announce("ready", address);
    if with_page && address.ip().is_loopback() {
        crate::process::say(format_args!("byway: status page at http://{address}/"));
    }
    std::future::pending().await
}

pub fn announce(state: &str, address: SocketAddr) {
    let mut stdout = std::io::stdout();
    let _ = writeln!(stdout, "{state} grpc://{address}").and_then(|()| stdout.flush());
}

/// Catches SIGINT and SIGTERM from now on, and resolves at the first.
pub fn signalled() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Resolves when the parent says `stop` on stdin, or is gone. If it has said `adopt GROUP` and
/// goes without a `stop`, that process group is killed.
pub async fn orphaned() {
    let parent = getppid();
    // A fork of the parent may hold stdin open.
    let adopted = async {
        while getppid() == parent {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let (mut lines, mut group) = (BufReader::new(tokio::io::stdin()).lines(), None);
    let read = async {
        while let Ok(Some(line)) = lines.next_line().await {
            group = line.strip_prefix("adopt ").and_then(|id| id.parse().ok()).map(Pid::from_raw);
            if group.is_none() {
                break;
            }
        }
    };
    tokio::select! {
        () = read => {}
        () = adopted => {}
    }
    if let Some(group) = group {
        let _ = killpg(group, Signal::SIGKILL);
    }
}
