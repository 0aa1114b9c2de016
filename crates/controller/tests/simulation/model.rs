//! What must come out: the value of every shard, and the causes that may explain an error.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use byway_protocol::{BufferId, Code, Epoch, Error, OpId, Result, SessionId, ShardRef, WorkerId};
use rustc_hash::FxHashMap;

use crate::fabric::{self, Fabric, Value};

#[derive(Default)]
pub struct Model {
    /// Every op, and every wait for arrays, in the order of submission.
    pub records: Vec<Record>,
    losses: Vec<Loss>,
    values: FxHashMap<ShardRef, Value>,
    made: BTreeSet<(BufferId, u32)>,
    producers: BTreeMap<BufferId, usize>,
    ops: BTreeMap<OpId, usize>,
}

#[derive(Debug, Default)]
pub struct Record {
    pub session: SessionId,
    /// A transfer's is known only once it has been sent, and a wait has none.
    pub op: Option<OpId>,
    /// The workers that it may need.
    pub workers: Vec<WorkerId>,
    pub inputs: Vec<ShardRef>,
    pub outputs: Vec<ShardRef>,
    pub outcome: Option<Result<()>>,
    /// Whether its session was closed before it ended.
    pub is_orphan: bool,
    /// Whether a worker has been sent it.
    pub is_sent: bool,
    /// Whether an interrupt of its session may have dropped it.
    pub is_interrupted: bool,
    /// Whether the workers have been told that it has failed.
    pub is_cancelled: bool,
    /// The epoch in which a launch was sent.
    pub epoch: Epoch,
    /// When a launch was first in line on any worker.
    pub first_in_line: Option<Instant>,
    /// Whether its deadline passed before it ended.
    pub is_overdue: bool,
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
        self.is_overdue && error.message.ends_with("past --launch-deadline")
    }
}

impl Model {
    pub fn value(&self, shard: &ShardRef) -> &Value {
        &self.values[shard]
    }

    pub fn knows(&self, buffer: BufferId) -> bool {
        self.producers.contains_key(&buffer)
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

    pub fn name_transfer(&mut self, output: BufferId, op: OpId) {
        self.records[self.producers[&output]].op = Some(op);
        self.ops.insert(op, self.producers[&output]);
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
        assert_eq!(value, self.value(&shard), "a wrong value in {shard:?}");
        assert!(self.made.insert((shard.buffer, shard.device.0)), "{shard:?} was made twice");
    }

    pub fn check_download(&self, op: OpId, value: &Value) {
        let shard = &self.records[self.ops[&op]].inputs[0];
        assert_eq!(value, self.value(shard), "a wrong download of {shard:?}");
    }

    pub fn resolve(&mut self, number: usize, outcome: Result<()>) {
        let record = &self.records[number];
        let shards = if record.workers.is_empty() { &record.inputs } else { &record.outputs };
        let exist = shards.iter().all(|shard| self.made.contains(&(shard.buffer, shard.device.0)));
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
