//! `byway doctor`. Its checks are those of a JAX client, so they are in `byway._doctor`.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use byway_transport::Address;
use clap::Args;
use serde_json::json;

use crate::flags::credentials::Access;
use crate::flags::seconds;

#[derive(Debug, Args)]
pub struct DoctorArgs {
    /// The cluster to check [default: this machine, or the cluster of `byway run`]
    #[arg(value_name = "HOST:PORT")]
    address: Option<Address>,
    /// The kind of device to try on this machine [default: cuda if it has an NVIDIA GPU, else cpu]
    #[arg(long, conflicts_with = "address")]
    platform: Option<String>,
    /// A folder that the script and all workers must share, such as the one for checkpoints
    #[arg(long, value_name = "PATH", value_parser = folder)]
    folder: Option<String>,
    /// How long each group of checks may take
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    timeout: Duration,
    #[command(flatten)]
    access: Access,
}

/// Returns only with an error.
pub fn main(args: DoctorArgs, python: &Path) -> Result<i32> {
    let DoctorArgs { address, platform, folder, timeout, access } = args;
    let inherited = std::env::var("BYWAY_ADDRESS").ok().filter(|_| platform.is_none());
    let inherited = inherited.filter(|text| !text.is_empty()).map(|text| text.parse::<Address>());
    let address = address.map(Ok).or(inherited).transpose().context("BYWAY_ADDRESS")?;
    let options = json!({
        "address": address.map(|address| address.to_string()),
        "credentials": access.path().map(|path| path.to_string_lossy().into_owned()),
        "platform": platform,
        "folder": folder,
        "timeout": timeout.as_secs_f64(),
    });
    let error =
        Command::new(python).args(["-P", "-m", "byway._doctor"]).arg(options.to_string()).exec();
    Err(error).context("cannot start the checks")
}

fn folder(text: &str) -> Result<String, &'static str> {
    if text.contains("://") { Err("it takes a folder, not a bucket") } else { Ok(text.into()) }
}
