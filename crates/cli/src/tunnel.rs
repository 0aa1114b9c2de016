//! `byway tunnel`: a loopback address for a cluster that takes credentials.

use anyhow::Result;
use byway_link::Address;
use clap::Args;

use crate::access::Access;
use crate::process::say;
use crate::up::{announce, orphaned, signalled};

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
        announce("listening", near);
    }
    announce("ready", near);
    if attached {
        orphaned().await;
    } else {
        say(format_args!("byway: status page at http://{near}/"));
        signalled.await;
    }
    Ok(0)
}
