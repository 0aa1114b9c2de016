//! The launch thread, from a worker's commands to its engine's calls and its reports.

mod arguments;
mod copies;
mod errors;
mod fake;
mod harness;
mod host_copies;
mod order;
mod queued;
mod recovery;
mod urgent;
