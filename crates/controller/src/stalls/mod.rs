//! Notices ops that do not end, names the workers that hold them up, and enforces the deadline.
//!
//! An op is watched on each worker where it is *first in line*: a launch when the worker has answered
//! all earlier launches, and a task when it has answered all earlier tasks of its lane. Once an op
//! has been seen at two reviews, those workers are asked for their progress at each. `diagnosis`
//! works out from the answers who is to blame, and `deadline` what is done about that.

mod deadline;
mod diagnosis;
mod stragglers;

use std::collections::BTreeMap;
use std::time::Instant;

use byway_protocol::{Command, OpId, Phase, Progress, SessionId, WorkerId};
use rustc_hash::FxHashMap;

use self::diagnosis::Cause;
pub use self::stragglers::Straggler;
use crate::ops::{Kind, Op, Stage};
use crate::{Action, Controller, Timer};

#[derive(Default)]
pub struct Stalls {
    watches: BTreeMap<OpId, Watch>,
    /// Since when each launch has waited behind one that has failed and does not end.
    held_up: FxHashMap<OpId, Instant>,
    /// The tasks that have failed for the deadline and still hold their lanes on a worker.
    lingering: BTreeMap<(WorkerId, OpId), (SessionId, String)>,
    /// For each worker, when it was asked each question that it has not answered, oldest first.
    questions: FxHashMap<WorkerId, Vec<Instant>>,
    stragglers: stragglers::Stragglers,
}

/// An op that is first in line on some workers.
struct Watch {
    since: Instant,
    is_launch: bool,
    is_reported: bool,
    /// When it was first found to be overdue although a loss had failed it.
    withheld_since: Option<Instant>,
    workers: BTreeMap<WorkerId, Observation>,
}

/// What is known of an op on one of those workers.
struct Observation {
    first_seen: Instant,
    /// Since when it has had its inputs. For a task, also since when it has made no progress.
    since: Instant,
    phase: Phase,
    steps: u64,
    /// Whether the steps differed between the last two answers.
    is_moving: bool,
    answers: u32,
}

impl Stalls {
    /// A new process in the slot owes nothing to the last.
    pub fn forget(&mut self, worker: WorkerId) {
        self.questions.remove(&worker);
        self.lingering.retain(|&(on, _), _| on != worker);
        self.stragglers.forget(worker);
    }
}

impl Controller {
    pub(crate) fn review_stalls(&mut self) {
        self.timers.insert((self.now + self.config.stall_interval(), Timer::Stalls));
        for slot in &mut self.membership.slots {
            (slot.stall, slot.waiting_for) = (None, Vec::new());
        }
        let fronts = self.front_launches();
        self.update_watches(&fronts);
        self.expire_callbacks(&fronts);
        let mut hung = Vec::new();
        // Oldest first, since what is done about one op may fail those that wait for it.
        for id in Vec::from_iter(self.stalls.watches.keys().copied()) {
            if let Some(stall) = self.diagnose(id) {
                self.report_stall(id, &stall);
                hung.extend(self.enforce_deadline(id, stall));
            }
        }
        self.fail_held_up(&hung);
        self.stalls.lingering.retain(|_, (session, _)| self.sessions.contains_key(session));
        for ((worker, _), (_, message)) in &self.stalls.lingering {
            self.membership.slots[worker.index()].stall.get_or_insert(message.clone());
        }
        self.ask_for_progress();
        self.review_stragglers();
    }

    /// Takes a worker's answer to the oldest question. An op that it leaves out is blocked.
    pub(crate) fn take_progress(&mut self, worker: WorkerId, all: Vec<Progress>) {
        let questions = self.stalls.questions.get_mut(&worker).filter(|open| !open.is_empty());
        let Some(asked) = questions.map(|open| open.remove(0)) else { return };
        let all = FxHashMap::from_iter(all.into_iter().map(|one| (one.op, (one.phase, one.steps))));
        self.stalls.lingering.retain(|(on, id), _| *on != worker || all.contains_key(id));
        for (id, watch) in &mut self.stalls.watches {
            let own = watch.workers.get_mut(&worker).filter(|own| own.first_seen < asked);
            let Some(own) = own else { continue };
            let (phase, steps) = all.get(id).copied().unwrap_or((Phase::Blocked, own.steps));
            (own.is_moving, own.answers) = (own.answers > 0 && steps != own.steps, own.answers + 1);
            if phase == Phase::Blocked || (!watch.is_launch && steps != own.steps) {
                own.since = self.now;
            }
            (own.phase, own.steps) = (phase, steps);
        }
    }

    /// The first unanswered launch of each worker.
    fn front_launches(&self) -> Vec<Option<OpId>> {
        let mut fronts: Vec<Option<(u64, OpId)>> = vec![None; self.workers.len()];
        for (&id, op) in self.ops.live.iter().filter(|(_, op)| is_launch(op)) {
            let Stage::Sent { position, .. } = op.stage else { continue };
            for worker in op.silent_workers() {
                let front = &mut fronts[worker.index()];
                *front = Some(front.map_or((position, id), |other| other.min((position, id))));
            }
        }
        fronts.into_iter().map(|front| front.map(|(_, id)| id)).collect()
    }

    fn update_watches(&mut self, fronts: &[Option<OpId>]) {
        let launches = (0..).map(WorkerId).zip(fronts);
        let mut first = Vec::from_iter(launches.filter_map(|(w, front)| Some(((*front)?, w))));
        let mut lanes = FxHashMap::default();
        for (&id, op) in self.ops.live.iter().filter(|(_, op)| !is_launch(op) && op.error.is_none())
        {
            for worker in op.silent_workers() {
                match op.kind {
                    Kind::Feature { lane: Some(lane), .. } => {
                        let oldest = lanes.entry((op.session, lane, worker)).or_insert(id);
                        *oldest = id.min(*oldest);
                    }
                    _ => first.push((id, worker)),
                }
            }
        }
        first.extend(lanes.into_iter().map(|((.., worker), id)| (id, worker)));
        let (now, mut earlier) = (self.now, std::mem::take(&mut self.stalls.watches));
        for (id, worker) in first {
            let old = earlier.get_mut(&id);
            let (since, is_reported, withheld_since) = old
                .as_ref()
                .map_or((now, false, None), |w| (w.since, w.is_reported, w.withheld_since));
            let own = old.and_then(|old| old.workers.remove(&worker)).unwrap_or(Observation {
                first_seen: now,
                since: now,
                phase: Phase::Blocked,
                steps: 0,
                is_moving: false,
                answers: 0,
            });
            let is_launch = is_launch(&self.ops.live[&id]);
            let new =
                Watch { since, is_launch, is_reported, withheld_since, workers: BTreeMap::new() };
            self.stalls.watches.entry(id).or_insert(new).workers.insert(worker, own);
        }
    }

    /// Fails the late callbacks of the launches that another session's wait behind.
    fn expire_callbacks(&mut self, fronts: &[Option<OpId>]) {
        let mut in_the_way = Vec::new();
        for op in self.ops.live.values().filter(|op| is_launch(op) && op.error.is_none()) {
            let ahead = op.workers.iter().filter_map(|worker| fronts[worker.index()]);
            in_the_way.extend(ahead.filter(|front| self.ops.live[front].session != op.session));
        }
        in_the_way.sort_unstable();
        in_the_way.dedup();
        for id in in_the_way {
            let session = self.sessions.get(&self.ops.live[&id].session);
            if let Some(queue) = session.and_then(|own| own.callback_queue) {
                let workers = Vec::from_iter(self.stalls.watches[&id].workers.keys().copied());
                self.expire_calls(queue, &workers, self.config.client_timeout);
            }
        }
    }

    fn report_stall(&mut self, id: OpId, stall: &diagnosis::Stall) {
        if stall.waited < self.config.stall_warning {
            return;
        }
        let watch = self.stalls.watches.get_mut(&id).expect("it was diagnosed");
        if stall.cause != Cause::Unknown && !std::mem::replace(&mut watch.is_reported, true) {
            self.actions.push_back(Action::Stalled(stall.message.clone()));
        }
        for worker in &stall.workers {
            self.membership.slots[worker.index()].stall.get_or_insert(stall.message.clone());
        }
        for worker in &stall.waiting {
            self.membership.slots[worker.index()].waiting_for = stall.workers.clone();
        }
    }

    fn ask_for_progress(&mut self) {
        let mut launches =
            BTreeMap::from_iter(self.stalls.lingering.keys().map(|key| (key.0, None)));
        for (&id, watch) in &self.stalls.watches {
            let Some(Stage::Sent { position, .. }) = self.ops.live.get(&id).map(|op| &op.stage)
            else {
                continue;
            };
            for (&worker, _) in watch.workers.iter().filter(|(_, own)| own.first_seen < self.now) {
                let launch = launches.entry(worker).or_default();
                *launch = launch.or(watch.is_launch.then_some((id, *position)));
            }
        }
        let mut groups = BTreeMap::<_, Vec<WorkerId>>::new();
        for (worker, launch) in launches.into_iter().filter(|(w, _)| self.membership.is_up(*w)) {
            self.stalls.questions.entry(worker).or_default().push(self.now);
            groups.entry(launch).or_default().push(worker);
        }
        for (launch, workers) in groups {
            self.send(workers.into(), Command::Progress(launch));
        }
    }
}

fn is_launch(op: &Op) -> bool {
    matches!(op.kind, Kind::Launch { .. })
}
