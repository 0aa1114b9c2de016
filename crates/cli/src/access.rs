//! The `--credentials` flag, and `byway credentials`.

use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use byway_link::{Address, Client, Credentials};
use clap::{Args, Subcommand};

use crate::process::say;

const VARIABLE: &str = "BYWAY_CREDENTIALS";

#[derive(Debug, Clone, Default, Args)]
pub struct Access {
    /// The file from `byway credentials create`, which any address beyond loopback takes
    /// [env: BYWAY_CREDENTIALS]
    #[arg(long, value_name = "FILE")]
    pub credentials: Option<PathBuf>,
}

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

impl Access {
    /// The file that the flag names, or else the variable.
    pub fn path(&self) -> Option<PathBuf> {
        let inherited = || std::env::var_os(VARIABLE).filter(|path| !path.is_empty());
        self.credentials.clone().or_else(|| inherited().map(Into::into)).map(|path| in_home(&path))
    }

    pub fn load(&self) -> Result<Option<Credentials>> {
        self.path().map(|path| load(&path)).transpose()
    }

    pub async fn connect(&self, address: &Address) -> Result<Client> {
        Ok(Client::connect(address, self.load()?.as_ref()).await?)
    }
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
        Command::Certificate { file } => load(&in_home(&file))?.certificate().to_owned(),
        Command::MonitoringToken { file } => load(&in_home(&file))?.monitoring_token() + "\n",
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(0)
}

/// A shell leaves the tilde of `--flag=~/path` alone.
pub fn in_home(path: &Path) -> PathBuf {
    let parts = path.strip_prefix("~").ok().zip(std::env::home_dir());
    parts.map_or(path.into(), |(rest, home)| home.join(rest))
}

/// Only warns of a file that anyone can read, since that is how containers get their secrets.
fn load(path: &Path) -> Result<Credentials> {
    let credentials = Credentials::load(path)?;
    if std::fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o006 != 0) {
        let path = path.display();
        tracing::warn!("every user of this machine may open {path}: run `chmod 600 {path}`");
    }
    Ok(credentials)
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
