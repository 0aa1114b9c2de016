//! Sends ops to their workers: tasks at once, and launches when their workers have room.

use std::collections::VecDeque;
use std::sync::Arc;

use byway_array::ArraySpec;
use byway_protocol::{
    CallbackMessage, Callbacks, Command, Epoch, Error, FIRST_PREFETCH_STREAM, Launch, OpId,
    Program, ProgramId, Result, SessionId, ShardLayout, Shards, Task, WorkerId,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::buffers::BufferSpec;
use crate::ops::{Kind, Op, Stage, TaskPayload};
use crate::placement::{Placement, WorkerSet};
use crate::{Action, Controller, Feed, Rerun};

/// What any launch is taken to cost at least, which bounds how many a worker has queued.
const LEAST_MICROS: u64 = 100;

/// However long they take, this many launches fit a worker's window, so that it never runs dry.
const LEAST_LAUNCHES: u64 = 3;

/// What the scheduler knows of one worker.
#[derive(Clone, Default)]
pub struct WorkerLoad {
    /// Why it cannot take work, unless it can.
    pub down: Option<Error>,
    /// The estimated microseconds of the launches that it has been sent and not finished.
    pub load: u64,
    /// The workers of its unfinished collective launches.
    pub group: Option<WorkerSet>,
}

pub struct LoadedProgram {
    pub program: Arc<Program>,
    pub label: Arc<str>,
    pub placement: Arc<Placement>,
    pub results: Arc<[Arc<ArraySpec>]>,
    pub forms: Arc<[Arc<BufferSpec>]>,
    /// Its executable, its unfinished launches, and those in a log.
    holds: usize,
    /// Those of its workers that have not been sent it.
    pub unaware: Vec<WorkerId>,
    /// How long its launches have taken lately.
    pub micros: Option<u64>,
}

#[derive(Default)]
pub struct Queue {
    /// Ops that nothing blocks any more.
    pub unblocked: VecDeque<OpId>,
    /// Launches that wait for room, oldest first. A session has at most one here for each worker,
    /// and its next joins at the back, so sessions take turns.
    pub waiting: VecDeque<OpId>,
    /// Whether one of `waiting` may fit now.
    pub changed: bool,
    /// The collective launches of each group that have neither succeeded nor been recovered from.
    pub groups: FxHashMap<WorkerSet, VecDeque<Collective>>,
    pub last_position: u64,
}

pub struct Collective {
    pub op: OpId,
    pub session: SessionId,
    pub position: u64,
    pub epoch: Epoch,
    /// Whether it cannot complete on all its workers, so that some of them pause or are stuck.
    pub broken: bool,
    /// The loss that has broken it, or an earlier launch whose abort may hit it too.
    pub loss: Option<Error>,
}

impl Controller {
    /// Makes a program ready for launches, whose results will have these types.
    pub(crate) fn load_program(
        &mut self,
        program: Arc<Program>,
        results: Arc<[Arc<ArraySpec>]>,
    ) -> Result<ProgramId> {
        let placement = self.placements.of(&program.source.devices)?;
        let id = ProgramId(self.next_id());
        let (label, unaware) =
            (Arc::<str>::from(program.signature.name.as_str()), placement.workers.to_vec());
        // Results of one type share a form, which keeps a launch's work within the cache.
        let mut known = FxHashMap::default();
        let form = |ShardLayout { spec, .. }: &ShardLayout| {
            let (placement, origin) = (placement.clone(), label.clone());
            let new = || Arc::new(BufferSpec { placement, spec: spec.clone(), origin });
            known.entry(spec.clone()).or_insert_with(new).clone()
        };
        let forms = program.signature.results.iter().map(form).collect();
        let (holds, micros) = (1, None);
        let loaded =
            LoadedProgram { program, label, placement, results, forms, holds, unaware, micros };
        self.programs.insert(id, loaded);
        Ok(id)
    }

    /// Undoes [`load_program`](Self::load_program). Queued launches still run.
    pub(crate) fn release_program(&mut self, id: ProgramId) {
        let Some(loaded) = self.programs.get_mut(&id) else { return };
        loaded.holds -= 1;
        if loaded.holds == 0 {
            let workers = loaded.placement.workers.clone();
            if let Some(Callbacks { queue, group, .. }) = loaded.program.callbacks {
                self.actions.push_back(Action::Callback(queue, CallbackMessage::Unloaded(group)));
            }
            self.programs.remove(&id);
            self.send(workers, Command::Unload(id));
        }
    }

    /// The oldest epoch whose rendezvous store a worker may still need.
    pub fn oldest_epoch(&self) -> Epoch {
        let epochs = self.queue.groups.values().filter_map(|group| Some(group.front()?.epoch));
        epochs.min().unwrap_or(self.epoch)
    }

    pub(crate) fn retain_program(&mut self, id: ProgramId) {
        self.programs.get_mut(&id).expect("the program is loaded").holds += 1;
    }

    pub(crate) fn dispatch(&mut self) {
        loop {
            while let Some(id) = self.queue.unblocked.pop_front() {
                let op = &self.ops.live[&id];
                match op.kind {
                    Kind::Launch { .. } if op.error.is_none() => {
                        self.queue.waiting.push_back(id);
                        self.queue.changed = true;
                    }
                    _ => self.leave_queue(id),
                }
            }
            if !std::mem::take(&mut self.queue.changed) {
                return;
            }
            // A launch that does not fit keeps later ones off its workers, or it could starve.
            let mut reserved = FxHashSet::default();
            for _ in 0..self.queue.waiting.len() {
                let id = self.queue.waiting.pop_front().expect("the length was counted");
                let op = &self.ops.live[&id];
                let is_free =
                    reserved.is_empty() || !op.workers.iter().any(|w| reserved.contains(w));
                if op.error.is_some() || (is_free && self.fits(id, op)) {
                    self.leave_queue(id);
                } else {
                    reserved.extend(op.workers.iter().copied());
                    self.queue.waiting.push_back(id);
                }
            }
        }
    }

    /// Gives back what a forgotten op had taken.
    pub(crate) fn retire(&mut self, id: OpId, op: &Op) {
        let Kind::Launch { program, collective, placement, .. } = &op.kind else { return };
        if let Stage::Sent { cost, micros, .. } = op.stage {
            for (worker, share) in charges(placement, cost) {
                self.workers[worker.index()].load -= share;
            }
            self.queue.changed = true;
            if op.error.is_none() {
                // The estimate rises at once and falls slowly, since too low a guess is the costly one.
                let estimate = &mut self.programs.get_mut(program).expect("the op holds it").micros;
                let micros = u64::from(micros);
                *estimate = Some(micros.max(estimate.map_or(0, |old| (old + micros) / 2)));
            }
            if *collective
                && let Some(group) = self.queue.groups.get_mut(&op.workers)
                && let Some(index) = group.iter().position(|m| m.op == id && !m.broken)
            {
                group.remove(index);
                self.review_group(&op.workers);
            }
        }
        self.release_program(*program);
    }

    fn fits(&self, id: OpId, launch: &Op) -> bool {
        let collective = matches!(launch.kind, Kind::Launch { collective: true, .. });
        let last = || self.queue.groups.get(&launch.workers)?.back();
        let joins_group =
            !collective || last().is_some_and(|last| self.may_follow(id, launch.session, last));
        let window = if self.runs_alone(launch) { 1 } else { self.config.limits.window_micros };
        launch
            .workers
            .iter()
            .map(|worker| &self.workers[worker.index()])
            .all(|worker| worker.load < window && (joins_group || worker.group.is_none()))
    }

    /// Whether a collective launch may be sent while `last` is under way on the same workers.
    ///
    /// A worker that enters a new epoch resets its old connections, on which a slower one may still
    /// be reading. And aborting `last` also aborts the launch that a faster worker has gone on to,
    /// which must not be another session's, or one that a second Ctrl-C would spare.
    fn may_follow(&self, id: OpId, session: SessionId, last: &Collective) -> bool {
        let mark = self.sessions.get(&session).map(|own| own.mark.0);
        let is_marked = |op| mark.is_some_and(|mark| self.first_attempt(op) <= mark);
        last.epoch == self.epoch && last.session == session && is_marked(last.op) == is_marked(id)
    }

    /// Sends an op, or passes over a failed one.
    fn leave_queue(&mut self, id: OpId) {
        let op = self.ops.live_mut(id);
        let (outputs, workers, is_sent) = (op.output_ids(), op.workers.len(), op.error.is_none());
        let (followers, mut feed) = (std::mem::take(&mut op.followers), Feed::Once);
        if is_sent {
            let sent = Stage::Sent {
                silent: vec![true; workers],
                missing: workers,
                position: 0,
                cost: 0,
                micros: 0,
            };
            let Stage::Queued { inputs, payload, .. } = std::mem::replace(&mut op.stage, sent)
            else {
                unreachable!("an op leaves the queue once");
            };
            match op.kind {
                Kind::Launch { .. } => self.send_launch(id, inputs),
                _ => self.send_task(id, inputs, payload),
            }
            feed = self.log_sent(id);
        }
        outputs.for_each(|output| self.buffers.hand_over(output, is_sent));
        followers.into_iter().for_each(|follower| self.unblock(follower));
        let op = self.ops.live_mut(id);
        if let Some(session) = self.sessions.get_mut(&op.session) {
            match op.kind {
                Kind::Launch { .. } => {
                    for worker in op.workers.iter() {
                        session.last_launch[worker.index()].take_if(|last| *last == id);
                    }
                }
                Kind::Feature { lane, rerun } => {
                    lane.iter().for_each(|lane| forget(&mut session.last_in_lane, lane, id));
                    // A loader starts again by itself.
                    let is_loader = lane.is_some_and(|lane| lane >= FIRST_PREFETCH_STREAM);
                    if is_sent && rerun == Rerun::Never && !is_loader {
                        let now = |&w: &WorkerId| (w, self.membership.slots[w.index()].incarnation);
                        session.ran_python.extend(op.workers.iter().map(now));
                    }
                }
                _ => {}
            }
        }
        match &mut op.kind {
            _ if !is_sent => self.finish(id),
            Kind::Launch { .. } | Kind::Transfer | Kind::Restore => self.commit(id),
            Kind::Upload { parts, .. } => {
                self.actions.push_back(Action::Feed(op.session, id, std::mem::take(parts), feed))
            }
            // A feature may take any time, and a launch that waited for it would block its worker.
            Kind::Feature { .. } | Kind::Download | Kind::Keep | Kind::Mirror => {}
        }
    }

    fn send_launch(&mut self, id: OpId, args: Vec<Shards>) {
        let runs_alone = self.runs_alone(&self.ops.live[&id]);
        let op = self.ops.live.get_mut(&id).expect("the op is unfinished");
        let (
            Kind::Launch { program, collective, placement, .. },
            Stage::Sent { cost, position: place, .. },
        ) = (&op.kind, &mut op.stage)
        else {
            unreachable!("the caller has checked");
        };
        let loaded = self.programs.get_mut(program).expect("the op holds it");
        if !loaded.unaware.is_empty() {
            loaded.unaware.sort_unstable();
            let load = Command::Load(*program, loaded.program.clone());
            self.actions.push_back(Action::Send(loaded.unaware.drain(..).collect(), load));
        }
        let most = self.config.limits.window_micros.div_ceil(LEAST_LAUNCHES);
        *cost = loaded.micros.unwrap_or(most).max(LEAST_MICROS).min(most);
        if runs_alone {
            // It fills the window of each worker, however few of its devices it takes.
            let devices = placement.shares.iter().map(|&(_, all)| u64::from(all)).max();
            *cost = self.config.limits.window_micros * devices.unwrap_or(1);
        }
        for (worker, share) in charges(placement, *cost) {
            self.workers[worker.index()].load += share;
        }
        self.queue.last_position += 1;
        *place = self.queue.last_position;
        let (position, epoch) = (self.queue.last_position, self.epoch);
        if *collective {
            let group = self.queue.groups.entry(op.workers.clone()).or_insert_with(|| {
                op.workers
                    .iter()
                    .for_each(|w| self.workers[w.index()].group = Some(op.workers.clone()));
                VecDeque::new()
            });
            let session = op.session;
            let (broken, loss) = (false, None);
            group.push_back(Collective { op: id, session, position, epoch, broken, loss });
        }
        let free = self.buffers.release_args(&args, &op.workers);
        let (program, first_output) = (*program, op.first_output);
        let launch = Launch { op: id, position, program, epoch, args, first_output, free };
        self.actions.push_back(Action::Send(op.workers.clone(), Command::Launch(launch)));
    }

    fn send_task(&mut self, id: OpId, inputs: Vec<Shards>, payload: TaskPayload) {
        let op = &self.ops.live[&id];
        let outputs = self.describe(op.output_ids());
        let attempt = self.entry_of(op).map_or(0, |entry| entry.runs);
        let command = |inputs, outputs, work| {
            let (session, first_output) = (op.session, op.first_output);
            let task = Task { op: id, session, attempt, inputs, first_output, outputs, work };
            Command::Task(Box::new(task))
        };
        match payload {
            TaskPayload::Shared(work) => {
                let command = command(inputs.clone(), outputs, work);
                self.actions.push_back(Action::Send(op.workers.clone(), command))
            }
            TaskPayload::Each(works) => {
                let is_split = matches!(op.kind, Kind::Upload { .. } | Kind::Transfer);
                let mut own = is_split.then(|| self.placements.split(&inputs, &outputs));
                for (&to, work) in op.workers.iter().zip(works) {
                    let all = || (inputs.clone(), outputs.clone());
                    let (inputs, outputs) = own.as_mut().map_or_else(all, |own| own(to));
                    let command = command(inputs, outputs, work);
                    self.actions.push_back(Action::Send(Arc::new([to]), command));
                }
            }
            TaskPayload::None => unreachable!("only a launch has no payload"),
        }
        inputs.iter().for_each(|input| self.buffers.release(input));
    }
}

/// A launch loads each worker by the part of its devices that it takes.
fn charges(placement: &Placement, cost: u64) -> impl Iterator<Item = (WorkerId, u64)> {
    let share = move |&(used, all): &(u32, u32)| (cost * u64::from(used)).div_ceil(all.into());
    placement.workers.iter().copied().zip(placement.shares.iter().map(share))
}

fn forget<K: std::hash::Hash + Eq>(newest: &mut FxHashMap<K, OpId>, key: &K, op: OpId) {
    if newest.get(key) == Some(&op) {
        newest.remove(key);
    }
}
