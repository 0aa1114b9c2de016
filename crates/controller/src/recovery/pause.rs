//! The time from a loss until a session has caught up, and the ways in which it always ends.

use std::collections::BTreeMap;
use std::time::Instant;

use byway_protocol::{Code, Error, EventKind, OpId, Readiness, SessionId, WorkerId};
use rustc_hash::FxHashSet;

use super::lineage::Obstacle;
use crate::ops::Kind;
use crate::{Action, Controller, Limits, RecoveryMode, Rerun, WorkerSet};

/// A program that has never finished fails for good once it has lost this many workers.
const LOSSES_OF_A_PROGRAM: u8 = 3;

/// Any other op does so at this many, and a recovery gives up when so many have interrupted it.
const MOST_ATTEMPTS: u8 = 5;

/// The most workers that a message names.
const NAMED_WORKERS: usize = 4;

pub const NEVER_REPLACED: &str = "--max-restarts is 0";

pub const OPTED_OUT: &str = "the script deals with lost workers itself";

pub const STATE_LOST: &str =
    "colocated Python may have kept state on that worker, which a new process would start afresh";

pub struct Pause {
    pub began: Instant,
    /// The first of the withheld errors.
    pub error: Error,
    /// Whether a replay is due. If not, one is running.
    pub is_waiting: bool,
    /// Whether only the session's own unfinished ops stand in the way of that replay.
    pub is_draining: bool,
    /// How often a loss has come while it was catching up.
    attempts: u8,
    /// The number of the newest loss that it has counted.
    counted: u64,
    /// How many ops that had finished have been run again.
    pub replayed: usize,
    /// Why something could not be made again.
    pub failure: Option<String>,
    /// Why an op has failed for good, that was tried again too often.
    last_try: Option<String>,
    /// Whether any of its replays has had anything to do.
    pub has_recovered: bool,
    /// Whether the operator has been told that a value has changed.
    pub has_warned: bool,
    /// Whether all the workers that it is about were let go after a notice.
    is_planned: bool,
    withheld: usize,
    /// The execution streams and lanes that have a withheld op.
    stalled: FxHashSet<u64>,
    blocker: Option<Blocker>,
    causes: BTreeMap<WorkerId, String>,
}

/// What the next replay has been found to wait for.
#[derive(Clone, Copy)]
enum Blocker {
    Worker(WorkerId),
    Op(OpId),
}

impl Pause {
    /// The other threads go on, and so do programs on other workers.
    pub fn holds_back(&self, limits: &Limits, stream: Option<u64>) -> bool {
        self.is_draining
            || self.withheld >= limits.session_ops
            || stream.is_some_and(|stream| self.stalled.contains(&stream))
    }

    /// A loss counts once, though it may fail both a replay and the making of copies.
    pub fn count_loss(&mut self, number: u64) {
        self.attempts += u8::from(std::mem::replace(&mut self.counted, number) != number);
    }

    pub fn begin_replay(&mut self) {
        (self.is_waiting, self.is_draining, self.blocker, self.withheld) = (false, false, None, 0);
        self.stalled.clear();
    }

    /// The worker that the next replay has been found to wait for.
    pub fn awaited_worker(&self) -> Option<WorkerId> {
        match self.blocker? {
            Blocker::Worker(worker) => Some(worker),
            Blocker::Op(_) => None,
        }
    }

    /// Has the next replay worked out again, since what it waits for may have changed.
    pub fn plan_again(&mut self) {
        self.blocker = None;
    }

    fn losses(&self) -> String {
        let named = self.causes.iter().take(NAMED_WORKERS);
        let named =
            Vec::from_iter(named.map(|(worker, cause)| format!("worker {worker} ({cause})")));
        match self.causes.len() {
            0 => "a worker".into(),
            1..=NAMED_WORKERS => named.join(" and "),
            count => format!("{} and {} more", named.join(", "), count - NAMED_WORKERS),
        }
    }
}

/// A withheld error as the script gets it.
pub fn given_up(loss: &Error, reason: &str) -> Error {
    let message = format!("{loss}\nbyway could not recover from this: {reason}").into();
    Error { message, is_recoverable: false, ..loss.clone() }
}

impl Controller {
    /// Whether a worker that is down is still waited for.
    pub fn awaits(&self, worker: WorkerId) -> bool {
        self.config.recovery.mode != RecoveryMode::Off
            && self.recovery.slots[worker.index()].outage.is_some()
            && self.why_gone(worker).is_none()
    }

    /// Why nobody waits for a worker that is down. New work for it then fails at once.
    pub(super) fn why_gone(&self, worker: WorkerId) -> Option<String> {
        let outage = self.recovery.slots[worker.index()].outage.as_ref()?;
        match self.config.recovery.timeout {
            None => Some(NEVER_REPLACED.into()),
            _ if outage.is_final => Some(format!("worker {worker} is not replaced again")),
            Some(timeout) => {
                // A suspension stops the clock.
                let now = self.recovery.suspension.since.unwrap_or(self.now);
                (now.saturating_duration_since(outage.noticed) >= timeout).then(|| {
                    let seconds = timeout.as_secs_f32();
                    format!("worker {worker} was not back within {seconds} s (--recovery-timeout)")
                })
            }
        }
    }

    /// Whether a new script would find all its workers.
    pub fn readiness(&self) -> Readiness {
        let mut outages = self.recovery.slots.iter().flat_map(|slot| &slot.outage);
        if self.is_preempted() || outages.any(|outage| outage.is_final) {
            Readiness::Abandoned
        } else if self.membership.up == self.workers.len() && self.notices.workers.is_empty() {
            Readiness::Whole
        } else {
            Readiness::Incomplete
        }
    }

    pub(crate) fn no_replacement(&mut self, worker: WorkerId) {
        if let Some(outage) =
            self.recovery.slots.get_mut(worker.index()).and_then(|s| s.outage.as_mut())
        {
            outage.is_final = true;
            self.recovery.must_review = true;
        }
    }

    /// The error of a new op that needs this worker, if it is down.
    pub(crate) fn down_error(&self, session: SessionId, worker: WorkerId) -> Option<Error> {
        let loss = self.workers[worker.index()].down.as_ref()?;
        let is_lent = self.recoveries.get(&session).is_some_and(|own| own.is_lent);
        if is_lent && !self.drains.moving.contains_key(&worker) {
            return Some(given_up(loss, OPTED_OUT));
        }
        let reason = self.why_gone(worker).filter(|_| self.recoveries.contains_key(&session));
        Some(reason.map_or(loss.clone(), |reason| given_up(loss, &reason)))
    }

    /// Why a new task must not run now, though its inputs and workers are well.
    pub(crate) fn refusal(
        &self,
        session: SessionId,
        kind: &Kind,
        workers: &WorkerSet,
    ) -> Option<Error> {
        let Kind::Feature { lane, rerun } = kind else { return None };
        let own = self.recoveries.get(&session)?;
        if let Some(pause) =
            own.pause.as_ref().filter(|p| lane.is_some_and(|l| p.stalled.contains(&l)))
        {
            return Some(pause.error.clone());
        }
        let is_loader = lane.is_some_and(|lane| lane >= byway_protocol::FIRST_PREFETCH_STREAM);
        if *rerun != Rerun::Never || is_loader || self.config.recovery.mode == RecoveryMode::Loose {
            return None;
        }
        let incarnation = |worker: &WorkerId| self.slots()[worker.index()].incarnation;
        let worker = workers
            .iter()
            .find(|w| own.stateful.get(w).is_some_and(|&old| old != incarnation(w)))?;
        let loss =
            Error::new(Code::DataLoss, format!("worker {worker} was lost and has been replaced"));
        Some(given_up(&loss.on(*worker), STATE_LOST))
    }

    /// A script that has been told of lost state may make it again.
    pub(crate) fn note_shown(&mut self, session: SessionId, error: &str) {
        if let Some(own) = self.recoveries.get_mut(&session).filter(|_| error.contains(STATE_LOST))
        {
            let slots = &self.membership.slots;
            own.stateful.retain(|worker, old| {
                slots[worker.index()].incarnation == *old && self.membership.is_up(*worker)
            });
        }
    }

    /// Counts a loss against the ops that the worker had not answered, and fails those that have
    /// had too many. A program that has one runs alone in the next replay, so that no other is blamed.
    pub(crate) fn charge_loss(&mut self, worker: WorkerId, loss: &Error) {
        let suspects = self.select_ops(|op| op.silent_workers().any(|silent| silent == worker));
        for id in suspects.into_iter().rev() {
            let is_sound = self.ops.live.get(&id).is_some_and(|op| op.error.is_none())
                && !self.suspects.has_report(worker, id);
            let Some(entry) = self.live_entry(id).filter(|_| is_sound) else { continue };
            entry.losses += 1;
            let (label, losses) = (&entry.label, entry.losses);
            let is_new_program = matches!(entry.kind, Kind::Launch { .. }) && !entry.has_finished;
            let reason = format!("{label} has lost a worker at each of {losses} tries");
            let error = if is_new_program && losses >= LOSSES_OF_A_PROGRAM {
                Error::new(Code::Aborted, format!("{reason}: {loss}")).on(worker)
            } else if losses >= MOST_ATTEMPTS {
                given_up(loss, &reason)
            } else {
                continue;
            };
            if let Some(pause) = &mut self.own(self.ops.live[&id].session).pause {
                pause.last_try = Some(reason);
            }
            self.fail(id, error);
        }
    }

    /// Pauses the sessions that hold a shard which is gone.
    pub(crate) fn note_lost_arrays(&mut self, loss: &Error) {
        for session in Vec::from_iter(self.recoveries.keys().copied()) {
            let own = self.own(session);
            own.snapshots.needs_repair = true;
            own.pause.iter_mut().for_each(Pause::plan_again);
            let is_lost = |(buffer, shard)| {
                self.buffers.error(buffer, shard, self.topology()).is_some_and(|e| e.is_recoverable)
            };
            if self.held_parts(session).any(is_lost) {
                self.begin_waiting(session, loss);
            }
            self.note_causes(session);
        }
    }

    /// Follows up the withholding of an entry's error.
    pub(super) fn withhold(&mut self, session: SessionId, entry: OpId, kind: &Kind, loss: &Error) {
        self.begin_waiting(session, loss);
        let pause = self.own(session).pause.as_mut().expect("it has begun");
        pause.withheld += 1;
        match *kind {
            Kind::Launch { program, stream, .. } => {
                pause.stalled.insert(stream);
                if let Some(callbacks) = &self.programs[&program].program.callbacks {
                    self.release_callers(callbacks.queue, entry, loss);
                }
            }
            Kind::Feature { lane: Some(lane), .. } => {
                pause.stalled.insert(lane);
                // They must not overtake it. One that has been sent and cannot run again goes on.
                let later = self.select_ops(|op| {
                    let Kind::Feature { lane: theirs, rerun } = op.kind else { return false };
                    (op.session, theirs) == (session, Some(lane))
                        && op.entry > Some(entry)
                        && op.error.is_none()
                        && !(op.is_sent() && rerun == Rerun::Never)
                });
                self.fail_all(later.last().copied().into_iter().collect(), loss);
            }
            _ => {}
        }
    }

    pub(super) fn begin_waiting(&mut self, session: SessionId, loss: &Error) {
        self.recovery.must_review = true;
        let own = self.recoveries.get_mut(&session).expect("the session recovers");
        own.snapshots.spoil();
        match &mut own.pause {
            Some(pause) if pause.is_waiting => return,
            Some(pause) => {
                pause.is_waiting = true;
                pause.count_loss(self.recovery.losses);
            }
            None => {
                let outages = self.recovery.slots.iter().flat_map(|slot| &slot.outage);
                let began = outages.map(|outage| outage.began).max().unwrap_or(self.now);
                let earliest = own.history.last_pause_ended.unwrap_or(own.history.opened);
                own.pause = Some(Pause {
                    began: began.max(earliest),
                    error: loss.clone(),
                    is_waiting: true,
                    is_draining: false,
                    attempts: 0,
                    counted: self.recovery.losses,
                    replayed: 0,
                    failure: None,
                    last_try: None,
                    has_recovered: false,
                    has_warned: false,
                    is_planned: true,
                    withheld: 0,
                    stalled: FxHashSet::default(),
                    blocker: None,
                    causes: BTreeMap::new(),
                });
                self.actions.push_back(Action::Recovering(session, true));
            }
        }
        self.note_causes(session);
    }

    /// Delivers all withheld errors now.
    pub(crate) fn give_up(&mut self, session: SessionId, reason: &str) {
        let own = self.recoveries.get_mut(&session);
        let Some(own) = own.filter(|own| own.pause.as_ref().is_some_and(|p| p.is_waiting)) else {
            return;
        };
        own.stateful.retain(|&worker, _| self.membership.is_up(worker));
        self.withhold_gated(session);
        let plan = self.plan_replay(session, Some(Obstacle::Reason(reason.into())));
        self.replay(session, plan);
    }

    pub(super) fn review_pause(&mut self, session: SessionId) {
        let own = &self.recoveries[&session];
        if own.pause.as_ref().is_some_and(|pause| pause.is_waiting) {
            self.try_replay(session);
        }
        let own = self.own(session);
        if own.gate.is_idle()
            && let Some(pause) = own.pause.take_if(|pause| !pause.is_waiting)
        {
            self.end_pause(session, pause);
        }
    }

    fn try_replay(&mut self, session: SessionId) {
        let own = &self.recoveries[&session];
        let pause = own.pause.as_ref().expect("it is waiting");
        if let Some(obstacle) = &own.snapshots.obstacle {
            return self.give_up(session, &format!("the script has no snapshot, since {obstacle}"));
        }
        if pause.attempts >= MOST_ATTEMPTS {
            return self
                .give_up(session, &format!("{MOST_ATTEMPTS} more losses came while it tried"));
        }
        let blocker = pause.blocker;
        self.withhold_gated(session);
        match blocker {
            Some(Blocker::Worker(worker)) if self.awaits(worker) => return,
            Some(Blocker::Op(op)) if self.ops.live.contains_key(&op) => return,
            _ => {}
        }
        let plan = self.plan_replay(session, None);
        let down = plan.workers.iter().copied().find(|&worker| !self.membership.is_up(worker));
        let blocker = down.map(Blocker::Worker).or(plan.unfinished.map(Blocker::Op));
        let pause = self.own(session).pause.as_mut().expect("it is waiting");
        (pause.blocker, pause.is_draining) = (blocker, down.is_none());
        self.parked.may_move = true;
        if down.is_some() {
            return;
        }
        self.recovery.awaited.extend(plan.unfinished);
        // With its copies back in place, the session is safe from a loss during the replay.
        let has_copies = plan.workers.is_empty() || self.repair(session);
        if blocker.is_none() && has_copies {
            self.replay(session, plan);
        }
    }

    fn note_causes(&mut self, session: SessionId) {
        let Some(pause) = self.recoveries.get_mut(&session).and_then(|own| own.pause.as_mut())
        else {
            return;
        };
        for (slot, worker) in self.recovery.slots.iter().zip((0..).map(WorkerId)) {
            pause.is_planned &= slot.outage.as_ref().is_none_or(|outage| outage.is_planned);
            pause.causes.extend(slot.outage.as_ref().map(|outage| (worker, outage.cause.clone())));
        }
    }

    fn end_pause(&mut self, session: SessionId, pause: Pause) {
        let (now, is_exact) = (self.now, self.config.recovery.mode == RecoveryMode::Exact);
        let own = self.recoveries.get_mut(&session).expect("the session recovers");
        let has_lost_state = |worker: &WorkerId| {
            let incarnation = self.membership.slots[worker.index()].incarnation;
            is_exact && own.stateful.get(worker).is_some_and(|&old| old != incarnation)
        };
        let caveat = match pause.causes.keys().any(has_lost_state) {
            true => "; its next call of colocated Python there raises DATA_LOSS",
            false => "",
        };
        let history = &mut own.history;
        history.lost += now - pause.began;
        history.last_pause_ended = Some(now);
        let is_drain = pause.is_planned && !pause.causes.is_empty();
        // An op that comes as a replay ends may pause once more, only to be tried again.
        let is_repeat = pause.has_recovered
            && history.recovered_loss.replace(self.recovery.losses) == Some(self.recovery.losses)
            && pause.replayed == 0;
        history.recoveries += u64::from(pause.has_recovered && !is_drain && !is_repeat);
        let (losses, count, seconds) =
            (pause.losses(), pause.replayed, (now - pause.began).as_secs_f32());
        let line = match (pause.has_recovered, pause.failure.or(pause.last_try)) {
            (true, None) if is_repeat => None,
            (true, None) if is_drain => {
                let line = format!("client {session} has paused for {seconds:.1} s for a drain");
                self.record(EventKind::Drain, line);
                None
            }
            (true, None) => Some(format!(
                "client {session} has recovered from the loss of {losses}: it replayed {count} of \
                 its operations, and lost {seconds:.1} s{caveat}"
            )),
            (true, Some(reason)) => Some(format!(
                "client {session} has recovered only in part from the loss of {losses}: {reason}"
            )),
            // Each new op that needs a worker which is still down begins another pause.
            (false, Some(_))
                if history.reported_loss.replace(pause.counted) == Some(pause.counted) =>
            {
                None
            }
            (false, reason) => reason.map(|reason| {
                format!("client {session} has not recovered from the loss of {losses}: {reason}")
            }),
        };
        line.into_iter().for_each(|line| self.announce(EventKind::Recovery, line));
        self.actions.push_back(Action::Recovering(session, false));
        self.parked.may_move = true;
    }
}
