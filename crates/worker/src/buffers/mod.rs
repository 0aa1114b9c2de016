//! The shards that a worker holds, and the budget that they must fit.

pub mod budget;
pub mod buffer;
pub mod host_copies;
pub mod imports;
pub mod shares;
pub mod table;
