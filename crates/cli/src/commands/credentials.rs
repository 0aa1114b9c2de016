//! `byway credentials`.

use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use byway_transport::Credentials;
use clap::Subcommand;

use crate::flags::credentials::VARIABLE;
use crate::flags::in_home;
use crate::process::say;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make a token, a certificate and its key, as one file to copy to every host
    Create {
        /// Where to put them
        file: PathBuf,
        /// Replace the file if there is one
        #[arg(long)]
        force: bool,
    },
    /// Print the certificate, which scrapers and browsers can check the controller by
    Certificate {
        /// The credentials
        #[arg(env = VARIABLE)]
        file: PathBuf,
    },
    /// Print a token that can read the status and the metrics, and do nothing else
    MonitoringToken {
        /// The credentials
        #[arg(env = VARIABLE)]
        file: PathBuf,
    },
}

pub fn main(command: Command) -> Result<i32> {
    let text = match command {
        Command::Create { file, force } => {
            let file = in_home(&file);
            create(&file, force).with_context(|| format!("cannot create {}", file.display()))?;
            say(format_args!(
                "byway: made {}. Copy it to every host, and let nobody else read it",
                file.display()
            ));
            return Ok(0);
        }
        Command::Certificate { file } => {
            Credentials::load(&in_home(&file))?.certificate().to_owned()
        }
        Command::MonitoringToken { file } => {
            Credentials::load(&in_home(&file))?.monitoring_token() + "\n"
        }
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(0)
}

/// Nobody sees the file before it is whole, and nobody else at all.
fn create(path: &Path, force: bool) -> Result<()> {
    let folder = std::path::absolute(path)?.parent().context("it is a folder")?.to_owned();
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(Credentials::generate()?.as_bytes())?;
    file.as_file().sync_all()?;
    match if force { file.persist(path) } else { file.persist_noclobber(path) } {
        Err(failure) if failure.error.kind() == std::io::ErrorKind::AlreadyExists => {
            bail!("it exists, and a cluster may depend on it: give --force to replace it")
        }
        outcome => Ok(outcome.map(drop).map_err(|failure| failure.error)?),
    }
}
