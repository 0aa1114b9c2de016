//! Follows the counts that launches leave on their workers, until the server has collected them.
//!
//! Workers file counts under the id of the launch that made them. The server collects those of
//! exactly one attempt of each op, so a replay counts nothing twice. An op stays in the log until
//! then, and runs again if one of its workers is lost first.

use std::collections::BTreeMap;

use byway_protocol::{Error, OpId, SessionId, WorkerId, launch_id};

use super::lineage::Obstacle;
use super::log::Outcome;
use crate::ops::{Kind, Op, Stage};
use crate::{Controller, RecoveryMode, WorkerSet};

#[derive(Default)]
pub struct Counts {
    /// The ops that have succeeded and are not collected yet, by their first attempts.
    ops: BTreeMap<OpId, Counted>,
    /// The launches whose counts the workers may drop, oldest first.
    spent: Vec<(i32, WorkerSet)>,
    /// How often counts have been lost for good, and the last cause.
    losses: (u64, Option<Error>),
}

struct Counted {
    session: SessionId,
    workers: WorkerSet,
    /// The launch whose counts stand for the op, or the loss that has taken some of them.
    launch: Result<i32, Error>,
}

/// One round of collecting counts. Rounds must not overlap.
#[derive(Debug, Default)]
pub struct Collection {
    /// For each worker, the launches whose counts it is to give, and those that it is to drop.
    pub workers: BTreeMap<WorkerId, (Vec<i32>, Vec<i32>)>,
    /// Whether it leaves out no op that has succeeded.
    pub is_complete: bool,
    ops: Vec<OpId>,
    spent: usize,
}

impl Counts {
    pub fn awaits(&self, op: OpId) -> bool {
        self.ops.contains_key(&op)
    }

    /// The ops of a session that must count again.
    pub fn lost(&self, session: SessionId) -> impl Iterator<Item = OpId> {
        let lost =
            self.ops.iter().filter(move |(_, op)| op.session == session && op.launch.is_err());
        lost.map(|(&id, _)| id)
    }

    pub fn give_up(&mut self, op: OpId, reword: impl FnOnce(&Error) -> Error) {
        if let Some(Counted { launch: Err(loss), .. }) = self.ops.remove(&op) {
            self.losses = (self.losses.0 + 1, Some(reword(&loss)));
        }
    }
}

impl Controller {
    /// What the next round is to collect. [`Event::Collected`](crate::Event::Collected) must
    /// follow if all its workers have answered.
    pub fn uncollected(&self) -> Collection {
        let counts = &self.recovery.counts;
        let mut round =
            Collection { is_complete: true, spent: counts.spent.len(), ..Collection::default() };
        for (&id, op) in &counts.ops {
            let Ok(launch) = op.launch else {
                round.is_complete = false;
                continue;
            };
            op.workers.iter().for_each(|&w| round.workers.entry(w).or_default().0.push(launch));
            round.ops.push(id);
        }
        for (launch, workers) in &counts.spent {
            let up = workers.iter().filter(|&&worker| self.membership.is_up(worker));
            up.for_each(|&worker| round.workers.entry(worker).or_default().1.push(*launch));
        }
        round
    }

    /// How often counts have been lost for good, and the last cause.
    pub fn lost_counts(&self) -> (u64, Option<&Error>) {
        let (count, cause) = &self.recovery.counts.losses;
        (*count, cause.as_ref())
    }

    /// Whether a worker has counts of this session that the server has yet to collect.
    pub(crate) fn has_uncollected(&self, session: SessionId) -> bool {
        self.recovery.counts.ops.values().any(|op| op.session == session && op.launch.is_ok())
    }

    pub(crate) fn collected(&mut self, round: Collection) {
        self.notices.must_review |= !round.ops.is_empty();
        let counts = &mut self.recovery.counts;
        counts.spent.drain(..round.spent);
        for op in round.ops.iter().filter_map(|id| counts.ops.remove(id)) {
            counts.spent.extend(op.launch.ok().map(|launch| (launch, op.workers)));
            let own = self.recoveries.get_mut(&op.session);
            own.into_iter().for_each(|own| own.snapshots.has_garbage = true);
        }
    }

    /// Takes an op whose outcome is not in the log yet.
    pub(super) fn note_counts(&mut self, id: OpId) {
        let op @ Op { session, workers, .. } = &self.ops.live[&id];
        let (Kind::Launch { program, .. }, Stage::Sent { position, .. }) = (&op.kind, &op.stage)
        else {
            return;
        };
        if !self.programs[program].program.signature.counts {
            return;
        }
        let (first, launch) = (op.entry.unwrap_or(id), launch_id(*position));
        let is_new = self.entry_of(op).map_or(first == id, |entry| !entry.has_finished);
        let counts = &mut self.recovery.counts;
        if op.error.is_none() && counts.ops.get(&first).map_or(is_new, |op| op.launch.is_err()) {
            let (session, workers) = (*session, workers.clone());
            counts.ops.insert(first, Counted { session, workers, launch: Ok(launch) });
        }
    }

    /// Takes an op that no worker is running any more.
    pub(crate) fn retire_counts(&mut self, id: OpId, op: &Op) {
        let Kind::Launch { program, .. } = &op.kind else { return };
        if !self.programs[program].program.signature.counts {
            return;
        }
        let (first, counts) = (op.entry.unwrap_or(id), &mut self.recovery.counts);
        let standing = counts.ops.get(&first).map(|op| op.launch.as_ref().ok().copied());
        if let Stage::Sent { position, .. } = op.stage
            && standing != Some(Some(launch_id(position)))
        {
            counts.spent.push((launch_id(position), op.workers.clone()));
        }
        if let (Some(error), Some(None)) = (&op.error, standing)
            && !error.is_recoverable
        {
            counts.give_up(first, |_| error.clone());
        }
    }

    /// Pauses the sessions whose counts were on this worker.
    pub(crate) fn note_lost_counts(&mut self, worker: WorkerId, loss: &Error) {
        let Counts { ops, spent, losses } = &mut self.recovery.counts;
        if self.config.recovery.mode == RecoveryMode::Off {
            *losses = (losses.0 + 1, Some(loss.clone()));
        }
        let mut hit = Vec::new();
        for (&id, op) in ops.iter_mut().filter(|(_, op)| op.workers.contains(&worker)) {
            if let Ok(launch) = std::mem::replace(&mut op.launch, Err(loss.clone())) {
                spent.push((launch, op.workers.clone()));
                hit.push((id, op.session));
            }
        }
        for (id, session) in hit {
            match (self.recoveries.contains_key(&session), self.sessions.contains_key(&session)) {
                (true, _) => self.begin_waiting(session, loss),
                (false, true) => self.recovery.counts.give_up(id, Error::clone),
                (false, false) => _ = self.recovery.counts.ops.remove(&id),
            }
        }
    }

    /// Each op that must count again and is not running: its position in the log, if it has one.
    pub(super) fn recounts(&self, session: SessionId) -> Vec<(OpId, Result<usize, Obstacle>)> {
        let log = &self.recoveries[&session].log;
        let unlogged = || Obstacle::because("a program that it has counted in is not in the log");
        let all = self.recovery.counts.lost(session);
        all.map(|id| (id, log.position(id).ok_or_else(unlogged)))
            .filter(
                |(_, n)| !matches!(n, Ok(n) if matches!(log.entries[*n].outcome, Outcome::Pending)),
            )
            .collect()
    }

    /// A session that goes on without recovery has lost them, and one that has ended wants none.
    pub(super) fn end_recounts(&mut self, session: SessionId) {
        let counts = &mut self.recovery.counts;
        for id in Vec::from_iter(counts.lost(session)) {
            match self.sessions.contains_key(&session) {
                true => counts.give_up(id, Error::clone),
                false => _ = counts.ops.remove(&id),
            }
        }
    }
}
