//! Lets the controller trace this worker.

use std::sync::Arc;

use bytes::Bytes;
use byway_profile::Capture;
use byway_protocol::Result;
use futures_util::future::BoxFuture;

use crate::{Context, Feature, Outcome};

impl Feature for Capture {
    /// pathwaysutils expects a result from a run, and never reads it. The body is its one shard.
    fn run(self: Arc<Self>, _task: Context, body: Bytes) -> BoxFuture<'static, Result<Outcome>> {
        Box::pin(async { Ok(Outcome { outputs: vec![vec![body]], ..Outcome::default() }) })
    }

    fn query(self: Arc<Self>, body: Bytes) -> BoxFuture<'static, Result<Bytes>> {
        Box::pin(async move { self.answer(body).await })
    }
}
