//! The Python callbacks that workers wait for, and their timeout.
//!
//! Each call blocks a thread of its worker, so the workers bound how many wait here.

use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_protocol::{CallbackMessage, CallbackQueueId, Code, Error, WorkerId};
use rustc_hash::FxHashMap;

use crate::{Action, Controller, Incarnation};

#[derive(Default)]
pub struct Queues(FxHashMap<CallbackQueueId, Queue>);

#[derive(Default)]
struct Queue {
    unanswered: FxHashMap<u64, Call>,
    /// Set from when a call has expired until the client shows a sign of life.
    is_silent: bool,
    last_number: u64,
}

struct Call {
    from: Incarnation,
    /// The worker's number for it.
    request: u64,
    since: Instant,
}

impl Queues {
    /// When the oldest unanswered call was made.
    pub fn oldest_call(&self, id: CallbackQueueId) -> Option<Instant> {
        self.0.get(&id)?.unanswered.values().map(|call| call.since).min()
    }

    /// Whether one of these workers waits for an answer.
    pub fn is_called(&self, id: CallbackQueueId, workers: &[WorkerId]) -> bool {
        let mut calls = self.0.get(&id).into_iter().flat_map(|queue| queue.unanswered.values());
        calls.any(|call| workers.contains(&call.from.worker))
    }
}

impl Controller {
    pub(crate) fn open_callback_queue(&mut self, id: CallbackQueueId) {
        self.callbacks.0.insert(id, Queue::default());
    }

    /// Fails all calls that wait for its client, now or later.
    pub(crate) fn close_callback_queue(&mut self, id: CallbackQueueId) {
        let calls = self.callbacks.0.remove(&id).into_iter().flat_map(|queue| queue.unanswered);
        self.actions.extend(calls.map(|(_, c)| Action::Answer(c.from, c.request, Err(gone()))));
    }

    pub(crate) fn call_back(
        &mut self,
        id: CallbackQueueId,
        from: Incarnation,
        request: u64,
        body: Bytes,
    ) {
        self.actions.push_back(match self.callbacks.0.get_mut(&id) {
            None => Action::Answer(from, request, Err(gone())),
            Some(queue) if queue.is_silent => Action::Answer(from, request, Err(silent())),
            Some(queue) => {
                queue.last_number += 1;
                queue.unanswered.insert(queue.last_number, Call { from, request, since: self.now });
                Action::Callback(id, CallbackMessage::Call(queue.last_number, body))
            }
        });
    }

    pub(crate) fn callback_answered(&mut self, id: CallbackQueueId, number: u64, answer: Bytes) {
        let Some(queue) = self.callbacks.0.get_mut(&id) else { return };
        queue.is_silent = false;
        if let Some(Call { from, request, .. }) = queue.unanswered.remove(&number) {
            self.actions.push_back(Action::Answer(from, request, Ok(answer)));
        }
    }

    /// Fails the calls of these workers that have waited for `limit`.
    pub(crate) fn expire_calls(&mut self, id: CallbackQueueId, of: &[WorkerId], limit: Duration) {
        let Some(queue) = self.callbacks.0.get_mut(&id) else { return };
        let is_late = |_: &u64, call: &mut Call| {
            of.contains(&call.from.worker) && self.now - call.since >= limit
        };
        for (_, Call { from, request, .. }) in queue.unanswered.extract_if(is_late) {
            queue.is_silent = true;
            self.actions.push_back(Action::Answer(from, request, Err(silent())));
        }
    }
}

fn silent() -> Error {
    Error::new(
        Code::Aborted,
        "the client did not answer a callback within --client-timeout while other clients waited",
    )
}

fn gone() -> Error {
    Error::new(Code::Cancelled, "the client that owns this callback has gone")
}
