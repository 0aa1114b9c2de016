//! Carries out a replay's plan between two polls: submits its ops, and moves the session's handles,
//! waits and log over to their buffers. No id is used twice, since survivors may still name the old.

use std::collections::BTreeMap;
use std::sync::Arc;

use byway_protocol::{
    BufferId, Code, Error, KeptId, OpId, SessionId, ShardRef, Shards, Share, SnapshotWork, Work,
    WorkerId,
};
use rustc_hash::FxHashMap;

use super::keep::Kept;
use super::lineage::{Obstacle, ReplayPlan};
use super::log::{Entry, Outcome};
use super::pause::given_up;
use crate::buffers::BufferSpec;
use crate::ops::{Kind, OpSpec, TaskPayload};
use crate::placement::union;
use crate::{Action, Controller};

/// The new buffer for each old one, with its form if it has only some of the shards.
#[derive(Default)]
struct Renaming(FxHashMap<BufferId, (BufferId, Option<Arc<BufferSpec>>)>);

impl Renaming {
    fn apply_to_shard(&self, ShardRef { buffer, device }: ShardRef) -> ShardRef {
        let has_it = |form: &Arc<BufferSpec>| form.placement.devices.contains(&device);
        let new = self.0.get(&buffer).filter(|(_, part)| part.as_ref().is_none_or(has_it));
        ShardRef { buffer: new.map_or(buffer, |new| new.0), device }
    }

    fn apply(&self, shards: &Shards) -> Shards {
        let pick = |&old: &ShardRef| self.apply_to_shard(old);
        match shards {
            Shards::Whole(old) => match self.0.get(old) {
                Some((new, None)) => Shards::Whole(*new),
                _ => shards.clone(),
            },
            Shards::Picked(picks) => Shards::Picked(picks.iter().map(pick).collect()),
        }
    }
}

impl Controller {
    pub(super) fn replay(&mut self, session: SessionId, mut plan: ReplayPlan) {
        self.note_replay(session, &plan);
        self.abandon(session, &plan);
        let mut names = Renaming::default();
        for (n, _) in plan.redo.iter().enumerate().filter(|(_, redo)| **redo) {
            // Each is restored just before its first use, or all batches would arrive at once.
            let inputs = self.recoveries[&session].log.entries[n].inputs.parts();
            let due = inputs.filter_map(|(buffer, _)| plan.restore.remove_entry(&buffer)).collect();
            self.restore(session, due, &mut names);
            let outputs = self.recoveries[&session].log.entries[n].each_output();
            let first = self.run_again(session, n, &names);
            let renamed = outputs.enumerate().filter(|(_, old)| !plan.pinned.contains(old));
            names.0.extend(renamed.map(|(n, old)| (old, (first.nth(n), None))));
        }
        self.restore(session, plan.restore, &mut names);
        let own = self.own(session);
        for (entry, _) in own.log.entries.iter_mut().zip(&plan.redo).filter(|(_, redo)| !**redo) {
            entry.inputs = entry.inputs.iter().map(|input| names.apply(&input)).collect();
        }
        for kept in own.kept.values_mut() {
            kept.buffer.take_if(|old| names.0.contains_key(old));
        }
        self.move_handles(session, &names);
        // Only now, since other shards of the same buffers may have been made again.
        for (&buffer, obstacle) in &plan.lost {
            self.buffers.give_up(buffer, |loss| obstacle.error(loss));
        }
        self.resume_waits(session);
        // The survivors must make room before the new buffers arrive.
        self.buffers.flush(&mut self.actions);
        self.recovery.must_review = true;
    }

    /// Ends an entry that waits for a replay with this error.
    pub(super) fn fail_withheld(&mut self, session: SessionId, entry: &mut Entry, error: &Error) {
        if !entry.is_withheld() {
            return;
        }
        entry.outcome = Outcome::Failed(Box::new(error.clone()));
        entry.rare().waits.drain(..).for_each(|wait| self.waits.advance(wait, Some(error)));
        entry.each_output().for_each(|output| self.buffers.settle(output, Some(error)));
        if let Some(op) = self.ops.live.get_mut(&entry.op) {
            op.error = Some(error.clone());
        }
        if let (Kind::Upload { parts, .. }, 0) = (&entry.kind, entry.runs) {
            let host_buffers = parts.iter().map(|(host_buffer, _)| *host_buffer).collect();
            self.actions.push_back(Action::Discard(session, host_buffers));
        }
    }

    /// Rewords a worker's error, if its op is part of a snapshot or had succeeded before.
    pub(crate) fn recovery_failure(&mut self, id: OpId, error: Error) -> Error {
        let Some(op) = self.ops.live.get(&id).filter(|op| op.error.is_none()) else { return error };
        let (session, is_repeat) = (op.session, self.entry_of(op).is_some_and(|e| e.has_finished));
        let Some(own) = self.recoveries.get_mut(&session) else { return error };
        match op.kind {
            Kind::Keep => self.unprotect(session, error.to_string()),
            Kind::Mirror => self.mirroring_failed(session, id, &error),
            _ if is_repeat || matches!(op.kind, Kind::Restore) => {
                let lost = || Error::new(Code::DataLoss, "a worker was lost");
                let loss = own.pause.as_ref().map_or_else(lost, |pause| pause.error.clone());
                own.pause.iter_mut().for_each(|pause| pause.failure = Some(error.to_string()));
                return given_up(&loss, &error.message);
            }
            _ => {}
        }
        error
    }

    fn note_replay(&mut self, session: SessionId, plan: &ReplayPlan) {
        let (now, own) = (self.now, self.own(session));
        let redone = || own.log.entries.iter().zip(&plan.redo).filter(|(_, redo)| **redo);
        let pause = own.pause.as_mut().expect("a replay is due");
        pause.begin_replay();
        pause.replayed += redone().filter(|(entry, _)| entry.has_finished).count();
        pause.has_recovered |= !plan.workers.is_empty();
        let obstacles = plan.abandoned.iter().map(|(_, why)| why).chain(plan.lost.values());
        let mut obstacles = obstacles.chain(plan.uncounted.iter().map(|(_, why)| why));
        pause.failure = pause.failure.take().or(obstacles.find_map(|obstacle| match obstacle {
            Obstacle::Reason(reason) => Some(reason.to_string()),
            Obstacle::Expected(_) | Obstacle::Failure(_) => None,
        }));
        own.snapshots.spoil();
        own.snapshots.note_ops(redone().count(), now);
        // All that run again get their places first, so that none passes a check before it.
        own.gate.reset(&own.log.entries, &plan.redo);
        self.parked.may_move = true;
    }

    fn abandon(&mut self, session: SessionId, plan: &ReplayPlan) {
        let mut entries = std::mem::take(&mut self.own(session).log.entries);
        for (n, obstacle) in &plan.abandoned {
            let Outcome::Withheld(loss) = &entries[*n].outcome else {
                unreachable!("it was planned so")
            };
            let error = obstacle.error(loss);
            self.fail_withheld(session, &mut entries[*n], &error);
        }
        for (op, obstacle) in &plan.uncounted {
            self.recovery.counts.give_up(*op, |loss| obstacle.error(loss));
        }
        let gone =
            Vec::from_iter(self.topology().workers().filter(|&w| self.why_gone(w).is_some()));
        let own = self.own(session);
        own.log.entries = entries;
        // The script is about to hear of these workers.
        own.stateful.retain(|worker, _| !gone.contains(worker));
    }

    /// Submits the entry at this position again, and gives its new first output.
    fn run_again(&mut self, session: SessionId, n: usize, names: &Renaming) -> BufferId {
        let (op, first_output) = (OpId(self.next_id()), self.buffers.next_id());
        let entry = &mut self.own(session).log.entries[n];
        entry.inputs = entry.inputs.iter().map(|input| names.apply(&input)).collect();
        (entry.op, entry.first_output, entry.outcome) = (op, first_output, Outcome::Pending);
        if let Kind::Upload { is_repeat, .. } = &mut entry.kind {
            *is_repeat = entry.runs > 0;
        }
        let (id, spec) = (entry.id, entry.spec());
        let (waits, groups) = entry.peek_mut().map_or_else(Default::default, |rare| {
            rare.calls.rewind();
            (std::mem::take(&mut rare.waits), rare.groups.clone())
        });
        if let Kind::Launch { program, .. } = spec.kind {
            self.retain_program(program);
        }
        self.runs.forget_replies(id);
        self.enqueue_attempt(session, op, Some(id), spec, waits);
        groups.into_iter().for_each(|groups| self.explain(op, groups));
        first_output
    }

    /// Submits one op that makes these buffers from their kept values.
    fn restore(
        &mut self,
        session: SessionId,
        due: BTreeMap<BufferId, KeptId>,
        names: &mut Renaming,
    ) {
        if due.is_empty() {
            return;
        }
        let (op, first) = (OpId(self.next_id()), self.buffers.next_id());
        let own = self.own(session);
        for (n, (&old, id)) in due.iter().enumerate() {
            let kept = own.kept.get_mut(id).expect("it was planned so");
            kept.buffer = Some(first.nth(n));
            names.0.insert(old, (first.nth(n), (!kept.is_whole).then(|| kept.form.clone())));
            // The new buffer has no other shards.
            kept.is_whole = true;
        }
        own.gate.repeats.insert(op);
        let all = Vec::from_iter(due.into_values().map(|id| (id, &own.kept[&id])));
        let workers = union(all.iter().map(|(_, kept)| &kept.form.placement.workers));
        let op_spec = OpSpec {
            label: "restore from snapshot".into(),
            kind: Kind::Restore,
            inputs: Vec::new(),
            outputs: all.iter().map(|(_, kept)| kept.form.clone()).collect(),
            payload: restore_payload(&all, &workers),
            workers,
        };
        self.enqueue_attempt(session, op, None, op_spec, Vec::new());
    }

    /// A shard whose error the script may have been given keeps it.
    fn move_handles(&mut self, session: SessionId, names: &Renaming) {
        let (buffers, topology) = (&mut self.buffers, self.placements.topology());
        let own = self.recoveries.get_mut(&session).expect("the session recovers");
        let arrays = self.sessions.get_mut(&session).expect("it is open").arrays.values_mut();
        let held = arrays.flatten().flatten().map(|array| &mut array.shards);
        let mut old = Vec::new();
        for shards in held.chain(own.parked.iter_mut().flat_map(|(_, shards)| shards)) {
            let has_failed = |part| buffers.final_error(part, topology).is_some();
            let rename = |old: ShardRef| match has_failed((old.buffer, Some(old.device))) {
                true => old,
                false => names.apply_to_shard(old),
            };
            let new = match *shards {
                Shards::Picked(ref picks) => {
                    Shards::Picked(picks.iter().copied().map(rename).collect())
                }
                Shards::Whole(buffer)
                    if names.0.contains_key(&buffer) && has_failed((buffer, None)) =>
                {
                    let devices = buffers.held(buffer).placement.devices.iter();
                    Shards::Picked(
                        devices.map(|&device| rename(ShardRef { buffer, device })).collect(),
                    )
                }
                Shards::Whole(_) => names.apply(shards),
            };
            if new != *shards {
                buffers.hold(&new);
                old.push(std::mem::replace(shards, new));
            }
        }
        old.iter().for_each(|shards| buffers.release(shards));
    }

    fn resume_waits(&mut self, session: SessionId) {
        for (wait, shards) in std::mem::take(&mut self.own(session).parked) {
            self.wait_for_shards(session, wait, shards.iter());
            shards.iter().for_each(|shards| self.buffers.release(shards));
            self.waits.advance(wait, None);
        }
    }
}

/// Tells each worker its shares of these buffers. Replicas get one and the same command.
fn restore_payload(all: &[(KeptId, &Kept)], workers: &[WorkerId]) -> TaskPayload {
    let work = |shares| Work::Snapshot(SnapshotWork::Restore(shares));
    let common = |&(id, kept): &(KeptId, &Kept)| match &kept.shares[..] {
        [only] if only.owners.len() == workers.len() => {
            Some(Some(Share { id, digest: only.digest }))
        }
        _ => None,
    };
    if let Some(shares) = all.iter().map(common).collect() {
        return TaskPayload::Shared(work(shares));
    }
    let mut each = vec![vec![None; all.len()]; workers.len()];
    for (n, &(id, kept)) in all.iter().enumerate() {
        for (worker, digest, _) in kept.owners() {
            if let Ok(index) = workers.binary_search(&worker) {
                each[index][n] = Some(Share { id, digest });
            }
        }
    }
    TaskPayload::Each(each.into_iter().map(work).collect())
}
