//! What a drain needs of recovery: who would survive it, and a snapshot that leaves nothing to replay.
//!
//! A script that deals with lost workers itself has no log and no snapshot. It is *lent* recovery
//! from the moment that its work has run out until the successors are up.

use byway_protocol::{Holder, SessionId, WorkerId};

use super::Recovery;
use super::pause::{NEVER_REPLACED, OPTED_OUT, given_up};
use crate::{Controller, RecoveryMode};

impl Controller {
    /// Why a session would not survive if this worker's slot went to another process.
    pub(crate) fn why_not_move(&self, session: SessionId, worker: WorkerId) -> Option<String> {
        let (config, own) = (self.config.recovery, self.recoveries.get(&session));
        let notice = &self.notices.workers[&worker];
        let incarnation = self.slots()[worker.index()].incarnation;
        let is_overdue = notice.ready_since.is_some_and(|at| self.now - at >= self.drain_timeout());
        let has_tried = is_overdue || notice.was_called_off;
        let why = if config.mode == RecoveryMode::Off {
            "recovery is off"
        } else if config.timeout.is_none() {
            NEVER_REPLACED
        } else if let Some(obstacle) = own.and_then(|own| own.snapshots.obstacle.as_ref()) {
            obstacle
        } else if config.mode == RecoveryMode::Exact
            && self.sessions[&session].ran_python.get(&worker) == Some(&incarnation)
        {
            "colocated Python may have kept state on that worker"
        } else if !self.can_replay(session) && has_tried {
            "it deals with lost workers itself, and no snapshot of it could be taken"
        } else if (is_overdue || notice.was_overdue) && !self.snapshots_outlive(&[worker]) {
            "that worker has the only copy of a part of a snapshot"
        } else {
            return None;
        };
        Some(why.into())
    }

    pub(crate) fn is_any_session_paused(&self) -> bool {
        self.recoveries.values().any(|own| own.pause.is_some())
    }

    pub(crate) fn can_all_sessions_replay(&self) -> bool {
        self.sessions.keys().all(|&session| self.can_replay(session))
    }

    /// Has all that a session holds kept and mirrored. Returns whether that is so by now.
    pub(crate) fn snapshot_for_drain(&mut self, session: SessionId) -> bool {
        if !self.recoveries.contains_key(&session) {
            if self.sessions[&session].unfinished > 0 {
                return false;
            }
            self.start_recovery(session);
            let (now, own) = (self.now, self.own(session));
            own.is_lent = true;
            own.snapshots.note_ops(0, now);
            self.drains.has_lent_recovery = true;
            // What it has lost already stays lost.
            for (buffer, _) in Vec::from_iter(self.held_parts(session)) {
                self.buffers.give_up(buffer, |loss| given_up(loss, OPTED_OUT));
            }
        }
        let own = &self.recoveries[&session];
        if !own.gate.is_idle() || !own.jobs.is_empty() {
            return false;
        }
        self.begin_last_snapshot(session);
        self.recoveries[&session].snapshots.is_current()
    }

    /// Whether each share that these workers hold is also held by another.
    pub(crate) fn snapshots_outlive(&self, workers: &[WorkerId]) -> bool {
        let stays = |holder: &Holder| !matches!(holder, Holder::Worker(w) if workers.contains(w));
        let mut kept = self.recoveries.values().flat_map(|own| own.kept.values());
        kept.all(|kept| self.holders(kept).values().all(|holders| holders.iter().any(stays)))
    }

    /// Takes recovery back from the sessions that do not need it for a slot that has been moved.
    /// One that waits for any other worker gets its error now.
    pub(crate) fn end_lent_recoveries(&mut self) {
        if !self.drains.has_lent_recovery {
            return;
        }
        let is_moving = |worker| self.drains.moving.contains_key(&worker);
        let is_over = |session, own: &Recovery| match &own.pause {
            None => self.drains.moving.is_empty() && self.replayed_ops(session).is_empty(),
            Some(pause) => pause
                .awaited_worker()
                .is_some_and(|worker| !is_moving(worker) && !self.membership.is_up(worker)),
        };
        let over = self.recoveries.iter().filter(|&(&id, own)| own.is_lent && is_over(id, own));
        for session in Vec::from_iter(over.map(|(&session, _)| session)) {
            self.own(session).is_lent = false;
            self.disable_recovery(session);
        }
        self.drains.has_lent_recovery = self.recoveries.values().any(|own| own.is_lent);
    }

    /// A log that began late is of use only with a snapshot.
    fn can_replay(&self, session: SessionId) -> bool {
        self.recoveries.get(&session).is_some_and(|own| !own.is_lent || own.snapshots.count > 0)
    }
}
