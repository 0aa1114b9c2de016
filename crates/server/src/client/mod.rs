//! Talks to JAX clients, in the IFRT Proxy protocol over gRPC.

mod accepted;
mod batching;
pub mod download;
mod executables;
mod grpc;
mod hash;
mod session;
pub mod upload;

pub use self::accepted::Accepted;
use crate::compile::Compiler;
use crate::driver::Driver;
use crate::plugins::Plugins;

/// What the sessions share.
#[derive(Clone)]
pub struct Service {
    pub driver: Driver,
    pub compiler: Compiler,
    pub plugins: Plugins,
}
