//! How to run a controller.

use std::path::PathBuf;

use byway_controller::Config;
use byway_transport::{Address, Credentials};

/// What a server is started with.
#[derive(Debug, Clone)]
pub struct Options {
    /// Where to listen. Port 0 picks a free one.
    pub listen: Address,
    /// What others may prove themselves with. Any address but loopback takes them.
    pub credentials: Option<Credentials>,
    /// The shape of the cluster, and its timeouts.
    pub cluster: Config,
    /// The modules that every worker imports from its own machine.
    pub imports: Vec<String>,
    /// Where compiled programs are kept between runs.
    pub cache_dir: Option<PathBuf>,
}
