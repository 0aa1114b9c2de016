//! Stores all snapshots before workers with notice leave, and has the scripts wait for others.
//!
//! What is kept already is stored first, so that a grace period which ends early costs only a longer
//! replay. Then each session, which is held back meanwhile, takes one more snapshot. The workers
//! leave when that is stored too. What follows is an ordinary recovery that has no timeout.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use byway_protocol::{EventKind, Holder, SessionId, WorkerId};

use super::Recovery;
use super::keep::{Kept, State};
use crate::{Controller, RecoveryMode};

/// The workers stay for at least this long. If the controller gets notice meanwhile, the whole job is
/// ending, and the scripts need them to save.
const LEAST_STAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Suspension {
    /// From when on lost workers are waited for without a limit. It lasts until all sessions have
    /// caught up, and so covers the workers that are lost again meanwhile.
    pub since: Option<Instant>,
    /// It lasts for as long as any worker has notice.
    storing: Option<Storing>,
}

struct Storing {
    began: Instant,
    /// Whether the workers of an earlier one were still away when it began.
    is_repeat: bool,
    has_failed: bool,
    is_announced: bool,
    /// Whether the sessions are held back. They are not while the workers must stay for others.
    holds_back: bool,
    /// The sessions that have begun a last snapshot.
    tried: BTreeSet<SessionId>,
}

/// How far a suspension has come.
pub enum Progress {
    Storing,
    /// These sessions cannot be suspended, and need the workers for as long as they can have them.
    Excludes(Vec<SessionId>),
    /// The workers may leave.
    Stored,
}

impl Controller {
    /// Whether a notice can lead to a suspension.
    pub(crate) fn can_suspend(&self) -> bool {
        self.snapshot_folder().is_some()
            && self.config.recovery.timeout.is_some()
            && self.recoveries.values().any(|own| !own.is_lent)
            && !self.is_preempted()
            && self.recovery.suspension.storing.as_ref().is_none_or(|storing| !storing.has_failed)
    }

    /// Whether it must, even if the workers could have successors: they may not be up in time.
    pub(crate) fn must_suspend(&self) -> bool {
        let leaves = |holder: &Holder| matches!(*holder, Holder::Worker(w) if self.has_notice(w));
        let is_at_risk = |kept: &Kept| {
            kept.state == State::Mirrored
                && self.holders(kept).values().any(|holders| holders.iter().all(leaves))
        };
        let are_all_leaving =
            || self.workers.len() > 1 && self.up_workers().all(|worker| self.has_notice(worker));
        self.can_suspend()
            && (self.is_storing()
                || are_all_leaving()
                || self.recoveries.values().any(|own| own.kept.values().any(is_at_risk)))
    }

    /// Begins to suspend the cluster, or goes on with that.
    pub(crate) fn suspend(&mut self) -> Progress {
        let excluded = self.sessions.keys().copied().filter(|&session| self.is_excluded(session));
        let excluded = BTreeSet::from_iter(excluded);
        let is_stored = self.recoveries.keys().all(|&session| self.is_stored(session));
        let Suspension { since, storing } = &mut self.recovery.suspension;
        let is_new = storing.is_none();
        let storing = storing.get_or_insert(Storing {
            began: self.now,
            is_repeat: since.is_some(),
            has_failed: false,
            is_announced: false,
            holds_back: false,
            tried: BTreeSet::new(),
        });
        since.get_or_insert(self.now);
        if std::mem::replace(&mut storing.holds_back, excluded.is_empty()) != storing.holds_back
            || is_new
        {
            (self.recovery.must_review, self.parked.may_move) = (true, true);
        }
        if !excluded.is_empty() {
            return Progress::Excludes(excluded.into_iter().collect());
        }
        if !is_stored || (!storing.is_repeat && self.now - storing.began < LEAST_STAY) {
            return Progress::Storing;
        }
        if !std::mem::replace(&mut storing.is_announced, true) && !storing.is_repeat {
            let folder = self.snapshot_folder().expect("it can be suspended");
            let line = format!(
                "the cluster is suspended: its snapshots are in {folder}, and its scripts wait \
                 until the workers are back"
            );
            self.announce(EventKind::Suspension, line);
        }
        Progress::Stored
    }

    /// A worker has been lost while it had notice, perhaps while it waited for a successor. Others
    /// may be as hard to come by as after a suspension.
    pub(crate) fn note_preempted(&mut self) {
        if self.can_suspend() {
            self.recovery.suspension.since.get_or_insert(self.now);
            self.plan_again();
        }
    }

    /// Whether all shares belong in storage.
    pub(super) fn is_storing(&self) -> bool {
        self.recovery.suspension.storing.is_some() && self.can_suspend()
    }

    /// Whether storage stands in for this worker as a holder of mirrors.
    pub(super) fn is_stored_for(&self, worker: WorkerId) -> bool {
        self.is_storing() && self.has_notice(worker)
    }

    /// Whether the sessions must make no more ops, so that their snapshots can be the last.
    pub(crate) fn is_suspending(&self) -> bool {
        let storing = self.recovery.suspension.storing.as_ref();
        storing.is_some_and(|storing| storing.holds_back) && self.can_suspend()
    }

    /// Leaves the workers that have notice to whatever would happen without a snapshot folder.
    pub(super) fn cannot_suspend(&mut self, reason: &str) {
        let Suspension { since, storing } = &mut self.recovery.suspension;
        let Some(storing) = storing.as_mut().filter(|storing| !storing.has_failed) else { return };
        storing.has_failed = true;
        since.take_if(|_| !storing.is_repeat);
        let warning = format!("the cluster cannot be suspended to --snapshot-dir: {reason}");
        self.announce(EventKind::Suspension, warning);
        (self.recovery.must_review, self.notices.must_review) = (true, true);
        self.parked.may_move = true;
    }

    /// Has a session store what it has kept, and then take its last snapshot.
    pub(super) fn review_storing(&mut self, session: SessionId) {
        if !self.is_storing() {
            return;
        }
        let own = &self.recoveries[&session];
        if self.has_unstored(session) {
            // A job under way may be writing the same shares.
            if own.jobs.values().all(|job| !job.storage.writes) {
                self.repair(session);
            }
        } else if own.pause.is_none()
            && (!self.has_tried(session) || (self.is_suspending() && !self.is_excluded(session)))
        {
            self.begin_last_snapshot(session);
            let storing = self.recovery.suspension.storing.as_mut().expect("it is storing");
            storing.tried.insert(session);
        }
        self.notices.must_review |= self.is_stored(session);
    }

    /// Ends the storing when the workers have left, and the suspension when all is as it was.
    pub(super) fn review_suspension(&mut self) {
        if !self.notices.workers.is_empty() {
            return;
        }
        if self.recovery.suspension.storing.take().is_some() {
            self.plan_again();
            self.recoveries.values_mut().for_each(|own| own.snapshots.needs_repair = true);
            self.parked.may_move = true;
        }
        if self.recovery.suspension.since.is_some()
            && self.recoveries.values().all(|own| own.pause.is_none())
            && !self.topology().workers().any(|worker| self.awaits(worker))
        {
            self.recovery.suspension.since = None;
        }
    }

    /// If workers have gone before their shares were stored, there is nothing to wait for.
    fn plan_again(&mut self) {
        let pauses = self.recoveries.values_mut().flat_map(|own| &mut own.pause);
        pauses.for_each(|pause| pause.plan_again());
    }

    /// Whether a session does not recover, would lose the state of its colocated Python, or has had
    /// no room for its last snapshot either.
    fn is_excluded(&self, session: SessionId) -> bool {
        let is_leaving = |(&worker, &incarnation): (&WorkerId, &u64)| {
            self.has_notice(worker) && self.slots()[worker.index()].incarnation == incarnation
        };
        let has_state = self.config.recovery.mode == RecoveryMode::Exact
            && self.sessions[&session].ran_python.iter().any(is_leaving);
        let has_no_room =
            |own: &Recovery| self.has_tried(session) && !own.snapshots.is_worth_keeping();
        has_state || self.recoveries.get(&session).is_none_or(|own| own.is_lent || has_no_room(own))
    }

    fn has_tried(&self, session: SessionId) -> bool {
        let storing = self.recovery.suspension.storing.as_ref();
        storing.is_some_and(|storing| storing.tried.contains(&session))
    }

    /// Whether a session has no more use for the workers.
    fn is_stored(&self, session: SessionId) -> bool {
        let own = &self.recoveries[&session];
        let storing = self.recovery.suspension.storing.as_ref();
        let is_overdue = storing.is_some_and(|own| self.now - own.began >= self.drain_timeout());
        let is_at_rest = match &own.pause {
            Some(pause) => pause.is_waiting,
            // Work that does not end is replayed, as it would be once the workers were gone.
            None if is_overdue && self.sessions[&session].unfinished > 0 => {
                return own.snapshots.obstacle.is_none() && !self.has_unstored(session);
            }
            None => {
                own.snapshots.is_current()
                    && own.jobs.is_empty()
                    && self.sessions[&session].unfinished == 0
            }
        };
        is_at_rest && !self.has_unstored(session) && !self.has_uncollected(session)
    }

    /// Whether a worker holds a share that storage does not.
    fn has_unstored(&self, session: SessionId) -> bool {
        let is_unstored = |holders: &Vec<Holder>| {
            matches!(holders.first(), Some(Holder::Worker(_)))
                && !matches!(holders.last(), Some(Holder::Storage(_)))
        };
        let kept = self.recoveries[&session].kept.values();
        kept.filter(|kept| kept.state != State::Keeping)
            .any(|kept| self.holders(kept).values().any(is_unstored))
    }
}
