//! `byway stacks`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use byway_protocol::AdminRequest;
use byway_transport::Address;
use clap::Args;

use crate::flags::credentials::Access;

const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, Args)]
pub struct StacksArgs {
    /// The cluster's address
    #[arg(value_name = "HOST:PORT", env = "BYWAY_ADDRESS", default_value = "127.0.0.1")]
    pub address: Address,
    #[command(flatten)]
    pub access: Access,
}

pub async fn main(StacksArgs { address, access }: StacksArgs) -> Result<i32> {
    let mut client = access.connect(&address).await?;
    let reply = tokio::time::timeout(TIMEOUT, client.call(&AdminRequest::Stacks)).await;
    let text: String = reply.context("the controller does not answer")??;
    // A reader that has seen enough, like `head`, is no error.
    let _ = std::io::stdout().write_all(text.as_bytes());
    Ok(0)
}
