//! The worker's way to the controller.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_protocol::{Code, ControllerRequest, Error, HEARTBEAT, OpId, Report, Result, WorkerId};
use byway_transport::{Credentials, Outbox, Team};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use crate::gloo::waits::Wait;

/// Sends reports and asks questions, from any thread.
#[derive(Clone)]
pub struct Uplink(Arc<Inner>);

type Asker = oneshot::Sender<Result<Bytes>>;

struct Inner {
    worker: WorkerId,
    silence_timeout: Duration,
    outbox: Outbox,
    team: Team,
    /// The number of the last question, and those without an answer.
    open: Mutex<(u64, FxHashMap<u64, Asker>)>,
    /// The cancellations that may have passed their ops on the way here.
    cancelled: Mutex<FxHashMap<OpId, Error>>,
}

impl Uplink {
    pub(crate) fn new(
        worker: WorkerId,
        silence_timeout: Duration,
        outbox: Outbox,
        credentials: Option<Credentials>,
    ) -> Self {
        let team = Team::new(outbox.clone(), credentials);
        let (open, cancelled) = Default::default();
        Self(Arc::new(Inner { worker, silence_timeout, outbox, team, open, cancelled }))
    }

    /// This worker's id.
    pub fn worker(&self) -> WorkerId {
        self.0.worker
    }

    /// How long a connection to another machine may be silent.
    pub fn silence_timeout(&self) -> Duration {
        self.0.silence_timeout
    }

    /// Asks the controller. It answers every question, or the worker ends with the link.
    pub async fn ask(&self, question: ControllerRequest) -> Result<Bytes> {
        // The first collective of an epoch waits there for the addresses of its peers.
        let _wait = matches!(question, ControllerRequest::Get(..)).then(Wait::begin);
        self.pose(question).await.unwrap_or_else(unanswered)
    }

    /// Like [`ask`](Self::ask), for threads outside the runtime.
    pub fn ask_blocking(&self, question: ControllerRequest) -> Result<Bytes> {
        self.pose(question).blocking_recv().unwrap_or_else(unanswered)
    }

    pub(crate) fn outbox(&self) -> &Outbox {
        &self.0.outbox
    }

    pub(crate) fn team(&self) -> &Team {
        &self.0.team
    }

    pub(crate) fn answered(&self, number: u64, answer: Result<Bytes>) {
        if let Some(asker) = self.0.open.lock().1.remove(&number) {
            let _ = asker.send(answer);
        }
    }

    /// Answers one of the controller's requests.
    pub(crate) fn respond(&self, number: u64, reply: Result<Bytes>) {
        let response = Report::Response(number, reply);
        match number {
            HEARTBEAT => self.0.outbox.send_urgent(&response),
            _ => self.0.outbox.send(&response),
        }
    }

    /// Notes the urgent copy of a cancellation, whose op may be yet to come.
    pub(crate) fn keep_cancellation(&self, op: OpId, error: Error) {
        self.0.cancelled.lock().insert(op, error);
    }

    /// Takes the error of an op that has been cancelled. An op that arrives must fail with it at once.
    pub(crate) fn cancellation(&self, op: OpId) -> Option<Error> {
        self.0.cancelled.lock().remove(&op)
    }

    /// Names this worker in an error of its own.
    pub(crate) fn blame(&self, what: &str, error: Error) -> Error {
        error.context(format_args!("{what} failed on worker {}", self.worker())).on(self.worker())
    }

    fn pose(&self, question: ControllerRequest) -> oneshot::Receiver<Result<Bytes>> {
        let (sender, receiver) = oneshot::channel();
        let (last, open) = &mut *self.0.open.lock();
        *last += 1;
        open.insert(*last, sender);
        self.0.outbox.send(&Report::Request(*last, question));
        receiver
    }
}

fn unanswered(_: oneshot::error::RecvError) -> Result<Bytes> {
    Err(Error::new(Code::Unavailable, "the controller did not answer"))
}
