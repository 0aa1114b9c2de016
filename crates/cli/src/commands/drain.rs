//! `byway drain`.

use std::io::Write;

use anyhow::Result;
use byway_protocol::{AdminRequest, WorkerId};
use byway_transport::Address;
use clap::Args;

use crate::flags::credentials::Access;

#[derive(Debug, Args)]
pub struct DrainArgs {
    /// The worker's id, as `byway status` shows it
    pub worker: u32,
    /// The cluster's address
    #[arg(value_name = "HOST:PORT", env = "BYWAY_ADDRESS", default_value = "127.0.0.1")]
    pub address: Address,
    #[command(flatten)]
    pub access: Access,
}

pub async fn main(DrainArgs { worker, address, access }: DrainArgs) -> Result<i32> {
    let mut client = access.connect(&address).await?;
    let successor: Option<(String, u32)> =
        client.call(&AdminRequest::Drain(WorkerId(worker))).await?;
    let outcome = match successor {
        Some((host, pid)) => format!("has moved to {host} (pid {pid})"),
        None => "has left, and its slot is free. Any script waits until it is taken".into(),
    };
    let _ = writeln!(std::io::stdout(), "worker {worker} {outcome}");
    Ok(0)
}
