//! Shows what the cluster does: the status, its page and metrics, and traces.

mod metrics;
mod stacks;
mod status;
mod trace;
pub mod web;

pub use self::stacks::{log_stacks, printable, stacks};
pub use self::trace::{Scope, Trace, Tracer};
use crate::compile::Compiler;
use crate::driver::Driver;

/// All that has something to show.
#[derive(Clone)]
pub struct Observer {
    pub driver: Driver,
    pub compiler: Compiler,
    pub tracer: Tracer,
}
