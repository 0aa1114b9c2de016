//! The IFRT Proxy protocol, parsed into checked types.
//!
//! [`parse`] turns what a client sends into a [`Request`], and a [`Responder`] turns a [`Response`]
//! into what it expects back. Only the gRPC service itself touches the generated types.

mod array;
mod hlo_sharding;
mod init;
mod options;
mod program;
mod request;
mod responder;
mod response;
mod store;
mod version;
mod wire;

pub use array::{decode_strings, encode_strings, result_spec, tiling_from_hlo};
pub use init::{Cluster, Device};
pub use options::{Options, filter as filter_options};
pub use program::{ColocatedProgram, ProgramSource};
pub use request::{Request, parse};
pub use responder::{ReplyTo, Responder};
pub use response::{ExecutableInfo, Response};
pub use store::StoreBody;
pub use version::negotiate;

/// The generated types and service.
#[allow(missing_docs, clippy::all)]
pub mod proto {
    tonic::include_proto!("xla.ifrt.proxy");
}
