//! The Python callbacks that workers wait for, and their timeout.
//!
//! Each call blocks a thread of its worker, so the workers bound how many wait here.

use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_protocol::{
    CallSite, CallbackAnswer, CallbackMessage, CallbackQueueId, Code, Error, OpId, Result, WorkerId,
};
use rustc_hash::FxHashMap;

use crate::recovery::{CallRecord, Recall};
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

/// A worker, and its number for a request.
type Asker = (Incarnation, u64);

struct Call {
    /// There is none while its launch waits for a recovery.
    asker: Option<Asker>,
    since: Instant,
    /// Where its answer is logged.
    record: Option<CallRecord>,
}

impl Call {
    fn is_from(&self, workers: &[WorkerId]) -> bool {
        self.asker.is_some_and(|(from, _)| workers.contains(&from.worker))
    }

    fn answer(&mut self, answer: Result<Bytes>) -> Option<Action> {
        self.asker.take().map(|(from, request)| Action::Answer(from, request, answer))
    }
}

impl Queues {
    /// When the oldest unanswered call was made.
    pub fn oldest_call(&self, id: CallbackQueueId) -> Option<Instant> {
        self.0.get(&id)?.unanswered.values().map(|call| call.since).min()
    }

    /// Whether one of these workers waits for an answer.
    pub fn is_called(&self, id: CallbackQueueId, workers: &[WorkerId]) -> bool {
        let mut calls = self.0.get(&id).into_iter().flat_map(|queue| queue.unanswered.values());
        calls.any(|call| call.is_from(workers))
    }
}

impl Controller {
    pub(crate) fn open_callback_queue(&mut self, id: CallbackQueueId) {
        self.callbacks.0.insert(id, Queue::default());
    }

    /// Fails all calls that wait for its client, now or later.
    pub(crate) fn close_callback_queue(&mut self, id: CallbackQueueId) {
        let calls = self.callbacks.0.remove(&id).into_iter().flat_map(|queue| queue.unanswered);
        self.actions.extend(calls.filter_map(|(_, mut call)| call.answer(Err(gone()))));
    }

    pub(crate) fn call_back(
        &mut self,
        id: CallbackQueueId,
        asker @ (from, request): Asker,
        body: Bytes,
        site: Option<CallSite>,
    ) {
        let answer = |answer| Action::Answer(from, request, answer);
        let number = match self.callbacks.0.get(&id) {
            None => return self.actions.push_back(answer(Err(gone()))),
            Some(queue) if queue.is_silent => return self.actions.push_back(answer(Err(silent()))),
            Some(queue) => queue.last_number + 1,
        };
        let recall = site.map_or(Recall::New(None), |site| self.recall(from.worker, site, number));
        let queue = self.callbacks.0.get_mut(&id).expect("it was found");
        match recall {
            Recall::Answered(recorded) => self.actions.push_back(answer(recorded)),
            Recall::Running(earlier) => match queue.unanswered.get_mut(&earlier) {
                Some(call) => call.asker = Some(asker),
                None => self.actions.push_back(answer(Err(silent()))),
            },
            Recall::New(record) => {
                queue.last_number = number;
                queue
                    .unanswered
                    .insert(number, Call { asker: Some(asker), since: self.now, record });
                self.actions.push_back(Action::Callback(id, CallbackMessage::Call(number, body)));
            }
        }
    }

    pub(crate) fn callback_answered(
        &mut self,
        id: CallbackQueueId,
        number: u64,
        answer: CallbackAnswer,
    ) {
        let Some(queue) = self.callbacks.0.get_mut(&id) else { return };
        queue.is_silent = false;
        let Some(mut call) = queue.unanswered.remove(&number) else { return };
        self.actions.extend(call.answer(Ok(answer.body.clone())));
        call.record.into_iter().for_each(|record| self.log_answer(record, answer.clone()));
    }

    /// Lets the workers of a logged launch stop waiting. The client's answers are still logged.
    pub(crate) fn release_callers(&mut self, id: CallbackQueueId, entry: OpId, error: &Error) {
        let calls =
            self.callbacks.0.get_mut(&id).into_iter().flat_map(|q| q.unanswered.values_mut());
        let own = calls.filter(|call| call.record.is_some_and(|record| record.entry == entry));
        self.actions.extend(own.filter_map(|call| call.answer(Err(error.clone()))));
    }

    /// Fails the calls of these workers that have waited for `limit`.
    pub(crate) fn expire_calls(&mut self, id: CallbackQueueId, of: &[WorkerId], limit: Duration) {
        let Some(queue) = self.callbacks.0.get_mut(&id) else { return };
        let is_late = |_: &u64, call: &mut Call| call.is_from(of) && self.now - call.since >= limit;
        for (_, mut call) in queue.unanswered.extract_if(is_late) {
            queue.is_silent = true;
            self.actions.extend(call.answer(Err(silent())));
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
