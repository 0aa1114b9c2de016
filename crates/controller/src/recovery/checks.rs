//! Compares what a replay makes with what the script has seen.
//!
//! A small download, or a launch whose callbacks have run, is a *check* when it runs again. An op
//! that would show the script something new, or write it, waits at the *gate* until all checks
//! before it have passed.
//!
//! An op that makes large arrays again waits there for all repeats before it. The script may have
//! waited between those ops, and they may not fit the workers' memory side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use byway_protocol::{BufferId, OpId, SessionId, digest};
use rustc_hash::FxHashSet;

use super::Recovery;
use super::log::{Entry, Outcome};
use super::pause::given_up;
use crate::ops::{Kind, Op};
use crate::{Action, Controller, RecoveryMode, Rerun};

#[derive(Default)]
pub struct Gate {
    /// The entries that have run before, and the restores, that the replay has yet to finish.
    pub repeats: BTreeSet<OpId>,
    /// The program that has made another value than the script has seen.
    pub differing: Option<Arc<str>>,
    /// The entries that those at the gate wait for.
    checks: BTreeSet<OpId>,
    /// The ops at the gate, by their entries.
    waiting: BTreeMap<OpId, OpId>,
}

impl Gate {
    pub fn is_idle(&self) -> bool {
        self.repeats.is_empty() && self.checks.is_empty()
    }

    pub fn into_ops(self) -> impl Iterator<Item = OpId> {
        self.waiting.into_values()
    }

    /// Begins a replay. What an earlier one has submitted may still be under way.
    pub fn reset(&mut self, entries: &[Entry], redo: &[bool]) {
        for (entry, &redo) in entries.iter().zip(redo) {
            if !redo && entry.is_withheld() {
                self.repeats.remove(&entry.id);
                self.checks.remove(&entry.id);
            }
            if redo && entry.has_finished {
                self.repeats.insert(entry.id);
            }
            if redo && (entry.is_check() || is_suspect(entry)) {
                self.checks.insert(entry.id);
            }
        }
    }

    fn is_open_for(&self, entry: OpId) -> bool {
        let ahead = if self.repeats.contains(&entry) { &self.repeats } else { &self.checks };
        ahead.first().is_none_or(|&first| first >= entry)
    }
}

/// Whether it is a program that may have killed a worker.
fn is_suspect(entry: &Entry) -> bool {
    matches!(entry.kind, Kind::Launch { .. }) && entry.losses > 0 && !entry.has_finished
}

impl Controller {
    /// Whether a launch must have its workers to itself, so that no other is blamed if it kills one.
    pub(crate) fn runs_alone(&self, launch: &Op) -> bool {
        let is_replaying = |own: &Recovery| !own.gate.is_idle();
        self.recoveries.get(&launch.session).is_some_and(is_replaying)
            && self.entry_of(launch).is_some_and(is_suspect)
    }

    /// Returns whether an op that is being submitted must wait at the gate.
    pub(crate) fn enter_gate(
        &mut self,
        session: SessionId,
        op: OpId,
        entry: Option<OpId>,
        kind: &Kind,
    ) -> bool {
        let own = self.recoveries.get(&session);
        let Some((own, id)) = own.zip(entry).filter(|(own, id)| !own.gate.is_open_for(*id)) else {
            return false;
        };
        let entry = own.log.find(id).expect("it is logged");
        let bytes = || entry.outputs.iter().map(|output| output.spec.bytes()).sum::<usize>();
        let must_wait = match kind {
            _ if entry.has_finished => bytes() >= self.config.limits.paced_bytes,
            Kind::Launch { program, .. } => {
                let program = &self.programs[program].program;
                program.callbacks.is_some()
                    || program.signature.has_side_effects
                    || is_suspect(entry)
            }
            // The check may be a launch whose callback is making this very request.
            Kind::Download | Kind::Feature { .. } => !self.is_in_callback(session),
            _ => false,
        };
        if must_wait {
            self.own(session).gate.waiting.insert(id, op);
            self.recovery.must_review = true;
        }
        must_wait
    }

    /// Notes that an entry or a restore has ended for good.
    pub(super) fn leave_gate(&mut self, session: SessionId, id: OpId) {
        let gate = &mut self.own(session).gate;
        if !gate.is_idle() {
            let has_news = gate.checks.remove(&id)
                | (gate.repeats.remove(&id) && (gate.is_idle() || !gate.waiting.is_empty()));
            self.recovery.must_review |= has_news;
        }
    }

    /// Takes a worker's offer of a download, which has the bytes if they are few.
    pub(crate) fn log_offer(&mut self, id: OpId, size: u64, bytes: &[u8]) {
        let Some(op) = self.ops.live.get(&id).filter(|op| op.error.is_none()) else { return };
        let session = op.session;
        let Some(entry) = self.live_entry(id) else { return };
        if bytes.len() as u64 != size {
            return entry.rare().is_unread = true;
        }
        let value = digest(bytes);
        if entry.rare().seen.replace(value).is_none_or(|seen| seen == value) || !entry.has_finished
        {
            return;
        }
        let (buffer, _) = entry.inputs.parts().next().expect("a download has an input");
        let own = self.own(session);
        match own.log.producer(buffer) {
            // It reports how long it has taken.
            Some(Entry { kind: Kind::Feature { rerun: Rerun::WhileStored, .. }, .. }) => {}
            producer => {
                let label = producer.map_or("a snapshot".into(), |entry| entry.label.clone());
                own.gate.differing.get_or_insert(label);
                self.recovery.must_review = true;
            }
        }
    }

    /// Deals with a check that has failed, and lets those go that wait for none any more.
    pub(super) fn review_checks(&mut self, session: SessionId) {
        if let Some(label) = self.own(session).gate.differing.take() {
            match self.config.recovery.mode {
                RecoveryMode::Loose => self.warn_of_difference(session, &label),
                _ => self.reject_replay(session, &label),
            }
        }
        let is_calling = self.is_in_callback(session);
        loop {
            let gate = &mut self.recoveries.get_mut(&session).expect("the session recovers").gate;
            let Some((&entry, &op)) = gate.waiting.first_key_value() else { return };
            let may_be_awaited =
                is_calling && !matches!(self.ops.live[&op].kind, Kind::Launch { .. });
            if !gate.is_open_for(entry) && !may_be_awaited {
                return;
            }
            gate.waiting.remove(&entry);
            self.unblock(op);
        }
    }

    /// The checks that these wait for must run again first, and could not get past them.
    pub(super) fn withhold_gated(&mut self, session: SessionId) {
        let own = self.own(session);
        let loss = own.pause.as_ref().expect("a replay is due").error.clone();
        for op in std::mem::take(&mut own.gate.waiting).into_values() {
            self.fail(op, loss.clone());
            self.unblock(op);
        }
    }

    pub(super) fn warn_of_difference(&mut self, session: SessionId, label: &str) {
        let pause = self.own(session).pause.as_mut();
        if pause.is_none_or(|pause| !std::mem::replace(&mut pause.has_warned, true)) {
            self.actions.push_back(Action::Warn(format!(
                "in the replay of client {session}, {label} gave another value than the script had \
                 seen, and the script goes on with the new one"
            )));
        }
    }

    /// Fails all that has been run again, and all that comes from it.
    pub(super) fn reject_replay(&mut self, session: SessionId, label: &str) {
        let reason = format!(
            "in the replay, {label} gave another value than the script had seen. On GPUs, \
             --xla_gpu_exclude_nondeterministic_ops in XLA_FLAGS prevents that. With --recovery \
             loose, byway goes on with the new values unless a callback has answered to the old"
        );
        let Some(pause) = &mut self.own(session).pause else { return };
        let error = given_up(&pause.error, &reason);
        pause.has_recovered = false;
        pause.failure = Some(reason.clone());
        self.give_up(session, &reason);
        let (own, mut rejected) = (self.own(session), FxHashSet::<BufferId>::default());
        let (mut unfinished, mut finished) = (Vec::new(), Vec::new());
        for entry in &mut own.log.entries {
            let is_repeated = entry.runs > 1 || own.gate.repeats.contains(&entry.id);
            if !is_repeated && !entry.inputs.parts().any(|(buffer, _)| rejected.contains(&buffer)) {
                continue;
            }
            rejected.extend(entry.each_output());
            match entry.outcome {
                Outcome::Pending => unfinished.push(entry.op),
                Outcome::Done => {
                    entry.outcome = Outcome::Failed(Box::new(error.clone()));
                    finished.extend(entry.each_output());
                }
                Outcome::Withheld(_) | Outcome::Failed(_) => {}
            }
        }
        finished.into_iter().for_each(|buffer| self.buffers.settle(buffer, Some(&error)));
        unfinished.into_iter().for_each(|op| self.fail(op, error.clone()));
    }

    fn is_in_callback(&self, session: SessionId) -> bool {
        let queue = self.sessions.get(&session).and_then(|own| own.callback_queue);
        queue.is_some_and(|queue| self.callbacks.oldest_call(queue).is_some())
    }
}
