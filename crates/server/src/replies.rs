//! A session's responses on their way out.
//!
//! Each write wakes three of the client's threads, also for a response that nothing waits for. Such
//! a one is held until another goes out, or for a moment.

use std::sync::Arc;
use std::time::Duration;

use byway_ifrt::proto::IfrtResponse;
use tokio::sync::{Notify, mpsc};
use tonic::Status;

const HOLD: Duration = Duration::from_millis(2);

pub type Responses = mpsc::Sender<Result<IfrtResponse, Status>>;

pub struct Replies {
    responses: Responses,
    held: Vec<IfrtResponse>,
    holding: Arc<Notify>,
    /// Whether the client goes on without the answer to the request that is being taken.
    pub may_hold: bool,
}

impl Replies {
    pub fn new(responses: Responses) -> Self {
        Self { responses, held: Vec::new(), holding: Arc::default(), may_hold: false }
    }

    pub fn push(&mut self, response: IfrtResponse) {
        self.held.push(response);
        match (self.may_hold, self.held.len()) {
            (false, _) => self.flush(),
            (true, 1) => self.holding.notify_one(),
            (true, _) => {}
        }
    }

    pub fn flush(&mut self) {
        self.held.drain(..).for_each(|response| drop(self.responses.try_send(Ok(response))));
    }

    /// Calls `flush` whenever responses have been held for long enough. Never returns.
    pub fn keep_time<F: FnMut()>(&self, mut flush: F) -> impl Future<Output = ()> + use<F> {
        let holding = self.holding.clone();
        async move {
            loop {
                holding.notified().await;
                tokio::time::sleep(HOLD).await;
                flush();
            }
        }
    }
}
