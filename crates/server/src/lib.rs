//! The controller's I/O. It moves bytes and keeps time, and `byway_controller` decides.
//!
//! One port serves everything, and a connection's first bytes say what it is. Each kind has tasks of
//! its own: `client` for JAX, `workers`, `admin` for the command and the client package, and
//! `observe` for HTTP. They hand events to the `driver`, which carries out the controller's actions
//! on the connections and queues in `state`.

mod admin;
mod calibrations;
mod client;
mod compile;
mod driver;
mod logs;
mod observe;
mod options;
mod plugins;
mod refusal;
mod server;
mod snapshots;
mod state;
mod tunnel;
mod workers;

pub use byway_controller::{
    Config, LARGEST_TEAM, Limits, MembershipChange, Process, RecoveryConfig, RecoveryMode,
};
pub use logs::LogFolder;
pub use options::Options;
pub use server::Server;
pub use tunnel::open_tunnel;
