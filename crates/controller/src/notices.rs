//! What follows when a worker, or the whole job, has notice that it is about to be ended.
//!
//! [`Controller::notice_outcome`] is the one place that decides it. It is asked again whenever
//! something has changed, for as long as the worker is in its slot. `drains` carries out a drain.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use byway_protocol::{Code, Error, EventKind, SessionId, WorkerId};

use crate::recovery::Progress;
use crate::{
    Action, Controller, Incarnation, MembershipChange, Process, RequestId, Response, Timer,
};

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

pub struct Notice {
    /// The sessions whose scripts have been told of it.
    told: BTreeSet<SessionId>,
    /// Since when a spare has been there to take the slot.
    pub ready_since: Option<Instant>,
    /// Whether a drain that had a spare has been called off.
    pub was_called_off: bool,
    /// Whether it had had all its time by then.
    pub was_overdue: bool,
    /// Those who have asked for the drain, and wait for its end.
    pub requests: Vec<RequestId>,
    /// What the worker waits for, for the user.
    state: String,
    successor: Successor,
}

/// How far the worker's supervisor has come with starting a successor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Successor {
    NotAsked,
    Asked(Instant),
    None,
}

/// What a worker's notice leads to, as things stand.
enum Outcome {
    /// Nobody needs the worker, so it exits.
    Leave,
    /// The snapshots go to storage, and the worker exits once they are there.
    Suspend,
    /// These scripts are told of a preemption, so that they can save. The worker serves on.
    Tell(Vec<SessionId>, String),
    /// Its slot goes to this spare, or to a successor that its supervisor starts.
    Drain(Option<RequestId>),
}

impl Notice {
    fn new() -> Self {
        let (told, ready_since, was_called_off, was_overdue, requests) = Default::default();
        let state = "it has just had notice".into();
        Self {
            told,
            ready_since,
            was_called_off,
            was_overdue,
            requests,
            state,
            successor: Successor::NotAsked,
        }
    }
}

impl Controller {
    /// Whether the process in this slot is about to be ended.
    pub fn has_notice(&self, worker: WorkerId) -> bool {
        self.notices.workers.contains_key(&worker)
    }

    /// What a worker that has notice waits for.
    pub fn notice_state(&self, worker: WorkerId) -> Option<&str> {
        Some(&self.notices.workers.get(&worker)?.state)
    }

    /// Whether the whole job is about to be ended.
    pub fn is_preempted(&self) -> bool {
        self.notices.job.is_some()
    }

    pub(crate) fn take_notice(&mut self, worker: WorkerId) {
        if !self.has_notice(worker) {
            self.notices.workers.insert(worker, Notice::new());
            self.notices.newest = Some(self.now);
            self.timers.insert((self.now + SETTLING, Timer::Notices));
            self.record(EventKind::Notice, format!("worker {worker} has notice"));
        }
    }

    /// Gives a worker notice at a user's request.
    pub(crate) fn request_drain(&mut self, id: RequestId, worker: WorkerId) {
        let last = self.config.workers - 1;
        let why = match self.slots().get(worker.index()) {
            None => format!("there is no worker {worker}: the cluster has workers 0 to {last}"),
            Some(slot) if !slot.is_taken() => {
                format!("worker {worker} cannot be drained: no process is in its slot")
            }
            Some(_) if !self.membership.is_up(worker) => {
                format!("worker {worker} cannot be drained: it is still starting")
            }
            Some(_) => {
                self.take_notice(worker);
                return self.notice(worker).requests.push(id);
            }
        };
        self.respond(id, Err(Error::new(Code::FailedPrecondition, why)));
    }

    pub(crate) fn preempt_job(&mut self) {
        if !self.is_preempted() {
            self.notices.job = Some(Notice::new());
            self.record(EventKind::Preemption, "the whole job has notice".into());
        }
        self.notices.must_review = true;
    }

    pub(crate) fn no_successor(&mut self, of: &Process) {
        for (worker, notice) in &mut self.notices.workers {
            let own = self.membership.slots[worker.index()].registration.as_ref();
            if own.is_some_and(|own| Process::of(own) == *of) {
                (notice.successor, self.notices.must_review) = (Successor::None, true);
            }
        }
    }

    /// Forgets the notice of a worker that is lost, and fails the drain that it was part of.
    pub(crate) fn end_notice(&mut self, worker: WorkerId, loss: &Error) {
        let own = self.notices.workers.remove(&worker).map(|notice| notice.requests);
        if own.is_some() {
            self.note_preempted();
        }
        for id in own.into_iter().chain(self.drains.moving.remove(&worker)).flatten() {
            self.respond(id, Err(loss.clone()));
        }
        self.notices.must_review = true;
    }

    pub(crate) fn tick_notices(&mut self) {
        (self.notices.is_ticking, self.notices.must_review) = (false, true);
    }

    pub(crate) fn review_notices(&mut self) {
        if !std::mem::take(&mut self.notices.must_review) && self.drains.is_idle() {
            return;
        }
        if self.is_preempted() {
            self.tell(None, self.all_sessions());
        }
        let is_settling = self.notices.newest.is_some_and(|newest| self.now < newest + SETTLING);
        let (mut workers, mut spares) = (Vec::new(), Vec::new());
        // A suspension is the same for all workers.
        let mut progress = None;
        for worker in Vec::from_iter(self.notices.workers.keys().copied().filter(|_| !is_settling))
        {
            let outcome = match self.notice_outcome(worker, &spares) {
                Outcome::Suspend => match progress.get_or_insert_with(|| self.suspend()) {
                    Progress::Storing => Outcome::Suspend,
                    Progress::Excludes(sessions) => {
                        let why = format!("client {} cannot be suspended", sessions[0]);
                        Outcome::Tell(sessions.clone(), why)
                    }
                    Progress::Stored => Outcome::Leave,
                },
                outcome => outcome,
            };
            let spare = self.follow(worker, outcome);
            workers.extend(spare.map(|_| worker));
            spares.extend(spare);
        }
        // A worker that has left may have given its slot to a spare that was chosen for another.
        let mut ready = Vec::from_iter(workers.into_iter().zip(spares));
        ready.retain(|&(_, id)| self.spares.iter().any(|spare| spare.id == id));
        self.drain(ready);
        if !self.notices.workers.is_empty()
            && !std::mem::replace(&mut self.notices.is_ticking, true)
        {
            self.timers.insert((self.now + SETTLING, Timer::Notices));
        }
    }

    /// Decides what a worker's notice leads to. The spares that are `claimed` are for others.
    fn notice_outcome(&self, worker: WorkerId, claimed: &[RequestId]) -> Outcome {
        let is_supervised = self.process(worker).supervisor.is_some();
        let spare = self.successor(worker, claimed).filter(|_| self.membership.is_formed());
        let is_coming = match self.notices.workers[&worker].successor {
            Successor::NotAsked => is_supervised && self.config.recovery.timeout.is_some(),
            Successor::Asked(since) => self.now - since < self.drain_timeout(),
            Successor::None => false,
        };
        let has_successor = spare.is_some() || (is_coming && self.membership.is_formed());
        let obstacle = if self.is_preempted() {
            "the whole job has notice"
        } else if self.must_suspend() || (!has_successor && self.can_suspend()) {
            return Outcome::Suspend;
        } else if !has_successor {
            "no spare can take its slot"
        } else {
            let at_risk = |session| Some((session, self.why_not_move(session, worker)?));
            let at_risk = Vec::from_iter(self.all_sessions().into_iter().filter_map(at_risk));
            let Some((session, why)) = at_risk.first() else { return Outcome::Drain(spare) };
            let why = format!("client {session} would lose its arrays, since {why}");
            return Outcome::Tell(at_risk.into_iter().map(|(session, _)| session).collect(), why);
        };
        // A supervisor that outlives the job's notice would only start another.
        if self.sessions.is_empty() && !(self.is_preempted() && is_supervised) {
            return Outcome::Leave;
        }
        Outcome::Tell(self.all_sessions(), obstacle.into())
    }

    /// Acts on an outcome. Gives the spare, if the slot can be handed over to it now.
    fn follow(&mut self, worker: WorkerId, outcome: Outcome) -> Option<RequestId> {
        let (now, timeout, process) = (self.now, self.drain_timeout(), self.process(worker));
        let is_up = self.membership.is_up(worker);
        let notice = self.notice(worker);
        let ready_since = notice.ready_since.take();
        match outcome {
            Outcome::Leave => {
                for id in self.let_go(worker, "it left after a notice") {
                    self.respond(id, Ok(Response::Done));
                }
                self.record(EventKind::Drain, format!("worker {worker} has left"));
                self.review_spares();
            }
            Outcome::Suspend => notice.state = "the snapshots are being stored".into(),
            Outcome::Tell(sessions, why) => {
                notice.was_called_off |= ready_since.is_some();
                notice.was_overdue |= ready_since.is_some_and(|since| now - since >= timeout);
                notice.state = format!("it cannot be moved: {why}");
                let line = format!("worker {worker} has notice and cannot be moved: {why}");
                let line = format!("{line}; the script is told of a preemption");
                for id in std::mem::take(&mut notice.requests) {
                    self.respond(id, Err(Error::new(Code::FailedPrecondition, line.clone())));
                }
                if self.tell(Some(worker), sessions) && !self.is_preempted() {
                    self.announce(EventKind::Preemption, line);
                }
            }
            Outcome::Drain(Some(spare)) if is_up => {
                notice.state = "its work is ending, before a spare takes its slot".into();
                notice.ready_since = ready_since.or(Some(now));
                return Some(spare);
            }
            Outcome::Drain(Some(_)) => notice.state = "it is still starting".into(),
            Outcome::Drain(None) => {
                notice.state = "its successor is starting".into();
                if notice.successor == Successor::NotAsked {
                    notice.successor = Successor::Asked(now);
                    let wanted = MembershipChange::SuccessorWanted(process);
                    self.actions.push_back(Action::Membership(wanted));
                }
            }
        }
        None
    }

    /// Has a worker with notice exit, and gives those who wait for its drain.
    pub(crate) fn let_go(&mut self, worker: WorkerId, cause: &str) -> Vec<RequestId> {
        let notice = self.notices.workers.remove(&worker).expect("it has notice");
        let number = self.slots()[worker.index()].incarnation;
        self.release(Incarnation { worker, number }, cause);
        notice.requests
    }

    fn notice(&mut self, worker: WorkerId) -> &mut Notice {
        self.notices.workers.get_mut(&worker).expect("it has notice")
    }

    pub(crate) fn all_sessions(&self) -> Vec<SessionId> {
        let mut all = Vec::from_iter(self.sessions.keys().copied());
        all.sort_unstable();
        all
    }

    /// Tells these scripts of a worker's notice, or of the job's. Returns whether any did not know.
    fn tell(&mut self, worker: Option<WorkerId>, mut sessions: Vec<SessionId>) -> bool {
        let notice = match worker {
            Some(worker) => self.notices.workers.get_mut(&worker),
            None => self.notices.job.as_mut(),
        };
        let told = &mut notice.expect("it has notice").told;
        told.retain(|session| self.sessions.contains_key(session));
        sessions.retain(|&session| told.insert(session));
        self.actions.extend(sessions.iter().copied().map(Action::Preempt));
        !sessions.is_empty()
    }
}
