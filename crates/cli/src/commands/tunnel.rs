//! `byway tunnel`: a loopback address for a cluster that takes credentials.

use anyhow::Result;
use byway_transport::Address;
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};

use crate::attached::{Stage, announce, orphaned};
use crate::flags::credentials::Access;
use crate::process::say;

#[derive(Debug, Args)]
pub struct TunnelArgs {
    /// The cluster's address
    #[arg(value_name = "HOST:PORT")]
    address: Address,
    /// The loopback port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 0)]
    port: u16,
    /// As for `byway up`
    #[arg(long, hide = true)]
    attached: bool,
    #[command(flatten)]
    access: Access,
}

pub async fn main(TunnelArgs { address, port, attached, access }: TunnelArgs) -> Result<i32> {
    let signalled = signalled()?;
    let near = byway_server::open_tunnel(port, address, access.load()?).await?;
    if attached {
        announce(Stage::Listening, near);
    }
    announce(Stage::Ready, near);
    if attached {
        orphaned().await;
    } else {
        say(format_args!("byway: status page at http://{near}/"));
        signalled.await;
    }
    Ok(0)
}

/// Catches SIGINT and SIGTERM from now on, and resolves at the first.
fn signalled() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
