//! This worker's share of the hash of an array.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::hash_region;
use byway_protocol::{HashTask, Result, decode, encode};
use futures_util::future::BoxFuture;

use crate::buffers::table::missing;
use crate::{Context, Feature, Outcome, blocking};

/// Replies with the sum of its shards' shares.
pub struct Hasher;

impl Feature for Hasher {
    fn run(self: Arc<Self>, task: Context, body: Bytes) -> BoxFuture<'static, Result<Outcome>> {
        Box::pin(blocking(move || {
            let HashTask { shape, shards } = decode(&body)?;
            let (input, mut sum) = (task.inputs.first().ok_or_else(missing)?, 0u64);
            for (device, region) in shards {
                let (element, bytes) =
                    (input.spec(device)?.dtype.size(), input.read_blocking(device)?);
                sum = sum.wrapping_add(hash_region(&shape, &region, element, &bytes));
            }
            Ok(Outcome { reply: encode(&sum), ..Outcome::default() })
        }))
    }
}
