//! Decides who holds a copy of which share, and has the missing copies made.
//!
//! A share belongs on each worker that it comes from, and in a second failure domain. So state that
//! is replicated across domains never moves. Where there is only one domain, any second worker
//! will do, and where there is only one worker, the controller. While the cluster is being
//! suspended, a share also belongs in storage.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use byway_protocol::{
    Digest, Holder, KeptId, OpId, Result, SessionId, Share, ShareCopy, SnapshotWork, Work, WorkerId,
};
use rustc_hash::FxHashMap;

use super::keep::{Job, JobStep, Kept, Purpose, State, StoredShare};
use super::shares::{OwnedShare, Owners};
use super::storage::{StorageUse, file_name};
use crate::Controller;
use crate::ops::{Kind, OpSpec, TaskPayload};
use crate::waits::AfterWait;

/// The workers that are up, as places for mirrors.
struct Buddies {
    /// For each worker that is up, the number of its domain and where its mirrors go.
    of: Vec<Option<(usize, Holder)>>,
    domains: usize,
}

/// A copy that is to be made.
struct Missing {
    share: Share,
    bytes: u64,
    from: Holder,
    to: Holder,
}

/// A group of owners whose own copies are in several domains, so that they need no mirror.
struct Replicas {
    /// Those that still have their copies.
    holders: Vec<Holder>,
    /// Those that are up and have lost them.
    emptied: Vec<Holder>,
}

impl Buddies {
    /// Domains are paired, so that few losses of two are fatal. A domain's partner lies half way
    /// round the cluster, which is in another slice if there is one.
    fn new(mut domains: Vec<Vec<WorkerId>>, workers: usize) -> Self {
        let mut of = vec![None; workers];
        if let [only] = &domains[..] {
            domains = only.iter().map(|&worker| vec![worker]).collect();
        }
        for (number, own) in domains.iter().enumerate() {
            let partner = &domains[(number + domains.len() / 2) % domains.len()];
            for (n, worker) in own.iter().enumerate() {
                let buddy = partner[n % partner.len()];
                let holder =
                    if buddy == *worker { Holder::Controller } else { Holder::Worker(buddy) };
                of[worker.index()] = Some((number, holder));
            }
        }
        Self { of, domains: domains.len() }
    }

    fn domain(&self, holder: Holder) -> Option<usize> {
        match holder {
            Holder::Worker(worker) => self.of[worker.index()].map(|(domain, _)| domain),
            Holder::Controller | Holder::Storage(_) => Some(self.domains),
        }
    }
}

impl Controller {
    /// The workers of each failure domain, in the order of their slots.
    pub(super) fn failure_domains(&self) -> Vec<Vec<WorkerId>> {
        let mut domains = BTreeMap::<&str, Vec<WorkerId>>::new();
        for (slot, worker) in self.slots().iter().zip((0..).map(WorkerId)) {
            let name = slot.registration.as_ref().map(|joined| joined.failure_domain.as_str());
            name.into_iter().for_each(|name| domains.entry(name).or_default().push(worker));
        }
        let mut domains = Vec::from_iter(domains.into_values());
        domains.sort_unstable();
        domains
    }

    /// A worker whose share of a kept buffer nobody holds any more.
    pub(super) fn lost_share(&self, kept: &Kept) -> Option<WorkerId> {
        if kept.shares.iter().all(|share| share.owners.iter().any(|&it| self.has_own_copy(it))) {
            return None;
        }
        let holders = self.holders(kept);
        kept.owners().find(|(_, digest, _)| !holders.contains_key(digest)).map(|owner| owner.0)
    }

    /// Who holds each of a kept buffer's shares.
    pub(super) fn holders(&self, kept: &Kept) -> BTreeMap<Digest, Vec<Holder>> {
        let mut holders = BTreeMap::<_, Vec<_>>::new();
        for share in &kept.shares {
            for &(worker, _) in share.owners.iter().filter(|&&owner| self.has_own_copy(owner)) {
                holders.entry(share.digest).or_default().push(Holder::Worker(worker));
            }
        }
        for copy in self.copies(kept) {
            holders.entry(copy.digest).or_default().push(copy.holder);
        }
        holders.values_mut().for_each(|holders| holders.sort_unstable());
        holders
    }

    /// Starts a job that makes the copies which are missing, unless one is under way. Returns
    /// whether the session has all the copies that it can have.
    pub(super) fn repair(&mut self, session: SessionId) -> bool {
        let own = &self.recoveries[&session];
        let is_stored = || own.kept.values().any(|kept| !kept.files.is_empty());
        if own.jobs.values().any(|job| job.purpose == Purpose::Repair)
            || (!self.recovery.storage.may_read(self.now) && is_stored())
        {
            return false;
        }
        let ids = own.kept.iter().filter(|(_, kept)| kept.state != State::Keeping);
        let ids = Vec::from_iter(ids.map(|(&id, _)| id));
        let (own_id, is_whole) =
            (OpId(self.next_id()), self.missing_copies(session, &ids).is_empty());
        let own = self.own(session);
        ids.iter().for_each(|id| own.kept.get_mut(id).expect("it was listed").jobs += 1);
        let job = Job::new(Purpose::Repair, ids, own_id);
        self.mirror(JobStep { session, job: own_id, delays: None }, job);
        is_whole
    }

    /// Takes a job to its second step, or ends it if nothing must move.
    pub(super) fn mirror(&mut self, step: JobStep, mut job: Job) {
        let session = step.session;
        let missing = self.missing_copies(session, &job.ids);
        if missing.is_empty() {
            return self.end_job(step, job, true);
        }
        if !self.reserve(session, &missing) {
            self.end_job(step, job, false);
            let reason = "it has only one worker, and its snapshot does not fit --recovery-memory";
            return self.unprotect(session, reason.into());
        }
        let is_file = |holder| matches!(holder, Holder::Storage(_));
        let writes = missing.iter().any(|copy| is_file(copy.to));
        let reads = missing.iter().any(|copy| is_file(copy.from));
        let folder = self.snapshot_folder().filter(|_| writes || reads).map(String::from);
        job.storage = StorageUse { writes, reads };
        let (mut work, mut made) = (BTreeMap::<WorkerId, (Vec<_>, Vec<_>)>::new(), Vec::new());
        for (Missing { share, bytes, from, to }, tag) in missing.into_iter().zip(0..) {
            if let Holder::Worker(sender) = from {
                work.entry(sender).or_default().0.push(ShareCopy { share, bytes, peer: to, tag });
            }
            if let Holder::Worker(receiver) = to {
                work.entry(receiver).or_default().1.push(ShareCopy {
                    share,
                    bytes,
                    peer: from,
                    tag,
                });
            }
            let generation = self.generation(to);
            let kept = self.own(session).kept.get_mut(&share.id).expect("a job's buffers stay");
            kept.files.extend(share.file_name(to));
            made.push((share.id, StoredShare { digest: share.digest, holder: to, generation }));
        }
        let task = |(sends, fetches)| {
            Work::Snapshot(SnapshotWork::Mirror { sends, fetches, folder: folder.clone() })
        };
        let op_spec = OpSpec {
            label: "mirror".into(),
            kind: Kind::Mirror,
            workers: work.keys().copied().collect(),
            inputs: Vec::new(),
            outputs: Arc::default(),
            payload: TaskPayload::Each(work.into_values().map(task).collect()),
        };
        job.op = self.enqueue(session, op_spec);
        self.begin_writing(
            job.op,
            made.iter().filter_map(|(id, copy)| file_name(*id, copy)).collect(),
        );
        job.mirroring = Some((self.now, made));
        self.wait(session, vec![job.op], &[], AfterWait::Job(step));
        self.own(session).jobs.insert(step.job, job);
    }

    pub(super) fn mirroring_ended(&mut self, step: JobStep, mut job: Job, outcome: Result<()>) {
        let own = self.recoveries.get_mut(&step.session).expect("it had the job");
        let (_, made) = job.mirroring.as_mut().expect("it was mirroring");
        if let Err(error) = &outcome {
            own.snapshots.needs_repair = true;
            if let (Some(pause), Purpose::Repair) = (&mut own.pause, job.purpose)
                && error.is_recoverable
            {
                pause.count_loss(self.recovery.losses);
            }
            made.clear();
        }
        for (id, copy) in made.drain(..) {
            let copies = &mut own.kept.get_mut(&id).expect("a job's buffers stay").copies;
            copies.retain(|old| (old.holder, old.digest) != (copy.holder, copy.digest));
            copies.push(copy);
        }
        self.end_job(step, job, outcome.is_ok());
    }

    fn generation(&self, holder: Holder) -> u64 {
        match holder {
            Holder::Worker(worker) => self.recovery.slots[worker.index()].generation,
            Holder::Controller | Holder::Storage(_) => 0,
        }
    }

    fn has_own_copy(&self, (worker, generation): (WorkerId, u64)) -> bool {
        generation == self.generation(Holder::Worker(worker))
    }

    /// The copies that have been made of a buffer's shares and are still there.
    fn copies<'a>(&self, kept: &'a Kept) -> impl Iterator<Item = &'a StoredShare> {
        kept.copies.iter().filter(|copy| copy.generation == self.generation(copy.holder))
    }

    fn replicas(&self, owners: &Owners, buddies: &Buddies) -> Option<Replicas> {
        let (mut holders, mut emptied) = (Vec::new(), Vec::new());
        for &owner in owners.iter().filter(|owner| self.membership.is_up(owner.0)) {
            let list = if self.has_own_copy(owner) { &mut holders } else { &mut emptied };
            list.push(Holder::Worker(owner.0));
        }
        let first = buddies.domain(*holders.first()?);
        let is_spread = holders.iter().any(|&holder| buddies.domain(holder) != first);
        is_spread.then_some(Replicas { holders, emptied })
    }

    /// The copies that a buffer lacks, given the replicas of each of its shares.
    fn refills(&self, id: KeptId, kept: &Kept, replicas: &[Rc<Replicas>]) -> Vec<Missing> {
        let (mut missing, there) = (Vec::new(), self.copies(kept).map(|c| (c.digest, c.holder)));
        let there = BTreeSet::from_iter(there);
        for (&OwnedShare { digest, bytes, .. }, replicas) in kept.shares.iter().zip(replicas) {
            let wanted = replicas.emptied.iter().filter(|&&to| !there.contains(&(digest, to)));
            missing.extend(wanted.zip(id.0 as usize..).map(|(&to, turn)| {
                let from = replicas.holders[turn % replicas.holders.len()];
                Missing { share: Share { id, digest }, bytes, from, to }
            }));
        }
        missing
    }

    /// Nothing can be done for a share that nobody holds, or for a worker that is down.
    fn missing_copies(&self, session: SessionId, ids: &[KeptId]) -> Vec<Missing> {
        let mut domains = self.failure_domains();
        domains.iter_mut().for_each(|own| own.retain(|&worker| self.membership.is_up(worker)));
        domains.retain(|own| !own.is_empty());
        let (buddies, mut missing) = (Buddies::new(domains, self.workers.len()), Vec::new());
        let is_paused = self.recoveries[&session].pause.is_some();
        // A snapshot that was never meant for the controller may not fit there.
        let expects_peer =
            self.workers.len() > 1 && self.topology().workers().any(|w| self.awaits(w));
        // Each op takes an id, so no two write the same file.
        let new_file = self.is_storing().then_some(Holder::Storage(self.last_id));
        let mut groups = FxHashMap::default();
        for &id in ids {
            let kept = &self.recoveries[&session].kept[&id];
            // Replicas are looked at once for all their buffers.
            let replicas = kept.shares.iter().map(|OwnedShare { owners, .. }| {
                let find = || self.replicas(owners, &buddies).map(Rc::new);
                groups.entry(owners.as_ptr()).or_insert_with(find).clone()
            });
            if let (Some(replicas), None) = (replicas.collect::<Option<Vec<_>>>(), new_file) {
                missing.extend(self.refills(id, kept, &replicas));
                continue;
            }
            let mut owners = BTreeMap::<_, Vec<_>>::new();
            for (worker, digest, bytes) in kept.owners() {
                owners.entry((digest, bytes)).or_default().push(Holder::Worker(worker));
            }
            let holders = self.holders(kept);
            for ((digest, bytes), mut wanted) in owners {
                let Some(holders) = holders.get(&digest) else { continue };
                let (holders, files) =
                    holders.split_at(holders.partition_point(|&h| h <= Holder::Controller));
                let workers = holders.strip_suffix(&[Holder::Controller]).unwrap_or(holders);
                wanted.retain(|&to| {
                    buddies.domain(to).is_some() && holders.binary_search(&to).is_err()
                });
                let all = || holders.iter().chain(&wanted);
                if let Some(&first @ Holder::Worker(worker)) = all().next()
                    && all().all(|&holder| buddies.domain(holder) == buddies.domain(first))
                {
                    // The controller may have no room for what storage holds.
                    let has_file = !files.is_empty() && (is_paused || workers.is_empty());
                    let is_of_use = |buddy: &Holder| match *buddy {
                        Holder::Worker(buddy) => !self.is_stored_for(buddy),
                        _ => !has_file && new_file.is_none() && !expects_peer,
                    };
                    let buddy = buddies.of[worker.index()].map(|(_, buddy)| buddy);
                    wanted.extend(buddy.filter(is_of_use));
                }
                let share = Share { id, digest };
                let mut plan = |sources: &[Holder], wanted: &[Holder]| {
                    let sources = sources.iter().cycle().skip(id.0 as usize % sources.len().max(1));
                    let copy = |(&to, &from)| Missing { share, bytes, from, to };
                    missing.extend(wanted.iter().zip(sources).map(copy));
                };
                plan(if holders.is_empty() { files } else { holders }, &wanted);
                plan(workers, new_file.filter(|_| files.is_empty()).as_slice());
            }
        }
        missing
    }

    /// Makes room for the copies that go to the controller. Returns false if it has none.
    fn reserve(&mut self, session: SessionId, missing: &[Missing]) -> bool {
        let own = self.recoveries.get_mut(&session).expect("the session recovers");
        for Missing { share, bytes, .. } in
            missing.iter().filter(|copy| copy.to == Holder::Controller)
        {
            let deposits = &mut own.kept.get_mut(&share.id).expect("it is kept").deposits;
            if !deposits.contains(&(share.digest, *bytes)) {
                if self.recovery.held_bytes + bytes > self.config.recovery.memory {
                    return false;
                }
                deposits.reserve_exact(1);
                deposits.push((share.digest, *bytes));
                self.recovery.held_bytes += bytes;
            }
        }
        true
    }
}
