//! The worker's way to the controller.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_protocol::{Code, ControllerRequest, Error, Report, Result, WorkerId};
use byway_transport::{Credentials, Outbox, Team};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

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
}

impl Uplink {
    pub(crate) fn new(
        worker: WorkerId,
        silence_timeout: Duration,
        outbox: Outbox,
        credentials: Option<Credentials>,
    ) -> Self {
        let team = Team::new(outbox.clone(), credentials);
        Self(Arc::new(Inner { worker, silence_timeout, outbox, team, open: Mutex::default() }))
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
