//! Reads a session's requests in batches.
//!
//! Passing each call of a tight loop on at once wakes five threads, which costs more than the call.
//! So once a client streams requests that it does not wait for, they are gathered for a moment. A
//! request that it may wait for ends the gathering, and so is never delayed.

use std::sync::Arc;
use std::time::Duration;

use byway_ifrt::{ReplyTo, Request, parse, proto};
use futures_util::{FutureExt, Stream, TryStreamExt};
use tokio::time::{Instant, sleep_until};
use tonic::Status;

use crate::state::gathering::Gathering;

/// The most requests that are taken under one lock.
const BATCH: usize = 128;

/// A client streams once this many requests in a row were not waited for, and came without a `PAUSE`.
const STREAK: usize = 32;
const PAUSE: Duration = Duration::from_millis(1);

/// How long a batch of a stream is gathered.
const GATHER: Duration = Duration::from_millis(1);

pub struct Batches<S> {
    requests: S,
    streak: usize,
    last: Instant,
    gathering: Arc<Gathering>,
}

impl<S: Stream<Item = Result<proto::IfrtRequest, Status>> + Unpin> Batches<S> {
    pub fn new(requests: S, gathering: Arc<Gathering>) -> Self {
        Self { requests, streak: 0, last: Instant::now(), gathering }
    }

    /// At least one request, unless the stream has ended.
    pub async fn next(&mut self) -> Result<Option<Vec<(ReplyTo, Request)>>, Status> {
        let Some(first) = self.requests.try_next().await? else { return Ok(None) };
        let began = Instant::now();
        if began - self.last > PAUSE {
            self.streak = 0;
        }
        let mut begun = self.gathering.batches.lock().await;
        *begun += 1;
        let mut unwanted = std::pin::pin!(self.gathering.unwanted.notified());
        let (mut batch, mut next) = (Vec::new(), Some(first));
        while let Some((reply_to, request)) = next.take().map(parse) {
            self.streak = if is_streamed(&request) { self.streak + 1 } else { 0 };
            self.last = Instant::now();
            batch.push((reply_to, request));
            if batch.len() < BATCH {
                let more = self.requests.try_next();
                let more = match self.streak >= STREAK && self.streak >= batch.len() {
                    true => tokio::select! {
                        biased;
                        more = more => Some(more),
                        () = &mut unwanted => None,
                        () = sleep_until(began + GATHER) => None,
                    },
                    false => more.now_or_never(),
                };
                next = more.transpose()?.flatten();
            }
        }
        Ok(Some(batch))
    }
}

/// Whether the client goes on without the answer.
pub fn is_streamed(request: &Request) -> bool {
    match request {
        Request::Execute(run) => !run.results.is_empty(),
        Request::Destruct(_) | Request::Upload(_) | Request::Regroup { .. } => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use proto::ifrt_request::Request as Wire;
    use tokio::sync::mpsc;
    use tokio_stream::wrappers::UnboundedReceiverStream;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_stream_is_gathered_and_a_wait_or_the_clock_ends_that() {
        let (sender, requests) = mpsc::unbounded_channel();
        let mut batches = Batches::new(UnboundedReceiverStream::new(requests), Arc::default());
        let destruct = || Wire::DestructArrayRequest(Default::default());
        let wait = || Wire::CheckValueReadyRequest(Default::default());
        let mut delay_of = async |requests: Vec<Wire>| {
            let (count, began) = (requests.len(), Instant::now());
            for request in requests.into_iter().map(Some) {
                sender.send(Ok(proto::IfrtRequest { request, request_metadata: None })).unwrap();
            }
            assert_eq!(batches.next().await.unwrap().unwrap().len(), count);
            began.elapsed()
        };
        for _ in 1..STREAK {
            assert_eq!(delay_of(vec![destruct()]).await, Duration::ZERO);
        }
        assert_eq!(delay_of(vec![destruct()]).await, GATHER);
        assert_eq!(delay_of(vec![destruct(), wait()]).await, Duration::ZERO);
        assert_eq!(delay_of(vec![destruct()]).await, Duration::ZERO);
        assert_eq!(delay_of(vec![destruct(); STREAK]).await, GATHER);
        tokio::time::advance(2 * PAUSE).await;
        assert_eq!(delay_of(vec![destruct()]).await, Duration::ZERO);
    }
}
