//! The launch thread, from a worker's commands to its engine's calls and its reports.

mod arguments;
mod errors;
mod fake;
mod harness;
mod order;
mod recovery;
mod urgent;
