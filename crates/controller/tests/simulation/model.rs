//! What must come out: the value of every shard, and the causes that may explain an error.
//!
//! It knows an op and a buffer by the ids that they had first, whatever a replay calls them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use byway_controller::Rerun;
use byway_protocol::{
    BufferId, Callbacks, Code, Epoch, Error, KeptId, OpId, Result, SessionId, ShardRef, WorkerId,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::fabric::{self, Fabric, NOISE, Value};
use crate::process::Process;

#[derive(Default)]
pub struct Model {
    /// Every op, and every wait for arrays, in the order of submission.
    pub records: Vec<Record>,
    /// The ops whose workers have been told that they have failed.
    pub cancelled: BTreeSet<OpId>,
    /// When each op was sent.
    pub sent: FxHashMap<OpId, Instant>,
    /// For each buffer of a replay, the one whose value it must have.
    pub originals: FxHashMap<BufferId, BufferId>,
    /// The same for each kept buffer.
    pub kept: FxHashMap<KeptId, BufferId>,
    /// The ops that keep, mirror and restore, with their sessions.
    own_ops: FxHashMap<OpId, SessionId>,
    losses: Vec<Loss>,
    values: FxHashMap<ShardRef, Value>,
    made: FxHashSet<ShardRef>,
    /// The shards that have been made, under their original names.
    known: FxHashSet<ShardRef>,
    producers: BTreeMap<BufferId, usize>,
    ops: BTreeMap<OpId, usize>,
}

#[derive(Debug, Default)]
pub struct Record {
    pub session: SessionId,
    /// Its first attempt. A wait has none.
    pub op: Option<OpId>,
    /// The workers that it may need.
    pub workers: Vec<WorkerId>,
    pub inputs: Vec<ShardRef>,
    pub outputs: Vec<ShardRef>,
    pub outcome: Option<Result<()>>,
    /// Whether its session was closed before it ended.
    pub is_orphan: bool,
    pub traits: Traits,
    /// Those of its attempts that have been sent.
    pub attempts: Vec<OpId>,
    /// How many workers have been lost before they had answered it.
    pub losses: u32,
    /// How many of those a launch has killed.
    pub kills: u32,
    /// Whether an interrupt of its session may have dropped it.
    pub is_interrupted: bool,
    /// The epoch in which a launch was sent.
    pub epoch: Epoch,
    /// When a launch was first in line on any worker.
    pub first_in_line: Option<Instant>,
    /// Whether its deadline passed before it ended.
    pub is_overdue: bool,
    /// The first heartbeat at which it had not ended.
    pub waits_since: Option<Instant>,
    /// Whether it has waited as long as the deadline, in line or not.
    pub has_waited: bool,
}

/// What sets an op apart in a replay.
#[derive(Debug, Default)]
pub struct Traits {
    /// Of a launch's program.
    pub name: String,
    pub callbacks: Option<Callbacks>,
    pub has_side_effects: bool,
    pub is_lethal: bool,
    pub counts: bool,
    /// If it is not deterministic, how many snapshots its session had completed before it.
    pub noisy_since: Option<u64>,
    /// Of a feature's task.
    pub rerun: Option<Rerun>,
}

struct Loss {
    worker: WorkerId,
    error: Error,
    /// The first record after its replacement came up, or was lost itself.
    replaced_at: usize,
}

impl Record {
    fn was_dropped(&self) -> bool {
        self.is_interrupted && self.outcome == Some(Err(fabric::interrupted()))
    }

    fn missed_deadline(&self) -> bool {
        let Some(Err(error)) = &self.outcome else { return false };
        let is_held_up = self.has_waited && error.message.contains("which has failed");
        (self.is_overdue || is_held_up) && error.message.ends_with("past --launch-deadline")
    }
}

impl Model {
    pub fn value(&self, shard: &ShardRef) -> &Value {
        &self.values[shard]
    }

    pub fn original(&self, buffer: BufferId) -> BufferId {
        self.originals.get(&buffer).copied().unwrap_or(buffer)
    }

    /// The record of an op, unless no client has asked for that.
    pub fn number(&self, op: OpId) -> Option<usize> {
        self.ops.get(&op).copied()
    }

    pub fn session(&self, op: OpId) -> SessionId {
        self.number(op).map_or_else(|| self.own_ops[&op], |number| self.records[number].session)
    }

    /// A record, and all that it was computed from.
    pub fn lineage(&self, number: usize) -> Vec<&Record> {
        let (mut due, mut found) = (BTreeSet::from([number]), Vec::new());
        while let Some(record) = due.pop_last().map(|number| &self.records[number]) {
            due.extend(record.inputs.iter().map(|shard| self.producers[&shard.buffer]));
            found.push(record);
        }
        found
    }

    /// Returns the number of the new record.
    pub fn expect(
        &mut self,
        (session, op): (SessionId, Option<OpId>),
        workers: Vec<WorkerId>,
        inputs: Vec<ShardRef>,
        values: Vec<(ShardRef, Value)>,
    ) -> usize {
        let number = self.records.len();
        let outputs: Vec<_> = values.iter().map(|(shard, _)| *shard).collect();
        self.producers.extend(outputs.iter().map(|shard| (shard.buffer, number)));
        self.ops.extend(op.map(|op| (op, number)));
        self.values.extend(values);
        self.records.push(Record { session, op, workers, inputs, outputs, ..Record::default() });
        number
    }

    pub fn has_failed(&self, shard: &ShardRef) -> bool {
        matches!(self.records[self.producers[&shard.buffer]].outcome, Some(Err(_)))
    }

    pub fn add_attempt(&mut self, number: usize, op: OpId, first_output: BufferId) {
        let record = &mut self.records[number];
        record.attempts.push(op);
        self.ops.insert(op, number);
        let outputs = BTreeSet::from_iter(record.outputs.iter().map(|shard| shard.buffer));
        self.originals.extend((0..).map(|n| first_output.nth(n)).zip(outputs));
    }

    pub fn note_own_op(&mut self, op: OpId, session: SessionId) {
        self.own_ops.insert(op, session);
    }

    /// Counts a loss against the ops that its process had not answered.
    pub fn charge_loss(&mut self, lost: &Process) {
        for op in &lost.unanswered {
            let Some(record) = self.number(*op).map(|n| &mut self.records[n]) else { continue };
            record.losses += 1;
            record.kills += u32::from(lost.is_killed());
        }
    }

    pub fn record(&mut self, op: OpId) -> &mut Record {
        &mut self.records[self.ops[&op]]
    }

    pub fn unfinished_ops(&self, session: SessionId) -> usize {
        let ops = self.records.iter().filter(|record| !record.workers.is_empty());
        ops.filter(|record| record.session == session && record.outcome.is_none()).count()
    }

    pub fn begin_loss(&mut self, worker: WorkerId, error: Error) {
        self.end_loss(worker);
        self.losses.push(Loss { worker, error, replaced_at: usize::MAX });
    }

    pub fn end_loss(&mut self, worker: WorkerId) {
        if let Some(loss) = self.losses.iter_mut().rfind(|loss| loss.worker == worker) {
            loss.replaced_at = loss.replaced_at.min(self.records.len());
        }
    }

    pub fn check_made(&mut self, shard: ShardRef, value: &Value) {
        let original = ShardRef { buffer: self.original(shard.buffer), ..shard };
        assert!(self.predicts(&original, value), "a wrong value in {shard:?}");
        assert!(self.made.insert(shard), "{shard:?} was made twice");
        self.known.insert(original);
    }

    /// Returns the number of the download's record.
    pub fn check_download(&self, op: OpId, value: &Value) -> usize {
        let shard = &self.records[self.ops[&op]].inputs[0];
        assert!(self.predicts(shard, value), "a wrong value in a download of {shard:?}");
        self.ops[&op]
    }

    pub fn resolve(&mut self, number: usize, outcome: Result<()>) {
        let record = &self.records[number];
        let shards = if record.workers.is_empty() { &record.inputs } else { &record.outputs };
        let exist = shards.iter().all(|shard| self.known.contains(shard));
        assert!(exist || outcome.is_err(), "a success without its values: {record:?}");
        assert!(self.records[number].outcome.replace(outcome).is_none());
    }

    /// Checks that each error is the record's own, or came with one of its inputs.
    pub fn check_causes(&self, fabric: &mut Fabric) {
        for (number, record) in self.records.iter().enumerate() {
            fabric.counters.count("ops and waits");
            let Some(Err(error)) = &record.outcome else { continue };
            let inherited = record.inputs.iter().any(|shard| {
                let producer = self.producers[&shard.buffer];
                self.records[producer].outcome == record.outcome
                    || self.was_lost(fabric.home(shard.device), producer, error)
            });
            let cause = match self.own_cause(fabric, number, error) {
                Some(cause) => cause,
                None if inherited => "error: inherited",
                None => panic!("an error without a cause: {record:?}"),
            };
            fabric.counters.count(cause);
        }
    }

    fn predicts(&self, shard: &ShardRef, value: &Value) -> bool {
        value.iter().map(|row| row & !NOISE).eq(self.value(shard).iter().copied())
    }

    fn own_cause(&self, fabric: &Fabric, number: usize, error: &Error) -> Option<&'static str> {
        let record = &self.records[number];
        if record.workers.iter().any(|&worker| self.was_lost(worker, number, error)) {
            return Some("error: data loss");
        }
        if record.is_orphan && error.code == Code::Cancelled {
            return Some("error: cancelled");
        }
        if record.was_dropped() {
            return Some("error: interrupted");
        }
        if record.missed_deadline() {
            return Some("error: deadline");
        }
        let op = record.op?;
        if *error == fabric::fault(op) {
            return Some("error: fault");
        }
        // A worker that completes a collective cannot know that it has failed on another. The
        // collective that it then enters can never complete, and its arguments may be overwritten.
        let is_echo = [fabric::aborted(), fabric::broken_connection()]
            .iter()
            .any(|echo| echo.message == error.message);
        let follows_split = self.predecessors(fabric, op).any(|op| fabric.split.contains(&op));
        (is_echo && (follows_split || self.follows_deadline(fabric, op)))
            .then_some("error: overtaken")
    }

    /// The collectives of its own session from which a worker has gone on to this one.
    fn predecessors(&self, fabric: &Fabric, op: OpId) -> impl Iterator<Item = OpId> {
        let session = |op| self.records[self.ops[&op]].session;
        fabric.completed_before(op).filter(move |&earlier| session(earlier) == session(op))
    }

    /// Whether the workers had gone on to this collective from one that has missed its deadline.
    /// The abort starts a new epoch, so it cannot explain the failure of a later launch.
    fn follows_deadline(&self, fabric: &Fabric, op: OpId) -> bool {
        let epoch = self.records[self.ops[&op]].epoch;
        self.predecessors(fabric, op).any(|op| {
            let earlier = &self.records[self.ops[&op]];
            earlier.epoch == epoch
                && (earlier.missed_deadline() || self.follows_deadline(fabric, op))
        })
    }

    /// Whether `error` is the loss of the worker that this record had, or would have had, there.
    fn was_lost(&self, worker: WorkerId, number: usize, error: &Error) -> bool {
        let first = self.losses.iter().find(|l| l.worker == worker && number < l.replaced_at);
        first.is_some_and(|loss| loss.error == *error)
    }
}
