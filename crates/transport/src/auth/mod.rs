//! Who may connect, and how both ends prove that they belong to the cluster.

pub mod allowlist;
pub mod credentials;
pub mod handshake;
pub mod listener;
pub mod peer_uid;
mod pending;
mod refusals;
