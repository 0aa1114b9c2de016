//! `byway profile`: traces a running cluster from outside.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use byway_profile::{Folder, Options, Profile};
use byway_protocol::AdminRequest;
use byway_transport::{Address, AdminClient};
use clap::{Args, value_parser};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::flags::credentials::Access;
use crate::flags::in_home;
use crate::process::say;

/// Longer than the controller waits for its workers.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Args)]
pub struct ProfileArgs {
    /// The cluster's address
    #[arg(value_name = "HOST:PORT", env = "BYWAY_ADDRESS", default_value = "127.0.0.1")]
    address: Address,
    /// How long to trace; Ctrl-C ends the trace early and keeps it
    #[arg(long, value_name = "N", default_value = "5", value_parser = crate::flags::seconds)]
    seconds: Duration,
    /// The folder to give to XProf afterwards
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// How much of XLA's activity to record, from 0 (none) to 3
    #[arg(long, value_name = "LEVEL", default_value_t = 2, value_parser = value_parser!(u32).range(..=3))]
    host_tracer_level: u32,
    /// Record the workers' Python calls as well
    #[arg(long)]
    python_tracer: bool,
    #[command(flatten)]
    access: Access,
}

pub async fn main(args: ProfileArgs) -> Result<i32> {
    let ProfileArgs { address, seconds, output, host_tracer_level, python_tracer, access } = args;
    let options = Options {
        host_tracer_level,
        python_tracer_level: python_tracer.into(),
        duration_ms: seconds.as_millis() as u64,
        ..Options::default()
    };
    let mut client = access.connect(&address).await?;
    let folder = Folder::open(&in_home(&output), None).await?;
    call::<()>(&mut client, AdminRequest::StartProfile(options.to_json())).await?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    say(format_args!("byway: tracing {address} for {} s", seconds.as_secs_f64()));
    let _ = timeout(seconds, interrupt.recv()).await;
    let save = async {
        let Profile { files, warnings } = call(&mut client, AdminRequest::StopProfile).await?;
        warnings.iter().for_each(|warning| say(format_args!("byway: {warning}")));
        folder.write(files).await?;
        let _ = writeln!(std::io::stdout(), "{folder}");
        Ok(0)
    };
    tokio::select! {
        saved = save => saved,
        _ = interrupt.recv() => Ok(130),
    }
}

async fn call<T: serde::de::DeserializeOwned>(
    client: &mut AdminClient,
    request: AdminRequest,
) -> Result<T> {
    Ok(timeout(TIMEOUT, client.call(&request))
        .await
        .context("the controller does not answer")??)
}
