//! The faults that put a recovery to the test, and what is known of each lost worker's absence.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use byway_controller::Event;
use byway_protocol::{OpId, SessionId, WorkerId};

use crate::process::{Health, Process};
use crate::scenario::{Defect, HEARTBEAT_INTERVAL};
use crate::world::World;

#[derive(Default)]
pub struct Outages {
    /// How many processes have been lost since the cluster formed.
    pub losses: u32,
    /// Whether a worker has gone other than by a drain or a suspension that had its time.
    pub has_had_loss: bool,
    /// The slots that the controller has been told will stay empty.
    pub abandoned: BTreeSet<WorkerId>,
    /// The slots that have had no worker for as long as a recovery waits.
    pub timed_out: BTreeSet<WorkerId>,
    /// Whether two failure domains have had losses without a complete refill between them.
    pub has_had_double_loss: bool,
    pub has_evicted: bool,
    /// Whether the folder has all snapshots, so that no number of losses destroys one.
    pub is_stored: bool,
    /// The sessions that have had five more losses after the first of a pause.
    pub exhausted: BTreeSet<SessionId>,
    /// For each session, how many losses there had been when it was last said to have recovered.
    pub recovered_from: BTreeMap<SessionId, u32>,
    /// For each session, the losses that its latest pause has had to deal with.
    pause_losses: BTreeMap<SessionId, usize>,
    /// Whether work of a recovery has just been sent that is to be hit by a loss.
    pub is_loss_due: bool,
    /// The unfinished ops that keep or mirror buffers.
    pub snapshot_ops: Vec<OpId>,
    /// The ops that keep, mirror or restore, each with what the loss of its worker is counted as.
    pub own_work: BTreeMap<OpId, &'static str>,
    /// Whether a replay has begun since the last loss.
    pub is_replaying: bool,
    /// Since when each slot has had no worker that is up.
    down_since: BTreeMap<WorkerId, Instant>,
    /// Those of them that have been left in a suspension, and are waited for without a limit.
    suspended: BTreeSet<WorkerId>,
    /// The slots whose supervisors hold the next process back.
    delays: BTreeMap<WorkerId, Delay>,
    /// The domains that have had losses since the last complete refill.
    exposed: BTreeSet<String>,
    /// Whether the workers were all in one domain then, so that each counts as one by itself.
    is_one_domain: bool,
}

/// Why a process has left its slot.
#[derive(Clone, Copy, PartialEq)]
pub enum Departure {
    Lost,
    Stuck,
    /// It had notice, and no session was open.
    Unneeded,
    Drained,
    /// It was drained, perhaps without a wait for its work.
    Overdue,
    Suspended,
}

#[derive(Clone, Copy, PartialEq)]
enum Delay {
    Until(Instant),
    /// Until the scripts have ended, and the controller is left to its timeout.
    Silent,
    /// The same, and the controller is told.
    Declared,
}

impl Outages {
    pub fn is_delayed(&self, slot: WorkerId, now: Instant) -> bool {
        self.delays.get(&slot).is_some_and(|delay| !matches!(delay, Delay::Until(at) if *at <= now))
    }

    pub fn begin_pause(&mut self, session: SessionId) {
        self.pause_losses.insert(session, 0);
        self.add_losses(session, self.down_since.len().max(1));
    }

    pub fn end_delays(&mut self) {
        self.delays.clear();
    }

    pub fn note_joined(&mut self, slot: WorkerId) {
        self.delays.remove(&slot);
    }

    pub fn note_up(&mut self, slot: WorkerId) {
        self.down_since.remove(&slot);
        self.suspended.remove(&slot);
    }

    pub fn is_refilled(&self) -> bool {
        self.down_since.is_empty() && self.snapshot_ops.is_empty()
    }

    fn add_losses(&mut self, session: SessionId, count: usize) {
        let losses = self.pause_losses.get_mut(&session).expect("it has had a pause");
        *losses += count;
        self.exhausted.extend((*losses > 5).then_some(session));
    }
}

impl World {
    pub fn begin_outage(&mut self, lost: &Process, departure: Departure) {
        let (slot, now) = (lost.id.worker, self.server.now);
        self.outages.down_since.entry(slot).or_insert(now);
        self.outages.has_had_loss |=
            !matches!(departure, Departure::Drained | Departure::Suspended);
        if !self.fabric.recovers || !self.membership.is_formed {
            return;
        }
        self.count_loss(lost);
        self.server.model.charge_loss(lost);
        let (outages, fabric) = (&mut self.outages, &mut self.fabric);
        outages.losses += 1;
        self.server.recovering.iter().for_each(|&session| outages.add_losses(session, 1));
        if lost.is_up {
            outages.exposed.insert(match outages.is_one_domain {
                true => slot.to_string(),
                false => lost.registration.failure_domain.clone(),
            });
        }
        // The controller gives up a worker of its own accord only if that destroys no snapshot.
        outages.has_had_double_loss |=
            outages.exposed.len() > 1 && departure == Departure::Lost && !outages.is_stored;
        if departure == Departure::Suspended {
            outages.suspended.insert(slot);
            outages.is_stored = true;
            outages
                .delays
                .insert(slot, Delay::Until(now + fabric.rng.u32(..16) * HEARTBEAT_INTERVAL));
        }
        if !matches!(departure, Departure::Lost | Departure::Stuck) {
            return;
        }
        if fabric.defect == Some(Defect::NeedlessGivingUp) {
            return self.server.handle(Event::NoReplacement(slot));
        }
        if fabric.rng.f64() >= fabric.rates.late_replacement {
            return;
        }
        let delay = match fabric.rng.u8(..5) {
            0 => Delay::Silent,
            1 => Delay::Declared,
            _ => Delay::Until(now + fabric.rng.u32(1..12) * HEARTBEAT_INTERVAL),
        };
        // Only time ends the wait for a worker that is given up in silence.
        let is_brief = self.config.recovery.timeout.is_none_or(|timeout| timeout.as_secs() < 2);
        let is_limited = is_brief && !fabric.folder.exists;
        let delay = if delay == Delay::Silent && !is_limited { Delay::Declared } else { delay };
        outages.delays.insert(slot, delay);
        if delay == Delay::Declared {
            outages.abandoned.insert(slot);
            self.server.handle(Event::NoReplacement(slot));
        }
    }

    /// Notes which outages have outlasted the timeout, after time has passed.
    pub fn review_timeouts(&mut self) {
        let Some(timeout) = self.config.recovery.timeout else { return };
        let down = self
            .outages
            .down_since
            .iter()
            .filter(|(slot, _)| !self.outages.suspended.contains(slot));
        let overdue = down.filter(|(_, since)| self.server.now - **since >= timeout);
        self.outages.timed_out.extend(overdue.map(|(slot, _)| slot));
    }

    /// Notes whether the refill is complete, after a poll.
    pub fn review_refill(&mut self) {
        let (outages, controller) = (&mut self.outages, &self.server.controller);
        outages.snapshot_ops.retain(|&op| controller.is_for_snapshot(op));
        if outages.is_refilled() {
            outages.exposed.clear();
            let mut domains = self.slots.iter().flatten().map(|p| &p.registration.failure_domain);
            let first = domains.next();
            outages.is_one_domain = domains.all(|domain| Some(domain) == first);
        }
    }

    /// Whether a replacement or the controller's timeout is still to come.
    pub fn waits_for_outage(&self) -> bool {
        let (now, timeout) = (self.server.now, self.config.recovery.timeout.unwrap_or_default());
        self.outages.delays.iter().any(|(slot, delay)| match delay {
            Delay::Until(at) => now < *at,
            Delay::Silent => {
                now < self.outages.down_since[slot] + timeout + self.config.limits.snapshot_interval
            }
            Delay::Declared => false,
        })
    }

    /// Crashes all the workers in the failure domain of this one.
    pub fn crash_domain(&mut self, slot: WorkerId) {
        let Some(process) = &self.slots[slot.index()] else { return };
        let (domain, mut crashed) = (process.registration.failure_domain.clone(), 0);
        for process in self.slots.iter_mut().flatten() {
            if process.registration.failure_domain == domain && process.health == Health::Running {
                process.crash(&mut self.fabric);
                crashed += 1;
            }
        }
        if crashed > 1 && !self.outages.is_one_domain {
            self.fabric.counters.count("loss: whole domain");
        }
    }

    pub fn evict(&mut self, slot: WorkerId) {
        let Some(process) = &mut self.slots[slot.index()] else { return };
        if process.work(|worker| worker.shares.evict(&worker.table.uplink)) {
            self.fabric.counters.count("recovery: shares evicted");
            self.outages.has_evicted = true;
        }
    }

    fn count_loss(&mut self, lost: &Process) {
        let (outages, counters) = (&mut self.outages, &mut self.fabric.counters);
        match (outages.snapshot_ops.is_empty(), outages.exposed.is_empty()) {
            (true, _) => {}
            (false, true) => counters.count("loss: during a snapshot"),
            (false, false) => counters.count("loss: during a refill"),
        }
        if outages.down_since.len() > 1 {
            counters.count("loss: while another worker is down");
        }
        let unanswered = lost.unanswered.iter().filter_map(|op| outages.own_work.get(op));
        BTreeSet::from_iter(unanswered).into_iter().for_each(|situation| counters.count(situation));
        if std::mem::take(&mut outages.is_replaying) && !self.server.recovering.is_empty() {
            counters.count("loss: during a replay");
        }
    }
}
