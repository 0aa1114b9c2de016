//! Whether a stuck worker can be given up on purpose, and whether that has been tried before.

use byway_protocol::{FIRST_PREFETCH_STREAM, OpId, SessionId, WorkerId};

use super::keep::Purpose;
use crate::ops::Kind;
use crate::{Controller, RecoveryMode, Rerun};

/// When some workers can be lost without any session losing an array.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replacement {
    Now,
    /// Once an earlier loss has been made good.
    Later,
    Never,
}

/// Whether it is a call of `byway.data`, whose iterator makes a new op for each try.
pub fn is_loader(kind: &Kind) -> bool {
    matches!(kind, Kind::Feature { lane: Some(FIRST_PREFETCH_STREAM..), .. })
}

impl Controller {
    pub(crate) fn is_protected(&self, session: SessionId) -> bool {
        self.config.recovery.timeout.is_some()
            && self.recoveries.get(&session).is_some_and(|own| own.snapshots.obstacle.is_none())
    }

    /// `workers` are in rising order.
    pub(crate) fn replacement(&self, workers: &[WorkerId]) -> Replacement {
        if self.config.recovery.mode == RecoveryMode::Off || self.config.recovery.timeout.is_none()
        {
            return Replacement::Never;
        }
        let overlaps =
            |others: &[WorkerId]| workers.iter().any(|w| others.binary_search(w).is_ok());
        let is_there = |(buffer, _)| overlaps(&self.buffers.held(buffer).placement.workers);
        let users = self.sessions.iter().filter(|(id, session)| {
            let mut arrays = session.arrays.values().flatten().flatten();
            arrays.any(|array| array.shards.parts().any(is_there))
                || self.ops.live.values().any(|op| op.session == **id && overlaps(&op.workers))
        });
        let users = Vec::from_iter(users.map(|(&id, _)| id));
        if users.is_empty() {
            return Replacement::Now;
        }
        let domains = self.failure_domains();
        let has_all = |domain: &Vec<WorkerId>| workers.iter().all(|worker| domain.contains(worker));
        let has_mirrors = workers.len() == 1 || (domains.len() > 1 && domains.iter().any(has_all));
        let down = || self.topology().workers().filter(|&worker| !self.membership.is_up(worker));
        let is_repairing = |session| {
            self.recoveries[session].jobs.values().any(|job| job.purpose == Purpose::Repair)
        };
        if !has_mirrors
            || users.iter().any(|&session| !self.is_protected(session))
            || down().any(|worker| !self.awaits(worker))
        {
            Replacement::Never
        } else if down().next().is_some() || users.iter().any(is_repairing) {
            Replacement::Later
        } else {
            Replacement::Now
        }
    }

    /// Whether an unfinished op would be tried again if one of its workers were lost.
    pub(crate) fn may_run_again(&self, id: OpId) -> bool {
        let is_loose = self.config.recovery.mode == RecoveryMode::Loose;
        match &self.ops.live[&id].kind {
            Kind::Launch { program, .. } => {
                is_loose || !self.programs[program].program.signature.has_side_effects
            }
            kind @ Kind::Feature { rerun: Rerun::Never, .. } => is_loose || is_loader(kind),
            _ => true,
        }
    }

    /// Notes that an op has stuck, and returns whether it has done so before without success since.
    pub(crate) fn note_stuck(&mut self, id: OpId) -> bool {
        let op = &self.ops.live[&id];
        let flag = match is_loader(&op.kind) {
            true => {
                self.recoveries.get_mut(&op.session).map(|own| &mut own.history.has_stuck_loader)
            }
            false => self.live_entry(id).map(|entry| &mut entry.has_stuck),
        };
        flag.is_some_and(|flag| std::mem::replace(flag, true))
    }
}
