//! `byway logs`: what the workers of a cluster have printed, also after it has ended.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use byway_protocol::{AdminRequest, LogLine, LogRequest, WorkerId};
use byway_server::LogFolder;
use byway_transport::{Address, AdminClient};
use clap::Args;
use tokio::time::timeout;

use crate::flags::credentials::Access;
use crate::flags::in_home;
use crate::process::say;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Args)]
pub struct LogsArgs {
    /// A cluster's address, or a folder of logs [default: the newest cluster of this machine]
    #[arg(value_name = "HOST:PORT|FOLDER", env = "BYWAY_ADDRESS")]
    source: Option<PathBuf>,
    /// Go on showing new lines until the cluster ends
    #[arg(long, short)]
    follow: bool,
    /// Only this worker
    #[arg(long, value_name = "ID")]
    worker: Option<u32>,
    /// Only the newest N lines
    #[arg(long, short = 'n', value_name = "N")]
    lines: Option<usize>,
    /// Begin each line with its time, in UTC
    #[arg(long, short)]
    timestamps: bool,
    #[command(flatten)]
    access: Access,
}

pub async fn main(args: LogsArgs) -> Result<i32> {
    let LogsArgs { source, follow, worker, lines, timestamps, access } = args;
    let request = LogRequest { worker: worker.map(WorkerId), lines, follow };
    let base = match source {
        Some(source) => match address_in(&source)? {
            Some(address) => {
                return ask(access.connect(&address).await?, request, timestamps).await;
            }
            None => in_home(&source),
        },
        None => {
            crate::flags::log_dir().context("no logs are kept here: name a cluster's address")?
        }
    };
    let Some(folder) = LogFolder::find(&base) else {
        bail!("no cluster has left logs in {}: name a cluster's address", base.display());
    };
    say(format_args!("byway: the logs in {}", folder.path().display()));
    match folder.live_address() {
        Some(address) if follow => ask(access.connect(&address).await?, request, timestamps).await,
        _ => {
            let _ = show(&folder.read(request, u64::MAX)?, timestamps);
            Ok(0)
        }
    }
}

/// `None` if it is a path.
fn address_in(source: &Path) -> Result<Option<Address>> {
    let text = source.to_string_lossy();
    let is_path = source.is_dir() || (text.contains('/') && !text.contains("://"));
    Ok((!is_path).then(|| text.parse()).transpose()?)
}

async fn ask(mut client: AdminClient, request: LogRequest, timestamps: bool) -> Result<i32> {
    let first = timeout(TIMEOUT, client.call(&AdminRequest::ReadLogs(request))).await;
    let mut reply: Vec<LogLine> = first.context("the controller does not answer")??;
    // A reader such as `head` may hang up.
    while show(&reply, timestamps).is_ok() && request.follow {
        let Ok(next) = client.call(&AdminRequest::NextLines).await else {
            say(format_args!("byway: the cluster has ended, or cannot be reached"));
            break;
        };
        reply = next;
    }
    Ok(0)
}

fn show(lines: &[LogLine], timestamps: bool) -> std::io::Result<()> {
    let mut stdout = std::io::BufWriter::new(std::io::stdout().lock());
    for line in lines {
        if timestamps {
            let time = UNIX_EPOCH + Duration::from_micros(line.micros);
            write!(stdout, "{} ", humantime::format_rfc3339_millis(time))?;
        }
        writeln!(stdout, "{line}")?;
    }
    stdout.flush()
}
