//! The `--credentials` flag.

use std::path::PathBuf;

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
        Ok(self.path().map(|path| Credentials::load(&path)).transpose()?)
    }

    pub async fn connect(&self, address: &Address) -> Result<AdminClient> {
        Ok(AdminClient::connect(address, self.load()?.as_ref()).await?)
    }
}
