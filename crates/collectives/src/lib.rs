//! Packed reductions between device groups.
//!
//! A [`Scheduler`] cuts the leaves of a pack into parts and gives each part to one worker, its
//! owner. The owner fetches the part from every group, adds the terms in group order, and hands the
//! result to each worker that needs it. So every element is computed once and in one order, however
//! the leaves are packed or sharded, and with owners spread evenly a worker sends less than twice
//! its own data, however many groups there are. [`exchange`] carries out one worker's [`WorkerPlan`].

mod arithmetic;
mod exchange;
mod parts;
mod plan;
mod schedule;

pub use arithmetic::Arithmetic;
pub use byway_transport::Peers;
pub use exchange::exchange;
pub use plan::WorkerPlan;
pub use schedule::{Leaf, Scheduler};

/// The name of the workers' feature, whose tasks have [`WorkerPlan`] as their body.
pub const FEATURE: &str = "reduction";
