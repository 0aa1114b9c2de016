//! The log: for each op, how to submit it again and how it has ended.
//!
//! An entry names its inputs and holds none of them, or nothing could be overwritten in place. It
//! does hold its program. An entry that is run again keeps its place and its id.

use std::ops::Range;
use std::sync::Arc;

use byway_array::DeviceId;
use byway_protocol::{BufferId, Digest, Error, OpId, ShardRef, Shards};

use super::calls::Calls;
use crate::buffers::BufferSpec;
use crate::ops::{Kind, OpSpec, TaskPayload};
use crate::waits::WaitId;
use crate::{Rerun, WorkerGroups, WorkerSet};

#[derive(Default)]
pub struct Log {
    /// In the order of their ids, so each comes after those whose outputs it reads.
    pub entries: Vec<Entry>,
    /// What the server holds for them.
    pub held_bytes: u64,
}

pub struct Entry {
    /// The op of its first attempt.
    pub id: OpId,
    /// The op of its latest attempt.
    pub op: OpId,
    pub label: Arc<str>,
    pub kind: Kind,
    pub workers: WorkerSet,
    pub inputs: Inputs,
    pub first_output: BufferId,
    pub outputs: Arc<[Arc<BufferSpec>]>,
    /// Of its latest attempt.
    pub outcome: Outcome,
    /// How many of its attempts have been sent.
    pub runs: u32,
    /// Whether one of them has succeeded.
    pub has_finished: bool,
    /// How many workers have been lost while they were running it, since it last succeeded.
    pub losses: u8,
    /// Whether one of those was replaced because it had stuck there.
    pub has_stuck: bool,
    rare: Option<Box<Rare>>,
}

pub enum Outcome {
    Pending,
    Done,
    /// A loss has failed it, and the session has not been told.
    Withheld(Box<Error>),
    Failed(Box<Error>),
}

/// What most launches never have.
#[derive(Default)]
pub struct Rare {
    pub payload: Option<TaskPayload>,
    pub groups: Option<Arc<WorkerGroups>>,
    /// The waits for its next attempt.
    pub waits: Vec<WaitId>,
    /// What the server holds for it: the bytes of an upload, or the results of callbacks.
    pub held_bytes: u64,
    /// Whether those did not fit, or have been dropped.
    pub is_incomplete: bool,
    /// Whether it is an upload that was not kept because its session had no snapshot.
    pub was_unprotected: bool,
    pub calls: Calls,
    /// The hash of a small download.
    pub seen: Option<Digest>,
    /// Whether it is a large download that its client may still be reading.
    pub is_unread: bool,
}

/// An op's inputs. A step may have a thousand, which mostly have consecutive ids.
#[derive(Default)]
pub struct Inputs(Box<[Run]>);

enum Run {
    Whole(BufferId, usize),
    Picked(Arc<[ShardRef]>),
}

impl Log {
    pub fn find(&self, id: OpId) -> Option<&Entry> {
        Some(&self.entries[self.position(id)?])
    }

    pub fn find_mut(&mut self, id: OpId) -> Option<&mut Entry> {
        let position = self.position(id)?;
        Some(&mut self.entries[position])
    }

    /// The entry that makes a buffer. It searches the whole log.
    pub fn producer(&self, buffer: BufferId) -> Option<&Entry> {
        self.entries.iter().rfind(|entry| entry.output_ids().contains(&buffer))
    }

    pub fn position(&self, id: OpId) -> Option<usize> {
        self.entries.binary_search_by_key(&id, |entry| entry.id).ok()
    }
}

impl Entry {
    pub fn new(id: OpId, spec: &OpSpec, first_output: BufferId) -> Self {
        let payload = (!matches!(spec.payload, TaskPayload::None)).then(|| spec.payload.clone());
        Self {
            id,
            op: id,
            label: spec.label.clone(),
            kind: spec.kind.clone(),
            workers: spec.workers.clone(),
            inputs: spec.inputs.iter().cloned().collect(),
            first_output,
            outputs: spec.outputs.clone(),
            outcome: Outcome::Pending,
            runs: 0,
            has_finished: false,
            losses: 0,
            has_stuck: false,
            rare: payload
                .map(|payload| Box::new(Rare { payload: Some(payload), ..Rare::default() })),
        }
    }

    pub fn spec(&self) -> OpSpec {
        OpSpec {
            label: self.label.clone(),
            kind: self.kind.clone(),
            workers: self.workers.clone(),
            inputs: self.inputs.iter().collect(),
            outputs: self.outputs.clone(),
            payload: self.peek().and_then(|rare| rare.payload.clone()).unwrap_or(TaskPayload::None),
        }
    }

    pub fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    pub fn peek(&self) -> Option<&Rare> {
        self.rare.as_deref()
    }

    pub fn peek_mut(&mut self) -> Option<&mut Rare> {
        self.rare.as_deref_mut()
    }

    pub fn output_ids(&self) -> Range<BufferId> {
        self.first_output..self.first_output.nth(self.outputs.len())
    }

    pub fn each_output(&self) -> impl Iterator<Item = BufferId> + use<> {
        let first = self.first_output;
        (0..self.outputs.len()).map(move |n| first.nth(n))
    }

    pub fn is_withheld(&self) -> bool {
        matches!(self.outcome, Outcome::Withheld(_))
    }

    /// Whether a client may still be waiting for it.
    pub fn is_open(&self) -> bool {
        match self.outcome {
            Outcome::Pending | Outcome::Withheld(_) => true,
            Outcome::Done => self.peek().is_some_and(|rare| rare.is_unread),
            Outcome::Failed(_) => false,
        }
    }

    /// Whether it has shown the script values that another attempt can be compared with.
    pub fn is_check(&self) -> bool {
        self.peek().is_some_and(|rare| rare.seen.is_some() || !rare.calls.is_empty())
    }

    /// Whether it has ended in a way that no replay will ever repeat.
    pub fn is_final(&self) -> bool {
        match (&self.outcome, &self.kind) {
            (Outcome::Failed(_), _) => true,
            (_, Kind::Feature { rerun: Rerun::UnlessFinished | Rerun::Never, .. }) => {
                self.has_finished
            }
            _ => false,
        }
    }
}

impl Inputs {
    pub fn iter(&self) -> impl Iterator<Item = Shards> {
        self.0.iter().flat_map(|run| {
            let count = if let Run::Whole(_, count) = run { *count } else { 1 };
            (0..count).map(move |n| match run {
                Run::Whole(first, _) => Shards::Whole(first.nth(n)),
                Run::Picked(picks) => Shards::Picked(picks.clone()),
            })
        })
    }

    /// As [`Shards::parts`], of all inputs.
    pub fn parts(&self) -> impl Iterator<Item = (BufferId, Option<DeviceId>)> {
        self.0.iter().flat_map(|run| {
            let (first, count, picks) = match run {
                Run::Whole(first, count) => (*first, *count, &[][..]),
                Run::Picked(picks) => (BufferId(0), 0, &picks[..]),
            };
            let whole = (0..count).map(move |n| (first.nth(n), None));
            whole.chain(picks.iter().map(|pick| (pick.buffer, Some(pick.device))))
        })
    }
}

impl FromIterator<Shards> for Inputs {
    fn from_iter<I: IntoIterator<Item = Shards>>(inputs: I) -> Self {
        let mut runs = Vec::new();
        for input in inputs {
            match (input, runs.last_mut()) {
                (Shards::Whole(id), Some(Run::Whole(first, count))) if first.nth(*count) == id => {
                    *count += 1
                }
                (Shards::Whole(id), _) => runs.push(Run::Whole(id, 1)),
                (Shards::Picked(picks), _) => runs.push(Run::Picked(picks)),
            }
        }
        Self(runs.into())
    }
}
