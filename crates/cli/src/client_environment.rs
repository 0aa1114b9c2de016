//! The variables with which stock JAX finds a cluster.

use std::process::Command;

use byway_transport::Address;

/// What would make a worker's own JAX a client of the cluster.
pub(crate) const POINTERS: [&str; 3] = ["JAX_PLATFORMS", "JAX_BACKEND_TARGET", "BYWAY_ADDRESS"];

/// Callbacks and host-side code need the local CPU as well.
pub const PLATFORMS: &str = "proxy,cpu";

/// The variables that gRPC needs in order to reach a controller on this host.
pub fn for_grpc(host: &str) -> [(&'static str, String); 2] {
    [("IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS", "true".into()), bypass_proxy(host)]
}

/// gRPC obeys `http_proxy` even on loopback and for abstract Unix sockets. This variable adds a
/// host to those that it reaches directly.
pub fn bypass_proxy(host: &str) -> (&'static str, String) {
    // gRPC reads only the first of these that is set.
    let direct =
        ["no_grpc_proxy", "no_proxy"].into_iter().find_map(|name| std::env::var(name).ok());
    let direct = direct.into_iter().filter(|hosts| !hosts.is_empty()).chain([host.into()]);
    ("no_grpc_proxy", Vec::from_iter(direct).join(","))
}

pub(crate) fn point_at<'a>(command: &'a mut Command, address: &Address) -> &'a mut Command {
    // The client warns that loopback is not encrypted, and logs a stack trace at a clean exit.
    let log_level = std::env::var("TF_CPP_MIN_LOG_LEVEL").ok().filter(|level| level != "1");
    let values = [PLATFORMS.into(), format!("grpc://{address}"), address.to_string()];
    command
        .env("TF_CPP_MIN_LOG_LEVEL", log_level.as_deref().unwrap_or("2"))
        .envs(POINTERS.into_iter().zip(values))
        .envs(for_grpc(&address.host))
}
