//! Makes a session's lost arrays again, so that its script sees a pause and no error.
//!
//! Each session has a *log* of its ops (`log`, `logging`), and some *kept* buffers, whose values the
//! workers hold in host memory and mirror to each other (`keep`, `mirror`). A *snapshot* keeps all
//! that the session holds, after which the log is trimmed to what is still needed (`snapshot`,
//! `trim`).
//!
//! A loss fails ops as it does without recovery, but their errors are *withheld* (`pause`). Once the
//! workers are back, `lineage` works out which logged ops must run again, and `replay` submits them
//! as ordinary ops with new buffers. What the script has seen is compared on the way (`checks`), and
//! its callbacks are answered from the log (`calls`). What programs count, they count once
//! (`counts`). Whatever cannot be made again gets the withheld error, with the reason.
//!
//! When workers leave and no others are at hand, the snapshots go to a folder (`storage`), and the
//! sessions wait without a limit (`suspension`).

mod calls;
mod checks;
mod counts;
mod handover;
mod keep;
mod lineage;
mod log;
mod logging;
mod mirror;
mod pause;
mod replay;
mod shares;
mod snapshot;
mod storage;
mod stuck;
mod suspension;
mod trim;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use byway_protocol::{
    Code, Error, KeptId, OpId, Protection, RecoveryStatus, SessionId, Shards, WorkerId, launch_id,
};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::calls::{CallRecord, Recall};
pub use self::counts::Collection;
pub use self::keep::JobStep;
pub use self::log::Outcome;
use self::log::{Entry, Log};
pub use self::stuck::Replacement;
pub use self::suspension::Progress;
use crate::ops::{Kind, Op, Stage};
use crate::waits::WaitId;
use crate::{Action, Controller, Limits, RecoveryMode, Timer};

/// How often snapshots and timeouts are looked at, as a part of the least time between snapshots.
const TICKS_PER_INTERVAL: u32 = 4;

/// One session's means of recovery.
pub struct Recovery {
    log: Log,
    kept: BTreeMap<KeptId, keep::Kept>,
    /// By the op that each began with.
    jobs: BTreeMap<OpId, keep::Job>,
    snapshots: snapshot::Snapshots,
    pause: Option<pause::Pause>,
    gate: checks::Gate,
    /// The waits for the next replay, each with the lost shards that it holds.
    parked: Vec<(WaitId, Option<Shards>)>,
    /// The incarnation of each worker on which the user's code may have left state.
    stateful: FxHashMap<WorkerId, u64>,
    history: History,
    /// Whether the session recovers only for the sake of a drain.
    is_lent: bool,
}

struct History {
    opened: Instant,
    recoveries: u64,
    lost: Duration,
    last_pause_ended: Option<Instant>,
    /// The number of the newest loss that it is known not to have recovered from.
    reported_loss: Option<u64>,
    /// The number of the newest loss when it last recovered.
    recovered_loss: Option<u64>,
    /// Whether a loader has stuck since one last gave a batch.
    has_stuck_loader: bool,
}

/// What all sessions' recoveries share.
pub struct Shared {
    /// Whether anything has happened that may let a snapshot or a recovery go on.
    pub must_review: bool,
    slots: Vec<SlotHistory>,
    /// What the server holds for all sessions.
    held_bytes: u64,
    /// The launches with callbacks that are under way, by their launch ids.
    calling: FxHashMap<i32, OpId>,
    /// The ops whose end a replay waits for.
    awaited: FxHashSet<OpId>,
    counts: counts::Counts,
    last_kept: u64,
    /// How many workers have been lost so far.
    losses: u64,
    is_ticking: bool,
    storage: storage::Storage,
    suspension: suspension::Suspension,
}

#[derive(Default, Clone)]
struct SlotHistory {
    outage: Option<Outage>,
    /// Rises whenever the shares on it are gone.
    generation: u64,
}

/// The time from a worker's loss until another is up in its slot.
#[derive(Clone)]
struct Outage {
    noticed: Instant,
    /// When the worker was last known to be well.
    began: Instant,
    cause: String,
    is_final: bool,
    /// Whether the worker was let go after a notice.
    is_planned: bool,
}

impl Shared {
    pub fn new(workers: u32) -> Self {
        Self {
            must_review: false,
            slots: vec![SlotHistory::default(); workers as usize],
            held_bytes: 0,
            calling: FxHashMap::default(),
            awaited: FxHashSet::default(),
            counts: counts::Counts::default(),
            last_kept: 0,
            losses: 0,
            is_ticking: false,
            storage: Default::default(),
            suspension: Default::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held_bytes == 0 && self.calling.is_empty() && self.awaited.is_empty()
    }

    /// A replacement that is lost before it is up belongs to its predecessor's outage.
    pub fn worker_down(
        &mut self,
        worker: WorkerId,
        now: Instant,
        silence: Duration,
        cause: &str,
        is_planned: bool,
    ) {
        let slot = &mut self.slots[worker.index()];
        let began = now.checked_sub(silence).unwrap_or(now);
        slot.outage
            .get_or_insert(Outage {
                noticed: now,
                began,
                cause: cause.into(),
                is_final: false,
                is_planned,
            })
            .is_planned &= is_planned;
        slot.generation += 1;
        self.losses += 1;
        self.must_review = true;
    }

    pub fn worker_up(&mut self, worker: WorkerId) {
        self.slots[worker.index()].outage = None;
        self.must_review = true;
    }

    pub fn note_finished(&mut self, id: OpId, op: &Op) {
        if let (Stage::Sent { position: position @ 1.., .. }, false) =
            (&op.stage, self.calling.is_empty())
        {
            self.calling.remove(&launch_id(*position));
        }
        self.must_review |= !self.awaited.is_empty() && self.awaited.remove(&id);
    }
}

impl Recovery {
    pub fn entry_mut(&mut self, id: OpId) -> Option<&mut Entry> {
        self.log.find_mut(id)
    }

    /// Has a wait go on after the next replay. The caller holds the shards for it.
    pub fn park(&mut self, wait: WaitId, shards: Option<Shards>) {
        self.parked.push((wait, shards));
    }

    pub fn logged_ops(&self) -> usize {
        self.log.entries.len()
    }

    /// Whether the session must make no more ops, or its thread with this execution stream none.
    pub fn holds_back(&self, limits: &Limits, stream: Option<u64>) -> bool {
        self.logged_ops() >= limits.logged_ops
            || self.pause.as_ref().is_some_and(|pause| pause.holds_back(limits, stream))
    }

    /// How many of the ops up to this one wait for a replay.
    pub fn withheld_through(&self, last: OpId) -> usize {
        let entries = self.log.entries.iter().filter(|_| self.pause.is_some());
        entries.filter(|entry| entry.id <= last && entry.is_withheld()).count()
    }

    /// The end of its last pause, which is `now` for one that goes on.
    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.pause.as_ref().map(|_| now).or(self.history.last_pause_ended)
    }
}

impl Controller {
    /// How well a session is protected, and what losses have cost it.
    pub fn recovery_status(&self, session: SessionId) -> RecoveryStatus {
        let Some(own) = self.recoveries.get(&session) else {
            let unprotected_because = Some("recovery is off".into());
            return RecoveryStatus { unprotected_because, goodput: 1.0, ..Default::default() };
        };
        let ongoing = own.pause.as_ref().map_or(Duration::ZERO, |pause| self.now - pause.began);
        let (lost, all) = (own.history.lost + ongoing, self.now - own.history.opened);
        let unprotected_because = match self.config.recovery.timeout {
            Some(_) => own.snapshots.obstacle.clone(),
            None => Some(pause::NEVER_REPLACED.into()),
        };
        RecoveryStatus {
            protection: match (&unprotected_because, self.failure_domains().len()) {
                (Some(_), _) => Protection::None,
                (None, ..=1) => Protection::Worker,
                (None, _) => Protection::Domain,
            },
            unprotected_because,
            is_recovering: own.pause.is_some(),
            is_suspended: own.pause.is_some() && self.recovery.suspension.since.is_some(),
            snapshots: own.snapshots.count,
            snapshot_age_seconds: own.snapshots.taken.map(|at| (self.now - at).as_secs_f64()),
            snapshot_bytes: own.kept.values().map(keep::Kept::bytes).sum(),
            logged_ops: own.logged_ops(),
            logged_bytes: own.log.held_bytes,
            recoveries: own.history.recoveries,
            lost_seconds: lost.as_secs_f64(),
            goodput: if lost.is_zero() { 1.0 } else { 1.0 - lost.div_duration_f64(all) },
        }
    }

    /// Whether a session still has a use for the shares of this kept buffer.
    pub fn is_kept(&self, session: SessionId, id: KeptId) -> bool {
        self.recoveries.get(&session).is_some_and(|own| own.kept.contains_key(&id))
    }

    /// Whether an unfinished op keeps or mirrors buffers, and so is none of a script's.
    pub fn is_for_snapshot(&self, op: OpId) -> bool {
        self.ops.live.get(&op).is_some_and(|op| op.kind.is_for_snapshot())
    }

    /// The id under which the caller knows an unfinished op, which may be running again.
    pub fn first_attempt(&self, op: OpId) -> OpId {
        self.ops.live.get(&op).and_then(|op| op.entry).unwrap_or(op)
    }

    pub(crate) fn latest_attempt(&self, session: SessionId, op: OpId) -> OpId {
        self.recoveries.get(&session).and_then(|own| own.log.find(op)).map_or(op, |entry| entry.op)
    }

    pub(crate) fn entry_of(&self, op: &Op) -> Option<&Entry> {
        self.recoveries.get(&op.session)?.log.find(op.entry?)
    }

    pub(crate) fn start_recovery(&mut self, session: SessionId) {
        if self.config.recovery.mode == RecoveryMode::Off {
            return;
        }
        let (log, kept, jobs, pause, gate, parked, stateful, is_lent) = Default::default();
        let snapshots = snapshot::Snapshots::new(self.now);
        let history = History {
            opened: self.now,
            recoveries: 0,
            lost: Duration::ZERO,
            last_pause_ended: None,
            reported_loss: None,
            recovered_loss: None,
            has_stuck_loader: false,
        };
        let own = Recovery {
            log,
            kept,
            jobs,
            snapshots,
            pause,
            gate,
            parked,
            stateful,
            history,
            is_lent,
        };
        self.recoveries.insert(session, own);
        if !self.recovery.is_ticking {
            self.tick_recovery();
        }
    }

    /// Drops a session's log and snapshot, and ends whatever waits for a replay with `error`.
    pub(crate) fn end_recovery(&mut self, session: SessionId, error: &Error) {
        if !self.recoveries.contains_key(&session) {
            return;
        }
        self.drop_kept(session);
        self.end_recounts(session);
        let own = self.recoveries.remove(&session).expect("it was looked for");
        own.gate.into_ops().for_each(|op| self.unblock(op));
        for (wait, shards) in own.parked {
            shards.iter().for_each(|shards| self.buffers.release(shards));
            self.waits.advance(wait, Some(error));
        }
        let mut entries = own.log.entries;
        for entry in &mut entries {
            self.fail_withheld(session, entry, error);
        }
        self.release_entries(session, entries);
        self.actions.extend(own.pause.map(|_| Action::Recovering(session, false)));
        self.parked.may_move = true;
    }

    pub(crate) fn disable_recovery(&mut self, session: SessionId) {
        if self.recoveries.get(&session).is_some_and(|own| own.is_lent) {
            return;
        }
        let reason = pause::OPTED_OUT;
        self.give_up(session, reason);
        let error = pause::given_up(&Error::new(Code::DataLoss, "a worker was lost"), reason);
        // Without the log, what is left of a replay would lack its uploads and repeat its effects.
        self.replayed_ops(session).into_iter().for_each(|id| self.fail(id, error.clone()));
        self.end_recovery(session, &error);
    }

    /// The unfinished ops that a replay has submitted, oldest first.
    fn replayed_ops(&self, session: SessionId) -> Vec<OpId> {
        let own = self.ops.live.iter().filter(|(_, op)| op.session == session);
        let replayed = own.filter(|(id, op)| match op.entry {
            Some(first) => first != **id,
            None => matches!(op.kind, Kind::Restore),
        });
        let mut replayed = Vec::from_iter(replayed.map(|(&id, _)| id));
        replayed.sort_unstable();
        replayed
    }

    pub(crate) fn tick_recovery(&mut self) {
        self.recovery.is_ticking = !self.recoveries.is_empty();
        if self.recovery.is_ticking {
            let next = self.now + self.config.limits.snapshot_interval / TICKS_PER_INTERVAL;
            self.timers.insert((next, Timer::Recovery));
            self.recovery.must_review = true;
        }
    }

    pub(crate) fn review_recoveries(&mut self) {
        if std::mem::take(&mut self.recovery.must_review) {
            self.review_suspension();
            for session in Vec::from_iter(self.recoveries.keys().copied()) {
                self.review_checks(session);
                self.review_pause(session);
                self.review_snapshots(session);
                self.review_storing(session);
            }
        }
    }

    fn own(&mut self, session: SessionId) -> &mut Recovery {
        self.recoveries.get_mut(&session).expect("the session recovers")
    }
}
