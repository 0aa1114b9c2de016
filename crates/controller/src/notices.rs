//! What follows when a worker, or the whole job, has notice that it is about to be ended.
//!
//! [`Controller::notice_outcome`] is the one place that decides it. It is asked again whenever
//! something has changed, for as long as the worker is in its slot.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use byway_protocol::{SessionId, WorkerId};

use crate::recovery::Progress;
use crate::{Action, Controller, Incarnation, Timer};

/// A scheduler signals the processes of a job one after another. Nothing is decided until no notice
/// has come for this long, so that they are judged together.
const SETTLING: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Notices {
    /// Of the workers that are in their slots.
    pub workers: BTreeMap<WorkerId, Notice>,
    /// That of the controller's own process, which stands for the whole job.
    pub job: Option<Notice>,
    /// Whether anything has happened that may change an outcome.
    pub must_review: bool,
    newest: Option<Instant>,
    is_ticking: bool,
}

#[derive(Default)]
pub struct Notice {
    /// The sessions whose scripts have been told of it.
    told: BTreeSet<SessionId>,
}

/// What a worker's notice leads to, as things stand.
enum Outcome {
    /// Nobody needs the worker, so it exits.
    Leave,
    /// The snapshots go to storage, and the worker exits once they are there.
    Suspend,
    /// These scripts are told of a preemption, so that they can save. The worker serves on.
    Tell(Vec<SessionId>),
}

impl Controller {
    /// Whether the process in this slot is about to be ended.
    pub fn has_notice(&self, worker: WorkerId) -> bool {
        self.notices.workers.contains_key(&worker)
    }

    /// Whether the whole job is about to be ended.
    pub fn is_preempted(&self) -> bool {
        self.notices.job.is_some()
    }

    pub(crate) fn take_notice(&mut self, worker: WorkerId) {
        if !self.has_notice(worker) {
            self.notices.workers.insert(worker, Notice::default());
            self.notices.newest = Some(self.now);
            self.timers.insert((self.now + SETTLING, Timer::Notices));
        }
    }

    pub(crate) fn preempt_job(&mut self) {
        self.notices.job.get_or_insert_default();
        self.notices.must_review = true;
    }

    pub(crate) fn tick_notices(&mut self) {
        (self.notices.is_ticking, self.notices.must_review) = (false, true);
    }

    pub(crate) fn review_notices(&mut self) {
        if !std::mem::take(&mut self.notices.must_review) {
            return;
        }
        if self.is_preempted() {
            self.tell(None, self.all_sessions());
        }
        if self.notices.newest.is_some_and(|newest| self.now < newest + SETTLING) {
            return;
        }
        // A suspension is the same for all workers.
        let mut progress = None;
        for worker in Vec::from_iter(self.notices.workers.keys().copied()) {
            match self.notice_outcome(worker) {
                Outcome::Leave => self.let_go(worker),
                Outcome::Suspend => match progress.get_or_insert_with(|| self.suspend()) {
                    Progress::Storing => {}
                    Progress::Excludes(sessions) => self.tell(Some(worker), sessions.clone()),
                    Progress::Stored => self.let_go(worker),
                },
                Outcome::Tell(sessions) => self.tell(Some(worker), sessions),
            }
        }
        if !self.notices.workers.is_empty()
            && !std::mem::replace(&mut self.notices.is_ticking, true)
        {
            self.timers.insert((self.now + SETTLING, Timer::Notices));
        }
    }

    /// Decides what a worker's notice leads to.
    fn notice_outcome(&self, _worker: WorkerId) -> Outcome {
        if self.sessions.is_empty() {
            return Outcome::Leave;
        }
        if self.must_suspend() {
            return Outcome::Suspend;
        }
        // The worker has no successor.
        if self.can_suspend() {
            return Outcome::Suspend;
        }
        Outcome::Tell(self.all_sessions())
    }

    fn let_go(&mut self, worker: WorkerId) {
        let number = self.slots()[worker.index()].incarnation;
        self.release(Incarnation { worker, number }, "it left after a notice");
    }

    fn all_sessions(&self) -> Vec<SessionId> {
        let mut all = Vec::from_iter(self.sessions.keys().copied());
        all.sort_unstable();
        all
    }

    /// Tells each of these scripts of a worker's notice, or of the job's, unless it knows.
    fn tell(&mut self, worker: Option<WorkerId>, mut sessions: Vec<SessionId>) {
        let notice = match worker {
            Some(worker) => self.notices.workers.get_mut(&worker),
            None => self.notices.job.as_mut(),
        };
        let told = &mut notice.expect("it has notice").told;
        told.retain(|session| self.sessions.contains_key(session));
        sessions.retain(|&session| told.insert(session));
        self.actions.extend(sessions.into_iter().map(Action::Preempt));
    }
}
