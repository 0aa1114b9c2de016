//! The `--credentials` flag.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use byway_transport::{Address, AdminClient, Credentials};
use clap::Args;

use super::in_home;

pub const VARIABLE: &str = "BYWAY_CREDENTIALS";

#[derive(Debug, Clone, Default, Args)]
pub struct Access {
    /// The file from `byway credentials create`, which any address beyond loopback takes
    /// [env: BYWAY_CREDENTIALS]
    #[arg(long, value_name = "FILE")]
    pub credentials: Option<PathBuf>,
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

    pub async fn connect(&self, address: &Address) -> Result<AdminClient> {
        Ok(AdminClient::connect(address, self.load()?.as_ref()).await?)
    }
}

/// Only warns of a file that anyone can read, since that is how containers get their secrets.
pub fn load(path: &Path) -> Result<Credentials> {
    let credentials = Credentials::load(path)?;
    if std::fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o006 != 0) {
        let path = path.display();
        tracing::warn!("every user of this machine may open {path}: run `chmod 600 {path}`");
    }
    Ok(credentials)
}
