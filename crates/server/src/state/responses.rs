//! A session's responses on their way out.
//!
//! Each write wakes three of the client's threads, also for a response that nothing waits for. Such
//! a one is held until another goes out, or for a moment.

use std::sync::Arc;
use std::time::Duration;

use byway_ifrt::proto::IfrtResponse;
use byway_ifrt::{ReplyTo, Responder, Response};
use byway_protocol::Result;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Notify, mpsc};
use tonic::Status;

const HOLD: Duration = Duration::from_millis(2);

pub type ResponseSender = mpsc::Sender<Result<IfrtResponse, Status>>;

pub struct Responses {
    sender: ResponseSender,
    responder: Responder,
    held: Vec<IfrtResponse>,
    holding: Arc<Notify>,
    overflowed: Arc<Notify>,
}

impl Responses {
    pub fn new(sender: ResponseSender) -> Self {
        let (responder, held, holding, overflowed) = Default::default();
        Self { sender, responder, held, holding, overflowed }
    }

    pub fn push(&mut self, reply_to: ReplyTo, result: Result<Response<'_>>, may_hold: bool) {
        self.held.push(self.responder.respond(reply_to, result));
        match (may_hold, self.held.len()) {
            (false, _) => self.flush(),
            (true, 1) => self.holding.notify_one(),
            (true, _) => {}
        }
    }

    pub fn flush(&mut self) {
        for response in self.held.drain(..) {
            if let Err(TrySendError::Full(_)) = self.sender.try_send(Ok(response)) {
                self.overflowed.notify_one();
            }
        }
    }

    /// Resolves once a response has not fitted the queue. The client would wait for it for ever, so
    /// the session must end.
    pub fn overflowed(&self) -> impl Future<Output = ()> + use<> {
        self.overflowed.clone().notified_owned()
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

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_response_that_does_not_fit_is_noticed_even_if_the_queue_drains_again() {
        let (sender, mut queue) = mpsc::channel(1);
        let mut responses = Responses::new(sender);
        let (reply_to, _) = byway_ifrt::parse(Default::default());
        responses.push(reply_to, Ok(Response::Done), false);
        assert!(responses.overflowed().now_or_never().is_none());
        responses.push(reply_to, Ok(Response::Done), false);
        queue.try_recv().unwrap().unwrap();
        assert!(responses.overflowed().now_or_never().is_some());
    }
}
