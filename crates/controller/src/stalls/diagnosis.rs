//! Works out who holds up an op, from what its workers have said of their progress.

use std::time::Duration;

use byway_protocol::{OpId, Phase, WorkerId, name_workers};

use super::{Observation, Watch};
use crate::Controller;

/// An op that has taken long.
pub struct Stall {
    pub cause: Cause,
    /// Those that it waits for.
    pub workers: Vec<WorkerId>,
    /// Those that have arrived, and wait for them.
    pub waiting: Vec<WorkerId>,
    /// How long a launch has been first in line anywhere, or a task has made no progress.
    pub waited: Duration,
    /// How much of that time its cause accounts for.
    pub caused: Duration,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// Its workers have not had the time to say.
    Unknown,
    /// They wait for their client to answer a callback.
    Callback,
    /// Some have all that they need, and do not come further.
    Stuck,
    /// Some wait for its inputs, or have earlier work. What they wait for is watched itself.
    Upstream,
    /// No worker stands out: all go on exchanging data, or all wait.
    Shared,
}

impl Controller {
    /// Gives nothing for an op that has ended, or that is in no trouble so far.
    pub(super) fn diagnose(&self, id: OpId) -> Option<Stall> {
        let (op, watch) = (self.ops.live.get(&id)?, &self.stalls.watches[&id]);
        let age = self.now - watch.since;
        if age < self.config.first_stall_limit() || (op.error.is_some() && !watch.is_launch) {
            return None;
        }
        let (first, behind): (Vec<_>, Vec<_>) =
            op.silent_workers().partition(|worker| watch.workers.contains_key(worker));
        let ahead = behind.first().and_then(|&worker| self.first_launch(worker));
        let busy = format!("still running {}", ahead.unwrap_or("earlier work"));
        let select = |test: &dyn Fn(WorkerId, &Observation) -> bool| {
            Vec::from_iter(first.iter().copied().filter(|&w| test(w, &watch.workers[&w])))
        };
        let elapsed = |worker: &WorkerId| self.now - watch.workers[worker].since;
        let still = |phase| select(&|_, own| own.phase == phase && !own.is_moving);
        // A task that is merely slow on one worker may not have moved between two answers.
        let stuck = |mut workers: Vec<WorkerId>, note| {
            let longest = workers.iter().map(elapsed).max()?;
            workers.retain(|worker| elapsed(worker) >= longest / 2);
            Some((Cause::Stuck, workers, longest, note))
        };
        let upstream = |workers: Vec<WorkerId>, note| {
            (!workers.is_empty()).then_some((Cause::Upstream, workers, age, note))
        };
        let shortest = first.iter().map(elapsed).min()?;
        let all = |cause| (cause, first.clone(), shortest, None);
        // The heartbeats see to a task whose worker is frozen.
        let mute = select(&|worker, _| watch.is_launch && self.is_mute(worker));
        let is_new = !select(&|worker, own| own.answers < 2 && !mute.contains(&worker)).is_empty();
        let (cause, workers, caused, note) =
            (self.is_calling(id, watch).then(|| all(Cause::Callback)))
                .or_else(|| is_new.then(|| all(Cause::Unknown)))
                .or_else(|| stuck(mute, Some("no answer")))
                .or_else(|| stuck(still(Phase::Running), None))
                .or_else(|| upstream(behind, Some(busy.as_str())))
                .or_else(|| upstream(still(Phase::Blocked), Some("its inputs are not ready")))
                .or_else(|| stuck(still(Phase::PartlyWaiting), None))
                .unwrap_or_else(|| all(Cause::Shared));
        if !watch.is_launch && !matches!(cause, Cause::Stuck | Cause::Shared) {
            return None;
        }
        let has_arrived = |phase| matches!(phase, Phase::Waiting | Phase::PartlyWaiting);
        let waiting =
            select(&|w, own| has_arrived(own.phase) && workers.binary_search(&w).is_err());
        let mut notes = Vec::from_iter(note.map(String::from));
        notes.extend(match waiting.len() {
            0 => None,
            1 => Some(format!("{} has arrived and waits", name_workers(&waiting))),
            _ => Some(format!("{} have arrived and wait", name_workers(&waiting))),
        });
        let whom = match cause {
            Cause::Callback => "a callback in that client".into(),
            _ if notes.is_empty() => name_workers(&workers),
            _ => format!("{} ({})", name_workers(&workers), notes.join("; ")),
        };
        let waited = if watch.is_launch { age } else { caused };
        let (label, session, seconds) = (&op.label, op.session, waited.as_secs_f32());
        let message = format!("{label} of client {session} has waited {seconds:.0} s for {whom}");
        Some(Stall { cause, workers, waiting, waited, caused, message })
    }

    /// The name of a worker's first launch.
    fn first_launch(&self, worker: WorkerId) -> Option<&str> {
        let mut launches = self.stalls.watches.iter().filter(|(_, watch)| watch.is_launch);
        let (id, _) = launches.find(|(_, watch)| watch.workers.contains_key(&worker))?;
        Some(&self.ops.live.get(id)?.label)
    }

    fn is_mute(&self, worker: WorkerId) -> bool {
        let timeout = (self.config.first_stall_limit() / 2).max(2 * self.config.stall_interval());
        let oldest = self.stalls.questions.get(&worker).and_then(|open| open.first());
        oldest.is_some_and(|&asked| self.now - asked >= timeout)
    }

    fn is_calling(&self, id: OpId, watch: &Watch) -> bool {
        let Some(session) = self.sessions.get(&self.ops.live[&id].session) else { return false };
        let queue = if watch.is_launch { session.callback_queue } else { session.module_queue };
        let workers = Vec::from_iter(watch.workers.keys().copied());
        queue.is_some_and(|queue| self.callbacks.is_called(queue, &workers))
    }
}
