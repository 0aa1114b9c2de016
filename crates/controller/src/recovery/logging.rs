//! Enters in the log what becomes of each op: its submission, its sending and its outcome.

use std::sync::Arc;

use byway_protocol::{
    Code, Error, FIRST_PREFETCH_STREAM, INLINE_BYTES, OpId, Result, SessionId, launch_id,
};

use super::keep::Purpose;
use super::log::{Entry, Outcome};
use crate::ops::{Kind, OpSpec, Stage};
use crate::{Controller, Feed, Rerun, WorkerGroups};

impl Controller {
    /// Gives the id of the op's entry, if it gets one. Its outputs must not have been made yet.
    pub(crate) fn log_op(&mut self, session: SessionId, id: OpId, spec: &OpSpec) -> Option<OpId> {
        if matches!(spec.kind, Kind::Keep | Kind::Mirror | Kind::Restore) {
            return None;
        }
        let own = self.recoveries.get_mut(&session)?;
        own.log.entries.push(Entry::new(id, spec, self.buffers.next_id()));
        own.snapshots.note_ops(1, self.now);
        let step = (self.config.limits.logged_ops / 4).max(1);
        self.recovery.must_review |= own.logged_ops().is_multiple_of(step);
        if let Kind::Launch { program, .. } = spec.kind {
            self.retain_program(program);
        }
        Some(id)
    }

    pub(crate) fn log_groups(&mut self, id: OpId, groups: &Arc<WorkerGroups>) {
        if let Some(entry) = self.live_entry(id) {
            entry.rare().groups = Some(groups.clone());
        }
    }

    /// Notes that an op is being sent. For an upload, it says what becomes of the bytes.
    pub(crate) fn log_sent(&mut self, id: OpId) -> Feed {
        let op = &self.ops.live[&id];
        if let (Kind::Launch { program, .. }, Stage::Sent { position, .. }) = (&op.kind, &op.stage)
            && self.programs[program].program.callbacks.is_some()
        {
            self.recovery.calling.insert(launch_id(*position), id);
        }
        let Some(entry) = self.live_entry(id) else { return Feed::Once };
        entry.runs += 1;
        let op = &self.ops.live[&id];
        match &op.kind {
            Kind::Upload { parts, .. } => return self.log_upload(id, parts.len()),
            Kind::Feature { rerun: Rerun::WhileStored, .. } => self.keep_results(id, false),
            &Kind::Feature { rerun: Rerun::Never, lane } => {
                let own = self.recoveries.get_mut(&op.session).expect("it has an entry");
                // A loader's state is known to its iterator, which starts it again by itself.
                if lane.is_none_or(|lane| lane < FIRST_PREFETCH_STREAM) {
                    for &worker in op.workers.iter() {
                        let incarnation = self.membership.slots[worker.index()].incarnation;
                        own.stateful.entry(worker).or_insert(incarnation);
                    }
                }
                self.keep_results(id, true);
            }
            _ => {}
        }
        Feed::Once
    }

    /// Takes the waits from an op whose error is withheld.
    pub(crate) fn log_outcome(&mut self, id: OpId) {
        self.note_counts(id);
        let op = self.ops.live.get_mut(&id).expect("the op is unfinished");
        let (session, error) = (op.session, op.error.clone());
        let Some(own) = self.recoveries.get_mut(&session) else { return };
        let entry = op.entry.and_then(|first| own.log.find_mut(first));
        match (entry, error) {
            (Some(entry), Some(loss)) if loss.is_recoverable => {
                entry.rare().waits.append(&mut op.waits);
                entry.outcome = Outcome::Withheld(Box::new(loss.clone()));
                let (first, kind) = (entry.id, entry.kind.clone());
                self.withhold(session, first, &kind, &loss);
            }
            (None, Some(loss)) if loss.is_recoverable && matches!(op.kind, Kind::Restore) => {
                own.parked.extend(op.waits.drain(..).map(|wait| (wait, None)));
                own.gate.repeats.remove(&id);
                self.begin_waiting(session, &loss);
            }
            (Some(entry), error) => {
                let first = entry.id;
                own.snapshots.has_garbage |= first <= own.snapshots.cut;
                if let Some(error) = error {
                    entry.outcome = Outcome::Failed(Box::new(error));
                } else {
                    (entry.outcome, entry.has_finished, entry.losses) = (Outcome::Done, true, 0);
                    entry.has_stuck = false;
                    own.history.has_stuck_loader &= !super::stuck::is_loader(&entry.kind);
                    if entry.peek().is_some_and(|rare| rare.calls.has_unrepeated()) {
                        own.gate.differing.get_or_insert(entry.label.clone());
                    }
                }
                self.leave_gate(session, first);
            }
            (None, _) => self.leave_gate(session, id),
        }
    }

    /// The caller no longer needs a way to have this download offered again.
    pub(crate) fn download_ended(&mut self, session: SessionId, id: OpId) {
        if let Some(own) = self.recoveries.get_mut(&session)
            && let Some(entry) = own.log.find_mut(id)
        {
            entry.rare().is_unread = false;
            own.snapshots.has_garbage |= id <= own.snapshots.cut;
        }
    }

    /// Has the next replay offer a download again.
    pub(crate) fn download_again(&mut self, session: SessionId, id: OpId) -> Result<()> {
        let entry = self.recoveries.get(&session).and_then(|own| own.log.find(id));
        let entry = entry.filter(|entry| matches!(entry.kind, Kind::Download));
        let entry = entry
            .ok_or_else(|| Error::new(Code::FailedPrecondition, "the download is not logged"))?;
        if matches!(entry.outcome, Outcome::Done) {
            let worker = entry.workers[0];
            let lost = || Error::new(Code::DataLoss, format!("worker {worker} was lost"));
            let loss =
                Error { is_recoverable: true, ..self.check_up(worker).err().unwrap_or_else(lost) };
            let entry = self.own(session).log.find_mut(id).expect("it was found");
            (entry.outcome, entry.has_finished) =
                (Outcome::Withheld(Box::new(loss.clone())), false);
            self.withhold(session, id, &Kind::Download, &loss);
        }
        Ok(())
    }

    /// The entry of an unfinished op.
    pub(super) fn live_entry(&mut self, id: OpId) -> Option<&mut Entry> {
        let op = self.ops.live.get(&id)?;
        self.recoveries.get_mut(&op.session)?.log.find_mut(op.entry?)
    }

    /// The server keeps an upload's bytes if they fit. Once half of its memory is taken, the workers
    /// keep the array as well, and the server then drops its copy.
    fn log_upload(&mut self, id: OpId, parts: usize) -> Feed {
        let (session, memory) = (self.ops.live[&id].session, self.config.recovery.memory);
        let entry = self.live_entry(id).expect("the caller has checked");
        let (first, bytes) = (entry.id, (parts * entry.outputs[0].spec.bytes()) as u64);
        if entry.runs > 1 {
            return Feed::Again(first);
        }
        let is_roomy = |held: u64| held + bytes <= memory / 2 || bytes <= INLINE_BYTES as u64;
        if !is_roomy(self.recovery.held_bytes) {
            self.trim_for_room(session, bytes);
        }
        let held = self.recovery.held_bytes;
        let is_worth_keeping = self.own(session).snapshots.is_worth_keeping();
        let fits = held + bytes <= memory && is_worth_keeping;
        if !fits || !is_roomy(held) {
            self.keep_results(id, !fits);
        }
        let rare = self.live_entry(id).expect("it is unfinished").rare();
        if !fits {
            (rare.is_incomplete, rare.was_unprotected) = (true, !is_worth_keeping);
            return Feed::Once;
        }
        rare.held_bytes = bytes;
        self.own(session).log.held_bytes += bytes;
        self.recovery.held_bytes += bytes;
        Feed::Keep(first)
    }

    /// Keeps the outputs of a sent op. If it `must_wait`, the op finishes only once that has ended.
    fn keep_results(&mut self, id: OpId, must_wait: bool) {
        let op = self.ops.live.get_mut(&id).expect("the op is unfinished");
        let (session, entry) = (op.session, op.entry.expect("it is logged"));
        if op.outputs == 0 || !self.recoveries[&session].snapshots.is_worth_keeping() {
            return;
        }
        if let (Stage::Sent { missing, .. }, true) = (&mut op.stage, must_wait) {
            *missing += 1;
        }
        let outputs = op.output_ids().map(|output| (output, None)).collect();
        self.keep(session, outputs, Purpose::Results(entry), must_wait.then_some(id));
    }
}
