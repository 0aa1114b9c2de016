//! Works out from the log what a replay must run, what it must restore, and what is beyond it.
//!
//! It starts from the withheld ops and the lost arrays, and goes back until it meets buffers that
//! are intact or kept. Then it adds all that was computed from what runs again and is still held or
//! has been seen. So the arrays agree with each other even if a program is not deterministic, and
//! the replay finds that out. Work that has nothing to do with the loss is left alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use byway_protocol::{BufferId, Error, KeptId, OpId, SessionId, WorkerId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Recovery;
use super::keep::{Kept, State};
use super::log::{Entry, Outcome};
use super::pause::{STATE_LOST, given_up};
use crate::buffers::Part;
use crate::ops::Kind;
use crate::placement::union;
use crate::{Controller, RecoveryMode, Rerun};

/// Why a value cannot be made again.
#[derive(Clone)]
pub enum Obstacle {
    Reason(Arc<str>),
    /// The same, where the client expects that and the operator need not be told.
    Expected(&'static str),
    /// An op that it comes from has failed by itself.
    Failure(Error),
}

#[derive(Default)]
pub struct ReplayPlan {
    /// For each entry, whether it runs again.
    pub redo: Vec<bool>,
    /// The withheld entries that never will, by their positions.
    pub abandoned: Vec<(usize, Obstacle)>,
    /// The buffers that are made from kept ones.
    pub restore: BTreeMap<BufferId, KeptId>,
    /// The outputs of entries that run again which keep their old values, since those are kept.
    pub pinned: FxHashSet<BufferId>,
    /// The held buffers that stay lost.
    pub lost: BTreeMap<BufferId, Obstacle>,
    /// The ops whose counts stay lost.
    pub uncounted: Vec<(OpId, Obstacle)>,
    /// All that the replay needs.
    pub workers: BTreeSet<WorkerId>,
    /// An earlier attempt that must end first.
    pub unfinished: Option<OpId>,
}

struct Lineage<'a> {
    controller: &'a Controller,
    entries: &'a [Entry],
    /// The position of each entry that has outputs, by its first.
    producers: BTreeMap<BufferId, usize>,
    /// With why each is of no use, if it is not.
    kept: FxHashMap<BufferId, (KeptId, &'a Kept, Option<Obstacle>)>,
    /// For each entry so far, why it cannot run again.
    obstacles: Vec<Option<Obstacle>>,
    /// The workers that will not be back, each with the reason.
    gone: Vec<(WorkerId, String)>,
}

/// Where a value can be had.
enum Source {
    Intact,
    Kept(KeptId),
    Entry(usize),
    None(Obstacle),
}

impl Obstacle {
    /// What the script gets in place of a withheld error.
    pub fn error(&self, loss: &Error) -> Error {
        match self {
            Self::Reason(reason) => given_up(loss, reason),
            Self::Expected(reason) => given_up(loss, reason),
            Self::Failure(error) => error.clone(),
        }
    }

    pub fn because(reason: impl Into<Arc<str>>) -> Self {
        Self::Reason(reason.into())
    }
}

impl Controller {
    /// With a `veto`, nothing is made again.
    pub(super) fn plan_replay(&self, session: SessionId, veto: Option<Obstacle>) -> ReplayPlan {
        let own = &self.recoveries[&session];
        let entries = &own.log.entries[..];
        let is_lost = |&(buffer, shard): &Part| {
            self.buffers.error(buffer, shard, self.topology()).is_some_and(|e| e.is_recoverable)
        };
        let lost = BTreeSet::from_iter(self.held_parts(session).filter(is_lost));
        let withheld = (0..entries.len()).filter(|&n| entries[n].is_withheld());
        let mut plan = ReplayPlan { redo: vec![false; entries.len()], ..ReplayPlan::default() };
        if let Some(veto) = veto {
            plan.abandoned = withheld.map(|n| (n, veto.clone())).collect();
            plan.lost = lost.into_iter().map(|(buffer, _)| (buffer, veto.clone())).collect();
            let recounts = self.recounts(session).into_iter();
            plan.uncounted = recounts.map(|(op, _)| (op, veto.clone())).collect();
            return plan;
        }
        let lineage = Lineage::new(self, own);
        for n in withheld {
            match &lineage.obstacles[n] {
                Some(obstacle) => plan.abandoned.push((n, obstacle.clone())),
                None => plan.redo[n] = true,
            }
        }
        for (op, position) in self.recounts(session) {
            match position.and_then(|n| lineage.obstacles[n].clone().map_or(Ok(n), Err)) {
                Ok(n) => plan.redo[n] = true,
                Err(obstacle) => plan.uncounted.push((op, obstacle)),
            }
        }
        let mut made = FxHashSet::default();
        lost.into_iter().for_each(|part| lineage.require(part, &mut plan, &mut made));
        lineage.complete(&mut plan, &mut made);
        plan
    }
}

impl<'a> Lineage<'a> {
    fn new(controller: &'a Controller, own: &'a Recovery) -> Self {
        let entries = &own.log.entries[..];
        let producing = entries.iter().enumerate().filter(|(_, entry)| !entry.outputs.is_empty());
        let producers = producing.map(|(n, entry)| (entry.first_output, n)).collect();
        let (kept, obstacles) = (FxHashMap::default(), Vec::with_capacity(entries.len()));
        let workers = controller.topology().workers();
        let gone = workers.filter_map(|it| Some((it, controller.why_gone(it)?))).collect();
        let mut lineage = Self { controller, entries, producers, kept, obstacles, gone };
        for (&id, kept) in own.kept.iter().filter(|(_, kept)| kept.state != State::Keeping) {
            // A worker may have kept its share of a result that has then failed elsewhere.
            let is_sound = |buffer: &BufferId| {
                lineage
                    .producer(*buffer)
                    .is_none_or(|n| matches!(entries[n].outcome, Outcome::Done))
            };
            if let Some(buffer) = kept.buffer.filter(is_sound) {
                lineage.kept.insert(buffer, (id, kept, lineage.why_not_restore(kept)));
            }
        }
        for entry in entries {
            let of_input = |part| match lineage.source(part) {
                Source::None(obstacle) => Some(obstacle),
                _ => None,
            };
            let obstacle =
                lineage.why_not_run(entry).or_else(|| entry.inputs.parts().find_map(of_input));
            lineage.obstacles.push(obstacle);
        }
        lineage
    }

    /// Extends a plan until all that it runs has its inputs, and nothing that matters is stale.
    fn complete(&self, plan: &mut ReplayPlan, made: &mut FxHashSet<BufferId>) {
        let (mut has_inputs, mut is_stale) = (vec![false; self.entries.len()], plan.redo.clone());
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            for (n, entry) in self.entries.iter().enumerate().rev() {
                if plan.redo[n] && !std::mem::replace(&mut has_inputs[n], true) {
                    entry.inputs.parts().for_each(|part| self.require(part, plan, made));
                }
            }
            for (n, entry) in self.entries.iter().enumerate() {
                let changes = |buffer| !self.is_pinned(buffer, made);
                let reads_stale = |(buffer, _): Part| {
                    self.producer(buffer).is_some_and(|n| is_stale[n]) && changes(buffer)
                };
                is_stale[n] |=
                    plan.redo[n] || (self.may_go_stale(n) && entry.inputs.parts().any(reads_stale));
                let is_held = |buffer| self.controller.buffers.is_held(buffer) && changes(buffer);
                let is_reading =
                    matches!((&entry.kind, &entry.outcome), (Kind::Download, Outcome::Pending));
                if is_stale[n]
                    && !plan.redo[n]
                    && (entry.is_check() || is_reading || entry.each_output().any(is_held))
                {
                    (plan.redo[n], has_grown) = (true, true);
                }
            }
        }
        let mut workers = Vec::new();
        for entry in self.entries.iter().zip(&plan.redo).filter_map(|(e, &redo)| redo.then_some(e))
        {
            workers.push(&entry.workers);
            plan.pinned.extend(entry.each_output().filter(|&buffer| self.is_pinned(buffer, made)));
            if self.controller.ops.live.contains_key(&entry.op) {
                plan.unfinished = Some(entry.op);
            }
        }
        plan.restore.retain(|buffer, _| !made.contains(buffer));
        workers.extend(plan.restore.keys().map(|id| &self.kept[id].1.form.placement.workers));
        plan.workers.extend(union(workers.into_iter()).iter());
    }

    /// `made` gets the buffers that only their ops can give.
    fn require(&self, part: Part, plan: &mut ReplayPlan, made: &mut FxHashSet<BufferId>) {
        match self.source(part) {
            Source::Intact => {}
            Source::Kept(id) => _ = plan.restore.insert(part.0, id),
            Source::Entry(n) => (plan.redo[n], _) = (true, made.insert(part.0)),
            Source::None(obstacle) => _ = plan.lost.insert(part.0, obstacle),
        }
    }

    fn source(&self, (buffer, shard): Part) -> Source {
        let controller = self.controller;
        if controller.buffers.is_intact(buffer, shard, controller.topology()) {
            return Source::Intact;
        }
        let kept = self.kept.get(&buffer).filter(|(_, kept, _)| kept.covers(shard));
        let by_op = self
            .producer(buffer)
            .map(|n| self.obstacles[n].clone().map_or(Source::Entry(n), Source::None));
        match (kept, by_op) {
            (Some((_, kept, _)), Some(entry @ Source::Entry(_))) if !kept.is_committed => entry,
            (Some((id, _, None)), _) => Source::Kept(*id),
            (_, Some(entry @ Source::Entry(_))) | (None, Some(entry)) => entry,
            // It has never had two copies, so what keeps its op from running is the reason.
            (Some((_, kept, _)), Some(none)) if kept.state != State::Mirrored => none,
            (Some((_, _, Some(obstacle))), _) => Source::None(obstacle.clone()),
            (None, None) => {
                Source::None(Obstacle::because("an array that it needs is in no snapshot"))
            }
        }
    }

    fn producer(&self, buffer: BufferId) -> Option<usize> {
        let (_, &n) = self.producers.range(..=buffer).next_back()?;
        self.entries[n].output_ids().contains(&buffer).then_some(n)
    }

    fn is_pinned(&self, buffer: BufferId, made: &FxHashSet<BufferId>) -> bool {
        let usable = self.kept.get(&buffer).filter(|(_, _, obstacle)| obstacle.is_none());
        usable.is_some_and(|(_, kept, _)| kept.is_committed) && !made.contains(&buffer)
    }

    /// A save or a colocated call that is under way may take any time, and is not waited for.
    fn may_go_stale(&self, n: usize) -> bool {
        let entry = &self.entries[n];
        self.obstacles[n].is_none()
            && !matches!(
                entry.kind,
                Kind::Feature { rerun: Rerun::UnlessFinished | Rerun::Never, .. }
            )
    }

    fn why_not_restore(&self, kept: &Kept) -> Option<Obstacle> {
        let gone =
            |worker| format!("both copies of worker {worker}'s part of the snapshot are gone");
        let missing = || self.why_gone(&kept.form.placement.workers);
        self.controller.lost_share(kept).map(gone).or_else(missing).map(Obstacle::because)
    }

    fn why_gone(&self, workers: &[WorkerId]) -> Option<String> {
        let gone = self.gone.iter().find(|(worker, _)| workers.binary_search(worker).is_ok());
        gone.map(|(_, why)| why.clone())
    }

    /// One that is under way is judged when it has ended.
    fn why_not_run(&self, entry: &Entry) -> Option<Obstacle> {
        let is_exact = self.controller.config.recovery.mode == RecoveryMode::Exact;
        let (label, has_run) = (&entry.label, entry.runs > 0);
        let gone = || self.why_gone(&entry.workers);
        let reason = match (&entry.outcome, &entry.kind) {
            (Outcome::Failed(error), _) => return Some(Obstacle::Failure((**error).clone())),
            (Outcome::Pending, _) => return None,
            (_, Kind::Feature { rerun: Rerun::UnlessFinished, .. }) if entry.has_finished => {
                return Some(Obstacle::Expected("a save that has finished is not run again"));
            }
            (_, Kind::Feature { rerun: Rerun::Never, lane: Some(lane) })
                if has_run && *lane >= byway_protocol::FIRST_PREFETCH_STREAM =>
            {
                return Some(Obstacle::Expected("a data loader must be started again"));
            }
            (_, Kind::Feature { rerun: Rerun::Never, .. }) if entry.has_finished => {
                format!(
                    "the results of {label} were not mirrored, and colocated Python runs only once"
                )
            }
            (_, Kind::Feature { rerun: Rerun::Never, .. }) if has_run && is_exact => {
                STATE_LOST.into()
            }
            (_, Kind::Launch { program, .. })
                if has_run
                    && is_exact
                    && self.controller.programs[program].program.signature.has_side_effects =>
            {
                format!(
                    "{label} has a kernel with a side effect, which only --recovery loose runs again"
                )
            }
            (_, kind) if entry.peek().is_some_and(|rare| rare.is_incomplete) => match kind {
                _ if entry.peek().is_some_and(|rare| rare.was_unprotected) => {
                    "an upload came while the script had no snapshot".into()
                }
                Kind::Upload { .. } => "an upload did not fit --recovery-memory".into(),
                _ => {
                    format!("the results of the callbacks of {label} did not fit --recovery-memory")
                }
            },
            _ => gone()?,
        };
        Some(Obstacle::because(reason))
    }
}
