//! What follows from a failed op or a lost worker.

use std::sync::Arc;

use byway_protocol::{Code, Command, Epoch, Error, OpId, WorkerId};
use rustc_hash::FxHashMap;

use crate::ops::{Kind, Stage};
use crate::placement::WorkerSet;
use crate::{Action, Controller, WorkerGroups};

/// Failures that may only echo a lost worker. A survivor often sees its connections break before
/// the controller does, so these are held until the other workers have shown that they are alive.
#[derive(Default)]
pub struct Suspects {
    reports: Vec<(WorkerId, OpId, Error)>,
    /// The newest probe that each worker has yet to answer.
    probes: FxHashMap<WorkerId, u64>,
}

impl Suspects {
    /// Whether this worker's report of an op's failure is being held.
    pub fn has_report(&self, worker: WorkerId, op: OpId) -> bool {
        self.reports.iter().any(|(from, id, _)| (*from, *id) == (worker, op))
    }

    pub fn is_empty(&self) -> bool {
        self.reports.is_empty() && self.probes.is_empty()
    }
}

impl Controller {
    /// Takes a worker's report that its share of an op has failed.
    pub(crate) fn failed(&mut self, worker: WorkerId, id: OpId, error: Error) {
        let Some(op) = self.ops.live.get(&id).filter(|op| op.is_sent()) else { return };
        let error = Error { is_recoverable: false, ..error };
        if !error.secondary || op.error.is_some() {
            return self.accept_failure(worker, id, error);
        }
        let others: WorkerSet = op.workers.iter().copied().filter(|&w| w != worker).collect();
        if self.suspects.reports.iter().all(|(_, held, _)| *held != id) && !others.is_empty() {
            let probe = self.next_id();
            self.suspects.probes.extend(others.iter().map(|&other| (other, probe)));
            self.send(others, Command::Probe(probe));
        }
        self.suspects.reports.push((worker, id, error));
        self.review_suspects();
    }

    /// Takes a worker's answer to a probe.
    pub(crate) fn alive(&mut self, worker: WorkerId, probe: u64) {
        if self.suspects.probes.get(&worker) == Some(&probe) {
            self.suspects.probes.remove(&worker);
            self.review_suspects();
        }
    }

    /// Fails all that needs this worker with `error`, until a replacement is up.
    pub(crate) fn worker_lost(&mut self, worker: WorkerId, error: Error) {
        self.workers[worker.index()].down = Some(error.clone());
        // The survivors' connections to it are of no use to its replacement.
        self.epoch = Epoch(self.epoch.0 + 1);
        self.buffers.lose(worker, &error);
        self.charge_loss(worker, &error);
        for loaded in self.programs.values_mut() {
            if loaded.placement.workers.contains(&worker) && !loaded.unaware.contains(&worker) {
                loaded.unaware.push(worker);
            }
        }
        let involved = self.select_ops(|op| op.workers.binary_search(&worker).is_ok());
        self.fail_all(involved.clone(), &error);
        involved.iter().for_each(|&id| self.mark_broken(id));
        involved.into_iter().for_each(|id| self.done(worker, id, 0));
        self.suspects.reports.retain(|(reporter, ..)| *reporter != worker);
        self.suspects.probes.remove(&worker);
        self.review_suspects();
        self.note_lost_counts(worker, &error);
        self.note_lost_arrays(&error);
        self.send(self.topology().workers().collect(), Command::PeerLost(worker));
    }

    /// Fails an unfinished op and all that reads its outputs.
    pub(crate) fn fail(&mut self, id: OpId, error: Error) {
        self.fail_all(vec![id], &error);
        self.mark_broken(id);
    }

    /// Has a feature's task, and all that reads it, fail in other words if the error is a worker's.
    /// The task must have been submitted last.
    pub(crate) fn explain(&mut self, id: OpId, groups: Arc<WorkerGroups>) {
        self.log_groups(id, &groups);
        let op = self.ops.live_mut(id);
        match &mut op.error {
            Some(error) if error.worker.is_some() => {
                *error = groups.explain(error);
                self.publish(id);
            }
            _ => op.groups = Some(groups),
        }
    }

    /// Recovers a group if its oldest collective launch is broken, and ends it if it has none.
    ///
    /// Waiting for the oldest lets earlier launches finish on the connections that they began on.
    pub(crate) fn review_group(&mut self, workers: &WorkerSet) {
        let Some(group) = self.queue.groups.get_mut(workers) else { return };
        let is_broken = group.front().is_some_and(|oldest| oldest.broken);
        let has_failed = |id| self.ops.live.get(&id).is_none_or(|op| op.error.is_some());
        let failed = group.iter().take_while(|member| is_broken && has_failed(member.op)).count();
        let loss = group.iter().take(failed).find_map(|member| member.loss.clone());
        let last = group.drain(..failed).next_back();
        if let Some(last) = last {
            group.iter_mut().for_each(|later| later.loss = later.loss.take().or(loss.clone()));
            self.epoch = Epoch(self.epoch.0 + 1);
            let resume = Command::Resume { through: last.position, epoch: self.epoch };
            self.actions.push_back(Action::Send(workers.clone(), resume));
        }
        if group.is_empty() {
            self.queue.groups.remove(workers);
            workers.iter().for_each(|worker| self.workers[worker.index()].group = None);
            self.queue.changed = true;
        }
    }

    pub(crate) fn fail_all(&mut self, mut doomed: Vec<OpId>, error: &Error) {
        while let Some(id) = doomed.pop() {
            let Some(op) = self.ops.live.get_mut(&id).filter(|op| op.error.is_none()) else {
                continue;
            };
            if let Some(groups) = op.groups.take().filter(|_| error.worker.is_some()) {
                self.fail(id, groups.explain(error));
                continue;
            }
            op.error = Some(error.clone());
            doomed.extend(&op.readers);
            if let Stage::Queued { inputs, .. } = &mut op.stage {
                inputs.drain(..).for_each(|input| self.buffers.release(&input));
                self.queue.changed = true;
            } else {
                let cancel = Command::Cancel(id, error.clone());
                self.actions.push_back(Action::Send(op.silent_workers().collect(), cancel));
            }
            // An upload that a recovery may run again still needs its host buffers.
            let may_run_again = error.is_recoverable && self.recoveries.contains_key(&op.session);
            if let (Kind::Upload { parts, is_repeat: false, .. }, false) =
                (&mut op.kind, may_run_again)
            {
                let unwanted = parts.drain(..).map(|(host_buffer, _)| host_buffer).collect();
                self.actions.push_back(Action::Discard(op.session, unwanted));
            }
            self.publish(id);
        }
    }

    /// Notes that an op, if it is a collective launch under way, will not complete on all workers.
    ///
    /// Inheriting an error is not enough for that. Its inputs may have failed only on other workers,
    /// and a recovery would then abort whichever sound launch its own have gone on to.
    fn mark_broken(&mut self, id: OpId) {
        let Some(op) = self.ops.live.get(&id) else { return };
        let (workers, loss) = (op.workers.clone(), op.error.clone().filter(|e| e.is_recoverable));
        let mut group = self.queue.groups.get_mut(&workers).into_iter().flatten();
        if let Some(member) = group.find(|member| member.op == id) {
            (member.broken, member.loss) = (true, loss);
            self.review_group(&workers);
        }
    }

    fn accept_failure(&mut self, worker: WorkerId, id: OpId, error: Error) {
        let error = self.explain_memory(worker, id, error);
        let cause = self.abort_cause(id, &error);
        let error =
            cause.unwrap_or_else(|| self.recovery_failure(id, Error { secondary: false, ..error }));
        self.fail(id, error);
        self.done(worker, id, 0);
    }

    /// The loss that is to blame, if a launch was sound and was only aborted with a broken one.
    fn abort_cause(&self, id: OpId, error: &Error) -> Option<Error> {
        let op = self.ops.live.get(&id)?;
        let member = self.queue.groups.get(&op.workers)?.iter().find(|member| member.op == id)?;
        let is_echo = error.secondary || error.code == Code::Aborted;
        member.loss.clone().filter(|_| is_echo && self.recoveries.contains_key(&op.session))
    }

    fn review_suspects(&mut self) {
        if self.suspects.probes.is_empty() {
            for (worker, id, error) in std::mem::take(&mut self.suspects.reports) {
                self.accept_failure(worker, id, error);
            }
        }
    }

    /// The ops that pass a test, newest first, so that they are failed oldest first.
    pub(crate) fn select_ops(&self, test: impl Fn(&crate::ops::Op) -> bool) -> Vec<OpId> {
        let mut ids: Vec<_> =
            self.ops.live.iter().filter(|(_, op)| test(op)).map(|(id, _)| *id).collect();
        ids.sort_unstable_by(|a, b| b.cmp(a));
        ids
    }
}

pub fn client_gone() -> Error {
    Error::new(Code::Cancelled, "the client has gone")
}
