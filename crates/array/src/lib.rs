//! Dtypes, shapes, shardings, reshard plans and strided copies. Everything here is pure.

mod devices;
mod dtype;
mod hash;
mod index;
mod region;
mod reshard;
pub mod runs;
mod sharding;
mod strided;

pub use devices::{DeviceId, DeviceList};
pub use dtype::DType;
pub use hash::hash_region;
pub use region::{MAX_RANK, Region, Shape};
pub use reshard::{Piece, plan_reshard};
pub use sharding::{ArraySpec, MemoryKind, ShardSpec, Sharding, Tiling};
pub use strided::{Strided, copy_strided};

/// A shape, sharding or view that contradicts itself.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Returns early with an [`Invalid`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
