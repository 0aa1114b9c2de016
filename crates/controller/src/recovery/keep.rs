//! Kept buffers, and the jobs that make them: one op has the workers keep their shares, and a second
//! one mirrors those. A job's error never reaches a script.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_array::{DeviceId, DeviceList};
use byway_protocol::{
    BufferId, Code, Command, Digest, Error, Holder, KeptId, OpId, Result, SessionId, ShardRef,
    Shards, SnapshotWork, Work, WorkerId,
};

use super::shares::{OwnedShare, Replies};
use super::storage::StorageUse;
use crate::buffers::BufferSpec;
use crate::ops::{Kind, OpSpec, TaskPayload};
use crate::placement::union;
use crate::waits::AfterWait;
use crate::{Action, Controller};

/// A buffer, or some of its shards, as the workers hold it for a recovery.
pub struct Kept {
    /// The buffer that has this value, or had. There is none once a replay has made that anew.
    pub buffer: Option<BufferId>,
    /// The shards that are kept.
    pub form: Arc<BufferSpec>,
    /// Whether those are all that the buffer had.
    pub is_whole: bool,
    /// Its workers' shares, once all have replied.
    pub shares: Vec<OwnedShare>,
    /// The copies that have been made of those.
    pub copies: Vec<StoredShare>,
    /// The shares that the controller has made room for.
    pub deposits: Vec<(Digest, u64)>,
    /// The files that have been begun for it in the snapshot folder.
    pub files: Vec<String>,
    pub state: State,
    /// Whether it was kept for being the result of an op, and not by a snapshot.
    pub is_result: bool,
    /// Whether it stands for its buffer in a replay. A snapshot's does once all of that snapshot
    /// does, or a program that is not deterministic could leave it at odds with the other arrays.
    pub is_committed: bool,
    /// How many jobs name it.
    pub jobs: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Keeping,
    /// Its workers have it, and one loss may still destroy it.
    Unmirrored,
    /// It has been mirrored, so no op that led to it is needed any more.
    Mirrored,
}

/// One place where a share has been put.
#[derive(Clone, Copy)]
pub struct StoredShare {
    pub digest: Digest,
    pub holder: Holder,
    /// It is gone if the holder's generation is another by now.
    pub generation: u64,
}

pub struct Job {
    pub purpose: Purpose,
    pub ids: Vec<KeptId>,
    /// Its present op.
    pub op: OpId,
    replies: Replies,
    /// When it began to mirror, and what that makes.
    pub mirroring: Option<(Instant, Vec<(KeptId, StoredShare)>)>,
    pub storage: StorageUse,
    /// The most time that keeping has taken from one of its workers.
    pub cost: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Snapshot,
    /// The outputs of this entry.
    Results(OpId),
    /// It only mirrors, to make up for the copies that were lost with a worker.
    Repair,
}

/// What must be told of the end of a job's op.
#[derive(Debug, Clone, Copy)]
pub struct JobStep {
    pub(super) session: SessionId,
    pub(super) job: OpId,
    /// The op that cannot finish before the job has ended.
    pub(super) delays: Option<OpId>,
}

/// A buffer, with those of its shards that are meant unless all are.
pub type Selection = (BufferId, Option<BTreeSet<DeviceId>>);

impl Job {
    pub fn new(purpose: Purpose, ids: Vec<KeptId>, op: OpId) -> Self {
        let (replies, mirroring, storage, cost) = Default::default();
        Self { purpose, ids, op, replies, mirroring, storage, cost }
    }
}

impl Kept {
    pub fn covers(&self, shard: Option<DeviceId>) -> bool {
        self.is_whole || shard.is_some_and(|device| self.form.placement.devices.contains(&device))
    }

    /// Each of its workers, with the hash and size of its share.
    pub fn owners(&self) -> impl Iterator<Item = (WorkerId, Digest, u64)> {
        self.shares.iter().flat_map(|share| {
            share.owners.iter().map(|&(worker, _)| (worker, share.digest, share.bytes))
        })
    }

    /// The size of its different shares.
    pub fn bytes(&self) -> u64 {
        let shares = self.shares.iter().map(|share| (share.digest, share.bytes));
        BTreeSet::from_iter(shares).into_iter().map(|share| share.1).sum()
    }

    fn has_all_shares(&self) -> bool {
        let owners: usize = self.shares.iter().map(|share| share.owners.len()).sum();
        owners == self.form.placement.workers.len()
    }

    fn is_on(&self, worker: WorkerId) -> bool {
        self.form.placement.workers.binary_search(&worker).is_ok()
            || self.copies.iter().any(|copy| copy.holder == Holder::Worker(worker))
    }
}

impl Controller {
    /// Starts a job that keeps these buffers, which must be held.
    pub(super) fn keep(
        &mut self,
        session: SessionId,
        buffers: Vec<Selection>,
        purpose: Purpose,
        delays: Option<OpId>,
    ) {
        let first = KeptId(self.recovery.last_kept + 1);
        self.recovery.last_kept += buffers.len() as u64;
        let (mut ids, mut inputs, mut forms) = (Vec::new(), Vec::new(), Vec::new());
        for (n, selection) in buffers.into_iter().enumerate() {
            let buffer = Some(selection.0);
            let (input, form) = self.select(selection);
            forms.push(form.clone());
            let kept = Kept {
                buffer,
                is_whole: matches!(input, Shards::Whole(_)),
                shares: Vec::new(),
                form,
                copies: Vec::with_capacity(1),
                deposits: Vec::new(),
                files: Vec::new(),
                state: State::Keeping,
                is_result: purpose != Purpose::Snapshot,
                is_committed: purpose != Purpose::Snapshot,
                jobs: 1,
            };
            self.own(session).kept.insert(first.nth(n), kept);
            ids.push(first.nth(n));
            inputs.push(input);
        }
        let op_spec = OpSpec {
            label: "snapshot".into(),
            kind: Kind::Keep,
            workers: union(forms.iter().map(|form| &form.placement.workers)),
            inputs,
            outputs: Arc::default(),
            payload: TaskPayload::Shared(Work::Snapshot(SnapshotWork::Keep(first))),
        };
        let op = self.enqueue(session, op_spec);
        let job = Job::new(purpose, ids, op);
        self.own(session).jobs.insert(op, job);
        self.wait(session, vec![op], &[], AfterWait::Job(JobStep { session, job: op, delays }));
    }

    /// Takes a worker's reply to an op, if that is one which keeps buffers.
    pub(crate) fn note_kept(&mut self, worker: WorkerId, id: OpId, reply: &[u8]) {
        let op = self.ops.live.get(&id).filter(|op| matches!(op.kind, Kind::Keep));
        let Some(own) = op.and_then(|op| self.recoveries.get_mut(&op.session)) else { return };
        let Some(job) = own.jobs.get_mut(&id) else { return };
        let generation = self.recovery.slots[worker.index()].generation;
        job.cost = job.cost.max(job.replies.add(worker, generation, reply).unwrap_or_default());
    }

    pub(crate) fn job_step_ended(&mut self, step: JobStep, outcome: Result<()>) {
        let own = self.recoveries.get_mut(&step.session);
        match own.and_then(|own| own.jobs.remove(&step.job)) {
            Some(job) if job.mirroring.is_none() => self.keeping_ended(step, job, outcome),
            Some(job) => self.mirroring_ended(step, job, outcome),
            None => step.delays.into_iter().for_each(|op| self.count_down(op)),
        }
    }

    /// A worker has dropped its shares.
    pub(crate) fn evicted(&mut self, worker: WorkerId) {
        let is_there = |kept: &Kept| kept.jobs > 0 || kept.is_on(worker);
        let hit = self.recoveries.iter().filter(|(_, own)| own.kept.values().any(is_there));
        for session in Vec::from_iter(hit.map(|(&session, _)| session)) {
            let reason = format!("the arrays on worker {worker} need the memory of its snapshot");
            self.unprotect(session, reason);
        }
        self.recovery.slots[worker.index()].generation += 1;
    }

    /// Ends a session's jobs, and drops all its kept buffers.
    pub(super) fn drop_kept(&mut self, session: SessionId) {
        let own = self.own(session);
        let (jobs, ids) = (std::mem::take(&mut own.jobs), own.kept.keys().copied().collect());
        let unwanted = Error::new(Code::Cancelled, "the snapshot is not wanted");
        jobs.into_values().for_each(|job| self.fail(job.op, unwanted.clone()));
        self.forget(session, ids);
    }

    /// Drops kept buffers that no job names.
    pub(super) fn forget(&mut self, session: SessionId, ids: Vec<KeptId>) {
        if ids.is_empty() {
            return;
        }
        let own = self.own(session);
        let mut dropped = Vec::from_iter(ids.iter().filter_map(|id| own.kept.remove(id)));
        self.remove_files(dropped.iter_mut().flat_map(|kept| kept.files.drain(..)).collect());
        let deposits = dropped.iter().flat_map(|kept| &kept.deposits).map(|&(_, bytes)| bytes);
        if let Some(bytes) = deposits.reduce(|sum, bytes| sum + bytes) {
            self.recovery.held_bytes -= bytes;
            self.actions.push_back(Action::Forget(session, Vec::new(), ids.clone()));
        }
        self.send(self.topology().workers().collect(), Command::Forget(ids));
    }

    /// `is_done` says whether it has made all the copies that could be made.
    pub(super) fn end_job(&mut self, step: JobStep, job: Job, is_done: bool) {
        let (session, now, own) = (step.session, self.now, &self.recoveries[&step.session]);
        let is_safe = is_done && job.ids.iter().all(|id| self.lost_share(&own.kept[id]).is_none());
        let own = self.own(session);
        for id in &job.ids {
            let kept = own.kept.get_mut(id).expect("a job's buffers stay");
            kept.jobs -= 1;
            kept.state = if is_safe { State::Mirrored } else { kept.state };
        }
        let is_awaited = own.pause.is_some() || own.snapshots.needs_repair;
        let has_news = job.purpose == Purpose::Snapshot || (job.mirroring.is_some() && is_awaited);
        match job.purpose {
            Purpose::Snapshot => {
                let mirroring = job.mirroring.map_or(Duration::ZERO, |(began, _)| now - began);
                own.snapshots.note_job(is_safe, job.cost, mirroring);
            }
            Purpose::Results(entry) if is_safe => self.drop_upload(session, entry),
            Purpose::Results(_) => {}
            // Trimming has passed over its buffers meanwhile.
            Purpose::Repair => own.snapshots.has_garbage |= job.mirroring.is_some(),
        }
        self.recovery.must_review |= has_news;
        step.delays.into_iter().for_each(|op| self.count_down(op));
    }

    /// The buffers that have failed meanwhile need no keeping.
    fn keeping_ended(&mut self, step: JobStep, mut job: Job, outcome: Result<()>) {
        let kept = &mut self.own(step.session).kept;
        let shares = std::mem::take(&mut job.replies).into_shares(job.ids.len());
        for (id, shares) in job.ids.iter().zip(shares) {
            kept.get_mut(id).expect("a job's buffers stay").shares = shares;
        }
        let is_missing = |id: &mut KeptId| outcome.is_err() || !kept[id].has_all_shares();
        let missing = Vec::from_iter(job.ids.extract_if(.., is_missing));
        job.ids.iter().for_each(|id| kept.get_mut(id).expect("it stays").state = State::Unmirrored);
        let is_hit = outcome.is_err_and(|error| error.is_recoverable);
        self.forget(step.session, missing);
        match is_hit {
            true => self.end_job(step, job, false),
            false => self.mirror(step, job),
        }
    }

    fn select(&mut self, (buffer, shards): Selection) -> (Shards, Arc<BufferSpec>) {
        let form = self.buffers.form(buffer);
        let all = &form.placement.devices;
        let Some(shards) = shards.filter(|shards| shards.len() < all.len()) else {
            return (Shards::Whole(buffer), form);
        };
        let devices = Vec::from_iter(all.iter().copied().filter(|device| shards.contains(device)));
        let picks = devices.iter().map(|&device| ShardRef { buffer, device }).collect();
        let devices = DeviceList::new(devices).expect("they are some of a list's");
        let placement = self.placements.of(&devices).expect("they hold shards");
        (
            Shards::Picked(picks),
            Arc::new(BufferSpec {
                placement,
                spec: form.spec.clone(),
                origin: form.origin.clone(),
            }),
        )
    }
}
