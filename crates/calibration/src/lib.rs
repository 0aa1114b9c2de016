//! Calibration statistics for quantization.
//!
//! A running XLA program hands each shard of an observed tensor to a handler in [`ffi`], which
//! counts it into a [`sinks`] entry of that process. The [`Statistics`] of all processes are merged,
//! stored in TensorFlow's format, and turned into ranges by a [`Method`].
//!
//! Merging is associative and commutative, so neither the order of batches nor their sharding shows
//! in the result.

mod count;
mod entropy;
mod error;
pub mod ffi;
mod file;
mod histogram;
pub mod launches;
mod mse;
mod proto;
mod range;
mod simd;
pub mod sinks;
mod summary;

pub use count::{Bf16, Element, F16, count};
pub use error::{Error, Result};
pub use file::check_writable;
pub use histogram::{BIN_LIMITS, Histogram};
pub use range::{Method, Options};
pub use summary::{Average, Extremes, Statistics, Summary, Totals};
