//! The memory that array bytes are read into and sent from.

pub mod aligned;
pub mod pool;
pub mod remote_read;
