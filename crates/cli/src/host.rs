//! The Python that the command runs in.

use std::path::PathBuf;
use std::sync::Arc;

use byway_worker::{Features, Platform};

use crate::flags::share::Share;

/// What the command needs from the Python that it runs in.
pub trait Host {
    /// The interpreter, in which the cluster's other processes are started too.
    fn python(&self) -> PathBuf;

    /// The engine and features of a worker with this many devices, or else the usual number.
    fn worker(
        &self,
        platform: &str,
        devices: Option<u32>,
        share: Share,
    ) -> byway_protocol::Result<(Arc<dyn Platform>, Features)>;
}
