//! When a session's arrays are kept, and what follows if they cannot be.
//!
//! A snapshot lies between two requests. It takes all that the session holds and that is not kept
//! already, also the results of ops that have not run yet.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use byway_array::DeviceId;
use byway_protocol::{BufferId, OpId, SessionId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::keep::{Purpose, Selection};
use crate::ops::Kind;
use crate::{Action, Controller, Rerun};

/// The time between two snapshots is this many times what one costs.
const COST_RATIO: u32 = 50;

/// The cost is judged by the cheapest of so many snapshots, since a busy machine only adds to it.
const REMEMBERED_COSTS: usize = 3;

/// The nanoseconds that a byte is taken to cost beyond those of a remembered snapshot. The first
/// number is low, so that a new state is soon measured. The second holds once that has happened, and
/// only keeps one slow snapshot from putting off the next for long.
const GUESSED_NANOS: (u64, u64) = (1, 4);

/// The nanoseconds that the controller is taken to spend on each share. No worker measures that
/// time, and it is most of the cost when a thousand of them keep a thousand small arrays.
const SHARE_NANOS: u64 = 200;

/// After a snapshot has not fitted, the next is tried after this many of the least intervals. The
/// pause doubles each time, up to the second number.
const BACK_OFF: (u32, u32) = (10, 600);

pub struct Snapshots {
    /// Why the session has no snapshot that it could go back to.
    pub obstacle: Option<String>,
    /// The newest op before the last complete snapshot.
    pub cut: OpId,
    /// When that was begun.
    pub taken: Option<Instant>,
    pub count: u64,
    /// Whether an entry from before the cut has ended since the log was trimmed.
    pub has_garbage: bool,
    /// The bytes of the large uploads since the log was trimmed.
    pub untrimmed_bytes: u64,
    /// Whether a worker has come or gone since the copies were counted.
    pub needs_repair: bool,
    under_way: Option<Round>,
    /// How many ops have come since the last snapshot was begun, and when the first did.
    new_ops: Option<(usize, Instant)>,
    not_before: Instant,
    failures: u32,
    /// The bytes on the fullest device and the cost, of the last few snapshots.
    costs: VecDeque<(u64, Duration)>,
}

/// A snapshot that is being taken.
struct Round {
    began: Instant,
    cut: OpId,
    jobs: usize,
    bytes: u64,
    keeping: Duration,
    mirroring: Duration,
    is_complete: bool,
}

impl Snapshots {
    pub fn new(now: Instant) -> Self {
        Self {
            obstacle: None,
            cut: OpId(0),
            taken: None,
            count: 0,
            has_garbage: false,
            untrimmed_bytes: 0,
            needs_repair: false,
            under_way: None,
            new_ops: None,
            not_before: now,
            failures: 0,
            costs: VecDeque::from([(0, Duration::ZERO)]),
        }
    }

    /// Whether a replay may come to need what cannot be made again.
    pub fn is_worth_keeping(&self) -> bool {
        self.obstacle.is_none() || self.under_way.is_some()
    }

    /// Whether no op has come since the last snapshot, which has ended.
    pub fn is_current(&self) -> bool {
        self.new_ops.is_none() && self.under_way.is_none()
    }

    pub fn note_ops(&mut self, count: usize, now: Instant) {
        self.new_ops.get_or_insert((0, now)).0 += count;
    }

    pub fn note_job(&mut self, is_safe: bool, keeping: Duration, mirroring: Duration) {
        let round = self.under_way.as_mut().expect("the job is part of it");
        round.jobs -= 1;
        round.is_complete &= is_safe;
        round.keeping += keeping;
        round.mirroring = round.mirroring.max(mirroring);
    }

    /// Some of what the snapshot under way has taken is no longer what the session holds.
    pub fn spoil(&mut self) {
        self.under_way.iter_mut().for_each(|round| round.is_complete = false);
    }

    /// What a snapshot would cost that has so many bytes on the fullest device.
    fn estimate(&self, bytes: u64) -> Duration {
        let is_measured = self.costs.iter().any(|&(measured, _)| measured >= bytes / 2);
        let nanos = if is_measured { GUESSED_NANOS.1 } else { GUESSED_NANOS.0 };
        let scaled = |&(measured, cost): &(u64, Duration)| match bytes.checked_sub(measured) {
            Some(more) => cost + Duration::from_nanos(more.saturating_mul(nanos)),
            None => cost.mul_f64(bytes as f64 / measured as f64),
        };
        self.costs.iter().map(scaled).min().expect("there is always one")
    }
}

impl Controller {
    pub(super) fn review_snapshots(&mut self, session: SessionId) {
        // In a pause, copies are made only once they can go where they belong.
        let (is_whole, own) = (self.membership.up == self.workers.len(), self.own(session));
        if own.snapshots.needs_repair && (is_whole || own.pause.is_none()) && self.repair(session) {
            let is_done = is_whole && self.drop_stored(session);
            self.own(session).snapshots.needs_repair = !is_done;
        }
        let own = self.own(session);
        if !own.gate.is_idle() || own.pause.as_ref().is_some_and(|pause| pause.is_draining) {
            return;
        }
        if let Some(round) = own.snapshots.under_way.take_if(|round| round.jobs == 0) {
            self.end_snapshot(session, round);
        }
        let snapshots = &self.recoveries[&session].snapshots;
        if snapshots.has_garbage || (snapshots.is_current() && self.sessions[&session].has_released)
        {
            self.trim(session);
        }
        if self.own(session).snapshots.under_way.is_none() && !self.is_suspending() {
            self.consider_snapshot(session);
        }
    }

    /// Takes a snapshot whatever it costs, unless one is under way or nothing is new.
    pub(super) fn begin_last_snapshot(&mut self, session: SessionId) {
        let snapshots = &self.own(session).snapshots;
        if snapshots.under_way.is_none() && snapshots.new_ops.is_some() {
            let buffers = self.unkept(session);
            let (fullest, _) = self.sizes(&buffers);
            self.begin_snapshot(session, buffers, fullest);
        }
    }

    /// Drops the snapshot and the log. Losses reach the script until another snapshot succeeds.
    pub(super) fn unprotect(&mut self, session: SessionId, reason: String) {
        self.drop_kept(session);
        self.drop_finished(session);
        let (now, interval) = (self.now, self.config.limits.snapshot_interval);
        let snapshots = &mut self.own(session).snapshots;
        let pause = BACK_OFF.0.saturating_mul(1 << snapshots.failures.min(16)).min(BACK_OFF.1);
        (snapshots.under_way, snapshots.taken) = (None, None);
        (snapshots.not_before, snapshots.failures) =
            (now + interval * pause, snapshots.failures + 1);
        snapshots.note_ops(0, now);
        let warning = format!("client {session} is not protected against a lost worker: {reason}");
        if snapshots.obstacle.replace(reason).is_none() {
            self.actions.push_back(Action::Warn(warning));
        }
        self.recovery.must_review = true;
    }

    fn consider_snapshot(&mut self, session: SessionId) {
        let (now, limits, own) = (self.now, self.config.limits, &self.recoveries[&session]);
        let (snapshots, logged) = (&own.snapshots, own.logged_ops());
        let is_full = logged >= limits.logged_ops;
        let Some((new_ops, since)) = snapshots.new_ops else {
            let ended = || {
                let ended = own.log.entries.iter().filter(|entry| !entry.is_open());
                ended.filter(|entry| !self.recovery.counts.awaits(entry.id)).count()
            };
            if is_full && own.pause.is_none() && ended() >= limits.logged_ops * 3 / 4 {
                self.unprotect(
                    session,
                    "its unfinished work needs more ops than the log holds".into(),
                );
            }
            return;
        };
        let is_pressed =
            is_full || (logged >= limits.logged_ops / 2 && new_ops >= limits.logged_ops / 4);
        let is_early = now < snapshots.not_before.max(since + limits.snapshot_interval);
        match (is_early, is_pressed, &snapshots.obstacle) {
            (true, _, Some(_)) => return self.drop_finished(session),
            (true, false, None) => return,
            // It would lack the lost arrays, and yet end the checks on what they are made from.
            (_, _, None) if own.pause.is_some() => return,
            _ => {}
        }
        let buffers = self.unkept(session);
        let (fullest, all) = self.sizes(&buffers);
        let shares = buffers.iter().map(|(id, _)| self.buffers.held(*id).placement.workers.len());
        let own_cost = Duration::from_nanos(shares.sum::<usize>() as u64 * SHARE_NANOS);
        let due = since + (snapshots.estimate(fullest) + own_cost) * COST_RATIO;
        let results = own.kept.values().filter(|kept| kept.is_result).map(|kept| kept.bytes());
        let logged_bytes = own.log.held_bytes + results.sum::<u64>();
        let pays = logged_bytes >= (self.config.recovery.memory / 4).max(4 * all);
        if now < due && !is_pressed && !pays {
            self.own(session).snapshots.not_before = due.min(now + limits.snapshot_interval);
            return;
        }
        self.begin_snapshot(session, buffers, fullest);
    }

    /// Each op's results are kept as soon as it is sent, and so before any launch can overwrite them.
    fn begin_snapshot(&mut self, session: SessionId, buffers: Vec<Selection>, bytes: u64) {
        let mut by_producer = BTreeMap::<_, Vec<_>>::new();
        for buffer in buffers {
            by_producer.entry(self.buffers.producer(buffer.0)).or_default().push(buffer);
        }
        let (began, cut, jobs) = (self.now, self.newest_op(), by_producer.len());
        let (keeping, mirroring) = Default::default();
        let snapshots = &mut self.own(session).snapshots;
        snapshots.new_ops = None;
        snapshots.under_way =
            Some(Round { began, cut, jobs, bytes, keeping, mirroring, is_complete: true });
        for buffers in by_producer.into_values() {
            self.keep(session, buffers, Purpose::Snapshot, None);
        }
        self.recovery.must_review |= jobs == 0;
    }

    fn end_snapshot(&mut self, session: SessionId, round: Round) {
        let (now, snapshots) = (self.now, &mut self.own(session).snapshots);
        snapshots.has_garbage = true;
        if !round.is_complete {
            snapshots.note_ops(0, now);
            // No replay would use what it has kept, and the next try may be minutes away.
            if snapshots.obstacle.is_some() {
                self.drop_kept(session);
            }
            return;
        }
        (snapshots.cut, snapshots.taken) = (round.cut, Some(round.began));
        snapshots.count += 1;
        // A drain or a suspension takes one without waiting for the end of a back-off.
        snapshots.not_before = snapshots.not_before.min(now);
        snapshots.costs.push_front((round.bytes, round.keeping + round.mirroring));
        snapshots.costs.truncate(REMEMBERED_COSTS);
        if snapshots.obstacle.take().is_some() {
            self.actions.push_back(Action::Warn(format!("client {session} is protected again")));
        }
        self.own(session).kept.values_mut().for_each(|kept| kept.is_committed = true);
    }

    /// The shards that the session holds, less those that are kept or will be.
    fn unkept(&self, session: SessionId) -> Vec<Selection> {
        let kept = self.recoveries[&session].kept.values();
        let usable = kept.filter(|kept| self.lost_share(kept).is_none());
        let kept = FxHashSet::<BufferId>::from_iter(usable.filter_map(|kept| kept.buffer));
        let is_kept_anyway = |buffer| {
            let producer = self.buffers.producer(buffer).map(|op| &self.ops.live[&op]);
            producer.is_some_and(|op| {
                !op.is_sent() && matches!(op.kind, Kind::Feature { rerun: Rerun::Never, .. })
            })
        };
        let mut buffers = BTreeMap::new();
        for (buffer, shard) in self.held_parts(session) {
            if kept.contains(&buffer)
                || !self.buffers.is_intact(buffer, shard, self.topology())
                || is_kept_anyway(buffer)
            {
                continue;
            }
            match (buffers.entry(buffer).or_insert(Some(BTreeSet::new())), shard) {
                (Some(shards), Some(shard)) => _ = shards.insert(shard),
                (shards, _) => *shards = None,
            }
        }
        buffers.into_iter().collect()
    }

    /// The most bytes that one device has of these buffers, and the bytes of all.
    fn sizes(&self, buffers: &[Selection]) -> (u64, u64) {
        let mut by_list = FxHashMap::default();
        for (buffer, _) in buffers {
            let form = self.buffers.held(*buffer);
            let list = by_list.entry(std::sync::Arc::as_ptr(&form.placement));
            list.or_insert((&form.placement.devices, 0)).1 += form.spec.bytes() as u64;
        }
        let mut by_device = FxHashMap::<DeviceId, u64>::default();
        for (devices, bytes) in by_list.into_values() {
            devices.iter().for_each(|&device| *by_device.entry(device).or_default() += bytes);
        }
        (by_device.values().copied().max().unwrap_or(0), by_device.values().sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_measured_cost_replaces_the_guess_unless_it_is_far_higher() {
        let after = |seconds: Option<u64>| {
            let (mut snapshots, bytes) = (Snapshots::new(Instant::now()), 1_000_000_000);
            snapshots.costs.extend(seconds.map(|seconds| (bytes, Duration::from_secs(seconds))));
            snapshots.estimate(bytes).as_secs()
        };
        assert_eq!([after(None), after(Some(2)), after(Some(60))], [1, 2, 4]);
    }
}
