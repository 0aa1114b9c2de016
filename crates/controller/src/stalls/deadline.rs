//! What is done about an op that is past `--launch-deadline`.
//!
//! If its session would recover, the workers that it is stuck on are replaced, and it fails only if
//! it sticks again. Otherwise it fails at once. XLA cannot stop a launch, so one that has failed may
//! go on holding its workers. They are then replaced if no session loses by that, and if one would,
//! the launches behind it fail in their turn.

use std::time::Duration;

use byway_protocol::{Code, Error, FIRST_PREFETCH_STREAM, OpId, WorkerId, name_workers};

use super::diagnosis::{Cause, Stall};
use super::is_launch;
use crate::ops::{Kind, Op};
use crate::recovery::Replacement;
use crate::{Controller, Incarnation};

/// A launch that has failed, and the workers that go on running it.
pub type Hung = (OpId, Vec<WorkerId>);

impl Controller {
    pub(super) fn enforce_deadline(&mut self, id: OpId, stall: Stall) -> Option<Hung> {
        let deadline = self.config.launch_deadline.filter(|&limit| stall.waited >= limit)?;
        let op = &self.ops.live[&id];
        let (session, is_launch, has_failed) = (op.session, is_launch(op), op.error.is_some());
        let is_withheld = op.error.as_ref().is_some_and(|error| error.is_recoverable);
        let is_for_snapshot = matches!(op.kind, Kind::Keep | Kind::Mirror);
        // The survivors of a loss get their time to abort it.
        let watch = self.stalls.watches.get_mut(&id).expect("it was diagnosed");
        if is_withheld && self.now - *watch.withheld_since.get_or_insert(self.now) < deadline {
            return None;
        }
        // Where a recovery is possible, it is worth waiting for the op that is to blame.
        let is_early =
            stall.caused < deadline || matches!(stall.cause, Cause::Unknown | Cause::Upstream);
        // A single piece may be under way between two workers for any time.
        if (is_early && self.is_protected(session)) || (!is_launch && stall.cause == Cause::Shared)
        {
            return None;
        }
        let message = format!("{}, which is past --launch-deadline", stall.message);
        let replacement = match stall.cause {
            Cause::Stuck if !is_early && (has_failed || self.may_run_again(id)) => {
                self.replacement(&stall.workers)
            }
            _ => Replacement::Never,
        };
        match replacement {
            Replacement::Later => None,
            Replacement::Now => {
                let is_again = !has_failed && self.note_stuck(id);
                if is_again {
                    let message =
                        format!("{message}. It has stuck again after a worker was replaced");
                    self.fail(id, Error::new(Code::Aborted, message));
                }
                if is_launch || !is_again {
                    stall
                        .workers
                        .iter()
                        .for_each(|&worker| self.replace(worker, stall.caused, &message));
                }
                None
            }
            Replacement::Never if is_for_snapshot => None,
            Replacement::Never => {
                // The replay would wait for this attempt to end.
                if is_withheld {
                    self.give_up(session, &message);
                }
                self.note_lingering(id, &stall.workers);
                self.fail(id, Error::new(Code::Aborted, message));
                (has_failed && !is_early).then_some((id, stall.workers))
            }
        }
    }

    /// Gives a deadline to the launches that will never be first in line.
    pub(super) fn fail_held_up(&mut self, hung: &[Hung]) {
        let earlier = std::mem::take(&mut self.stalls.held_up);
        let Some(deadline) = self.config.launch_deadline else { return };
        for (ahead, workers) in hung {
            let Some(label) = self.ops.live.get(ahead).map(|op| op.label.clone()) else { continue };
            let is_theirs = |worker: &WorkerId| workers.binary_search(worker).is_ok();
            let mut behind =
                self.select_ops(|op| is_launch(op) && op.silent_workers().any(|w| is_theirs(&w)));
            let waiting = self.queue.waiting.iter().copied();
            behind.extend(waiting.filter(|id| self.ops.live[id].workers.iter().any(is_theirs)));
            behind.sort_unstable();
            for id in behind {
                let Some(op) = self.ops.live.get(&id).filter(|op| op.error.is_none()) else {
                    continue;
                };
                let since = earlier.get(&id).copied().unwrap_or(self.now);
                self.stalls.held_up.insert(id, since);
                if self.now - since >= deadline {
                    let shared = Vec::from_iter(op.workers.iter().copied().filter(is_theirs));
                    let message = format!(
                        "{} of client {} has waited {:.0} s for {} (still running {label}, which has \
                         failed), which is past --launch-deadline",
                        op.label,
                        op.session,
                        (self.now - since).as_secs_f32(),
                        name_workers(&shared),
                    );
                    self.fail(id, Error::new(Code::Aborted, message));
                }
            }
        }
    }

    /// A thread cannot be stopped, and the later calls of the same lane wait for it.
    fn note_lingering(&mut self, id: OpId, workers: &[WorkerId]) {
        let Some(Op {
            kind: Kind::Feature { lane: Some(..FIRST_PREFETCH_STREAM), .. },
            label,
            session,
            ..
        }) = self.ops.live.get(&id)
        else {
            return;
        };
        let message = format!(
            "{label} of client {session} has failed for --launch-deadline, and has not returned"
        );
        self.stalls
            .lingering
            .extend(workers.iter().map(|&w| ((w, id), (*session, message.clone()))));
    }

    pub(crate) fn replace_if_safe(&mut self, worker: WorkerId, why: &str) {
        if self.membership.is_up(worker) && self.replacement(&[worker]) == Replacement::Now {
            self.replace(worker, Duration::ZERO, why);
        }
    }

    /// Its supervisor ends the process. One without a supervisor starts afresh by itself.
    fn replace(&mut self, worker: WorkerId, stuck_for: Duration, why: &str) {
        let slot = &mut self.membership.slots[worker.index()];
        slot.stuck_for = stuck_for;
        let number = slot.incarnation;
        self.lose(Incarnation { worker, number }, &format!("it was stuck: {why}"));
    }
}
