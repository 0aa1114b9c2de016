//! Keeps worker processes running, and sees them through signals and the loss of their controller.

pub mod local;
pub mod log_forwarder;
pub mod preemption;
pub mod rejoin;
pub mod restarts;
pub mod scheduler;
