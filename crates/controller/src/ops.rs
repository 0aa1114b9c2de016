//! The graph of unfinished ops.
//!
//! An op is *queued* until nothing blocks it, then *sent*, and is forgotten once each of its workers
//! has answered. It is *committed* when its outputs are sure to come without further help from the
//! controller or a client; only then may ops that read them be sent.

use std::sync::Arc;

use byway_protocol::{
    BufferId, Error, Handle, OpId, ProgramId, Result, SessionId, Shards, Work, WorkerId,
};
use rustc_hash::FxHashMap;

use crate::buffers::BufferSpec;
use crate::failure::client_gone;
use crate::placement::{Placement, WorkerSet};
use crate::waits::WaitId;
use crate::{Controller, Rerun, WorkerGroups};

/// What one worker has been sent and has not answered.
#[derive(Debug, Clone, Default)]
pub struct Activity {
    /// How many ops.
    pub ops: usize,
    /// The oldest of them, with its name and its session.
    pub oldest: Option<(OpId, Arc<str>, SessionId)>,
}

#[derive(Default)]
pub struct Ops {
    pub live: FxHashMap<OpId, Op>,
}

pub struct Op {
    pub session: SessionId,
    /// Its entry in the session's log, which has the id of its first attempt.
    pub entry: Option<OpId>,
    pub label: Arc<str>,
    pub kind: Kind,
    pub workers: WorkerSet,
    pub first_output: BufferId,
    pub outputs: usize,
    pub stage: Stage,
    pub error: Option<Error>,
    /// Rewords an error that arose on a worker.
    pub groups: Option<Arc<WorkerGroups>>,
    /// The ops that read its outputs.
    pub readers: Vec<OpId>,
    /// The ops that must be sent after it.
    pub followers: Vec<OpId>,
    pub committed: bool,
    pub waits: Vec<WaitId>,
}

#[derive(Clone)]
pub enum Kind {
    Launch {
        program: ProgramId,
        stream: u64,
        collective: bool,
        placement: Arc<Placement>,
    },
    Upload {
        /// The host buffers that have not been called for, each with the workers that need it.
        parts: Vec<(Handle, WorkerSet)>,
        /// How many are not on their way yet.
        unsent: usize,
        /// Whether an earlier attempt has called for them, so that the client sends them no more.
        is_repeat: bool,
    },
    Download,
    Transfer,
    Feature {
        lane: Option<u64>,
        rerun: Rerun,
    },
    /// Keeps its inputs for a recovery.
    Keep,
    Mirror,
    /// Makes buffers from kept ones.
    Restore,
}

pub enum Stage {
    /// A failed op stays queued without inputs, so that the ops around it keep their order.
    Queued { blockers: usize, inputs: Vec<Shards>, payload: TaskPayload },
    Sent {
        silent: Vec<bool>,
        /// The workers that have not answered, and one more while its results are being kept.
        missing: usize,
        /// For a launch, its place in the global order.
        position: u64,
        cost: u64,
        micros: u32,
    },
}

/// What the workers of a task are told. A launch has no payload.
#[derive(Clone)]
pub enum TaskPayload {
    None,
    Shared(Work),
    Each(Vec<Work>),
}

/// An op before it has an id.
pub struct OpSpec {
    pub label: Arc<str>,
    pub kind: Kind,
    pub workers: WorkerSet,
    pub inputs: Vec<Shards>,
    pub outputs: Arc<[Arc<BufferSpec>]>,
    pub payload: TaskPayload,
}

impl Ops {
    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub fn live_mut(&mut self, id: OpId) -> &mut Op {
        self.live.get_mut(&id).expect("the op is unfinished")
    }
}

impl Kind {
    /// Whether it keeps or mirrors buffers, and so is none of a script's ops.
    pub fn is_for_snapshot(&self) -> bool {
        matches!(self, Self::Keep | Self::Mirror)
    }
}

impl Op {
    pub fn output_ids(&self) -> impl Iterator<Item = BufferId> + use<> {
        let first = self.first_output;
        (0..self.outputs).map(move |n| first.nth(n))
    }

    pub fn is_sent(&self) -> bool {
        matches!(self.stage, Stage::Sent { .. })
    }

    /// The workers that have been sent it and have not answered.
    pub fn silent_workers(&self) -> impl Iterator<Item = WorkerId> {
        let silent = match &self.stage {
            Stage::Sent { silent, .. } => &silent[..],
            Stage::Queued { .. } => &[],
        };
        self.workers.iter().zip(silent).filter(|(_, silent)| **silent).map(|(worker, _)| *worker)
    }
}

impl Controller {
    /// Notes that all bytes of one of an upload's parts are on their way to its workers.
    pub(crate) fn part_sent(&mut self, upload: OpId) {
        if let Some(Op { kind: Kind::Upload { unsent, .. }, .. }) = self.ops.live.get_mut(&upload) {
            *unsent -= 1;
            if *unsent == 0 {
                self.commit(upload);
            }
        }
    }

    /// Takes a worker's report that its share of an op is complete.
    pub(crate) fn done(&mut self, worker: WorkerId, id: OpId, busy_micros: u32) {
        self.all_done([worker].into_iter(), id, busy_micros);
    }

    /// The same for several workers, in rising order.
    pub(crate) fn all_done(
        &mut self,
        workers: impl Iterator<Item = WorkerId>,
        id: OpId,
        busy_micros: u32,
    ) {
        let Some(op) = self.ops.live.get_mut(&id) else { return };
        let Stage::Sent { silent, micros, missing, .. } = &mut op.stage else { return };
        let (mut next, mut count) = (0, 0);
        for worker in workers {
            let is_next = op.workers.get(next) == Some(&worker);
            if let Ok(index) = if is_next { Ok(next) } else { op.workers.binary_search(&worker) } {
                count += usize::from(std::mem::take(&mut silent[index]));
                next = index + 1;
            }
        }
        if count > 0 {
            *micros = busy_micros.max(*micros);
            *missing -= count - 1;
            self.count_down(id);
        }
    }

    /// Finishes a sent op if this was the last thing that it waited for.
    pub(crate) fn count_down(&mut self, id: OpId) {
        if let Stage::Sent { missing, .. } = &mut self.ops.live_mut(id).stage {
            *missing -= 1;
            if *missing == 0 {
                self.finish(id);
            }
        }
    }

    /// For each worker, what it has yet to answer.
    pub fn activity(&self) -> Vec<Activity> {
        let mut all = vec![Activity::default(); self.workers.len()];
        for (&id, op) in &self.ops.live {
            for worker in op.silent_workers() {
                let activity = &mut all[worker.index()];
                activity.ops += 1;
                if activity.oldest.as_ref().is_none_or(|oldest| id < oldest.0) {
                    activity.oldest = Some((id, op.label.clone(), op.session));
                }
            }
        }
        all
    }

    pub(crate) fn enqueue(&mut self, session: SessionId, op_spec: OpSpec) -> OpId {
        let id = OpId(self.next_id());
        let entry = self.log_op(session, id, &op_spec);
        self.enqueue_attempt(session, id, entry, op_spec, Vec::new());
        id
    }

    /// Queues an op for the first time, or again with the waits of its earlier attempts.
    pub(crate) fn enqueue_attempt(
        &mut self,
        session: SessionId,
        id: OpId,
        entry: Option<OpId>,
        op_spec: OpSpec,
        waits: Vec<WaitId>,
    ) {
        let OpSpec { label, kind, workers, inputs, outputs, payload } = op_spec;
        let mut producers = Vec::new();
        let down = workers.iter().find_map(|&worker| self.down_error(session, worker));
        let closed = (!self.sessions.contains_key(&session)).then(client_gone);
        let error = self.inspect(&inputs, &mut producers).err().or(down).or(closed);
        let error = error.or_else(|| self.refusal(session, &kind, &workers));
        let mut blockers = usize::from(self.enter_gate(session, id, entry, &kind));
        for producer in producers {
            let producer = self.ops.live_mut(producer);
            // It blocks no worker while it waits there, and must take its inputs before any launch.
            if matches!(kind, Kind::Keep) && producer.is_sent() {
                continue;
            }
            producer.readers.push(id);
            blockers += usize::from(!producer.committed);
        }
        for leader in self.leaders(session, id, &kind, &workers) {
            self.ops.live_mut(leader).followers.push(id);
            blockers += 1;
        }
        inputs.iter().for_each(|input| self.buffers.hold(input));
        let op = Op {
            session,
            entry,
            label,
            kind,
            workers,
            first_output: self.buffers.next_id(),
            outputs: outputs.len(),
            stage: Stage::Queued { blockers, inputs, payload },
            error: None,
            groups: None,
            readers: Vec::new(),
            followers: Vec::new(),
            committed: false,
            waits,
        };
        outputs.iter().for_each(|form| self.buffers.create(id, form.clone()));
        self.ops.live.insert(id, op);
        if blockers == 0 {
            self.queue.unblocked.push_back(id);
        }
        if let Some(error) = error {
            self.fail(id, error);
        }
    }

    /// Lets the readers of an op's outputs go ahead.
    pub(crate) fn commit(&mut self, id: OpId) {
        let op = self.ops.live_mut(id);
        if !std::mem::replace(&mut op.committed, true) {
            let readers = std::mem::take(&mut op.readers);
            readers.iter().for_each(|&reader| self.unblock(reader));
            self.ops.live_mut(id).readers = readers;
        }
    }

    pub(crate) fn unblock(&mut self, id: OpId) {
        if let Stage::Queued { blockers, .. } = &mut self.ops.live_mut(id).stage {
            *blockers -= 1;
            if *blockers == 0 {
                self.queue.unblocked.push_back(id);
            }
        }
    }

    /// Makes an op's outcome known to its outputs and its waits.
    pub(crate) fn publish(&mut self, id: OpId) {
        self.commit(id);
        self.parked.may_move = true;
        self.log_outcome(id);
        let op = self.ops.live.get_mut(&id).expect("the op is unfinished");
        op.output_ids().for_each(|output| self.buffers.settle(output, op.error.as_ref()));
        op.waits.drain(..).for_each(|wait| self.waits.advance(wait, op.error.as_ref()));
    }

    /// Forgets an op that no worker will report on again.
    pub(crate) fn finish(&mut self, id: OpId) {
        if self.ops.live[&id].error.is_none() {
            self.publish(id);
        }
        let op = self.ops.live.remove(&id).expect("the op is unfinished");
        self.retire_counts(id, &op);
        self.end_writing(id, &op);
        self.retire(id, &op);
        self.recovery.note_finished(id, &op);
        if let Some(session) = self.sessions.get_mut(&op.session) {
            session.unfinished -= usize::from(!op.kind.is_for_snapshot());
            self.parked.may_move = true;
            if session.full && session.unfinished <= self.config.limits.session_ops * 3 / 4 {
                session.full = false;
            }
        }
    }

    /// The queued ops of the session that `id` must be sent after.
    ///
    /// A session's launches keep their order on each worker. An upload stays behind the launches
    /// before it, so that a client that runs ahead cannot fill the workers' memory with batches.
    /// So does a restore.
    fn leaders(
        &mut self,
        session: SessionId,
        id: OpId,
        kind: &Kind,
        workers: &WorkerSet,
    ) -> Vec<OpId> {
        let Some(session) = self.sessions.get_mut(&session) else { return Vec::new() };
        session.unfinished += usize::from(!kind.is_for_snapshot());
        session.full |= session.unfinished >= self.config.limits.session_ops;
        let last = &mut session.last_launch;
        let mut leaders: Vec<OpId> = match kind {
            Kind::Launch { .. } => {
                workers.iter().filter_map(|w| last[w.index()].replace(id)).collect()
            }
            Kind::Upload { .. } | Kind::Restore => {
                workers.iter().filter_map(|w| last[w.index()]).collect()
            }
            Kind::Feature { lane: Some(lane), .. } => {
                session.last_in_lane.insert(*lane, id).into_iter().collect()
            }
            _ => Vec::new(),
        };
        leaders.dedup();
        leaders
    }

    /// An error that no recovery will undo comes before one that it may.
    fn inspect(&self, inputs: &[Shards], producers: &mut Vec<OpId>) -> Result<()> {
        let (buffers, map) = (&self.buffers, self.topology());
        let outcome = inputs.iter().try_for_each(|input| buffers.inspect(input, map, producers));
        outcome.map_err(|first| {
            let mut parts = inputs.iter().flat_map(Shards::parts);
            parts.find_map(|part| buffers.final_error(part, map)).cloned().unwrap_or(first)
        })
    }
}
