//! Hands the slots of workers that have notice over to spares.
//!
//! A drain is a recovery with nothing to replay. The sessions are *held*, so that their queued work
//! runs out. Each takes a snapshot, and then the workers are let go and their successors restore it.
//! Until then the old workers serve as ever, so a drain can be called off at any time.

use std::collections::BTreeMap;
use std::time::Duration;

use byway_protocol::{EventKind, WorkerId};

use crate::ops::{Kind, Op};
use crate::{Controller, RecoveryConfig, RequestId, Rerun, Response};

#[derive(Default)]
pub struct Drains {
    /// Whether the sessions' requests are left unread.
    pub is_holding: bool,
    /// The slots whose successors are not up yet, each with those who wait for that.
    pub moving: BTreeMap<WorkerId, Vec<RequestId>>,
    /// Whether a session recovers only for the sake of a drain.
    pub has_lent_recovery: bool,
}

impl Drains {
    pub fn is_idle(&self) -> bool {
        !self.is_holding && !self.has_lent_recovery
    }
}

impl Controller {
    /// How long a drain waits for a successor, and then for the sessions' work to run out.
    pub(crate) fn drain_timeout(&self) -> Duration {
        let timeout = self.config.recovery.timeout.or(RecoveryConfig::default().timeout);
        timeout.expect("there is one by default")
    }

    /// Takes the next step towards giving each of these slots to its spare.
    pub(crate) fn drain(&mut self, ready: Vec<(WorkerId, RequestId)>) {
        let workers = Vec::from_iter(ready.iter().map(|(worker, _)| *worker));
        let since = workers.iter().filter_map(|worker| self.notices.workers[worker].ready_since);
        let (waited, timeout) = (self.now - since.min().unwrap_or(self.now), self.drain_timeout());
        let is_on_them = |op: &Op| workers.iter().any(|own| op.workers.binary_search(own).is_ok());
        // The script need not stand still for as long as a save takes.
        let is_saving = || {
            let is_save =
                |op: &&Op| matches!(op.kind, Kind::Feature { rerun: Rerun::UnlessFinished, .. });
            waited < timeout / 2 && self.ops.live.values().filter(is_save).any(is_on_them)
        };
        let may_hold = !ready.is_empty()
            && self.drains.moving.is_empty()
            && !self.is_any_session_paused()
            && (self.drains.is_holding || !is_saving());
        self.hold_sessions(may_hold);
        if !may_hold {
            return self.end_lent_recoveries();
        }
        let mut is_at_rest = true;
        for session in self.all_sessions() {
            let is_busy = self.ops.live.values().any(|op| op.session == session && is_on_them(op));
            is_at_rest &=
                !is_busy && self.snapshot_for_drain(session) && !self.has_uncollected(session);
        }
        // Work that does not end is replayed, as it would be once the worker was gone.
        if is_at_rest || (waited >= timeout && self.can_all_sessions_replay()) {
            self.hand_over(ready);
        }
    }

    pub(crate) fn successor_up(&mut self, worker: WorkerId) -> bool {
        let Some(requests) = self.drains.moving.remove(&worker) else { return false };
        let process = self.process(worker);
        self.announce(EventKind::Drain, format!("worker {worker} has moved to {process}"));
        for id in requests {
            self.respond(id, Ok(Response::Moved(process.clone())));
        }
        self.notices.must_review = true;
        true
    }

    /// Workers that hold each other's only copies go in turns.
    fn hand_over(&mut self, ready: Vec<(WorkerId, RequestId)>) {
        let (mut workers, mut spares) = (Vec::new(), Vec::new());
        for (worker, spare) in ready {
            workers.push(worker);
            match self.snapshots_outlive(&workers) {
                true => spares.push(spare),
                false => _ = workers.pop(),
            }
        }
        for (worker, spare) in workers.into_iter().zip(spares) {
            let requests = self.let_go(worker, "it was drained");
            self.drains.moving.insert(worker, requests);
            let spare = self.take_spare(spare).expect("it has just been chosen");
            self.admit(worker, spare);
            self.hold_sessions(false);
        }
    }

    fn hold_sessions(&mut self, is_holding: bool) {
        self.parked.may_move |=
            std::mem::replace(&mut self.drains.is_holding, is_holding) != is_holding;
    }
}
