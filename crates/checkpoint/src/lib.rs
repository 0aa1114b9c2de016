//! Moves shards between a worker's memory and storage, in Orbax's formats and as safetensors.
//!
//! The controller's process turns a request into a task for each worker with [`plan_save`] or
//! [`plan_load`]. A worker does its part with [`Writer`] or [`load`], which block. [`verify`]
//! checks what is stored.
//!
//! A save touches nothing that a reader can see until it is committed: workers write files whose
//! names belong to that one attempt, and one of them then links or renames those into place.

mod cast;
mod client;
mod codec;
mod commit;
mod commit_protocol;
mod files;
mod grid;
mod io;
mod load;
mod model;
mod ocdbt;
mod plan;
mod safetensors;
mod snapshots;
mod storage;
mod stored;
mod task;
mod verify;
mod write;
mod zarr;

pub use client::{HostArray, save_host_arrays};
pub use commit_protocol::Awaited;
pub use files::{check_writable, write_files};
pub use io::Io;
pub use load::{load, load_in_batches};
pub use plan::{Format, Placed, Zarr, plan_load, plan_save};
pub use safetensors::{Block, Part, describe};
pub use snapshots::SnapshotFolder;
pub use storage::{S3Access, s3_access};
pub use task::{
    CheckpointTask, Chunks, FEATURE, Layout, Load, REPORT_BYTES, Save, Share, Source, TensorFile,
    Wanted, Work,
};
pub use verify::{Finding, Verdict, verify};
pub use write::{FileWriter, Receipt, Writer};

use byway_protocol::{Code, Error};

/// Storage does not hold what it should.
fn damaged(message: impl Into<String>) -> Error {
    Error::new(Code::FailedPrecondition, message)
}

/// Storage holds something valid that byway cannot read.
fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::new(Code::Unimplemented, format!("byway does not support {what}"))
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
