//! Gives workers notice, and checks who is let go and which scripts are told of a preemption.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use byway_controller::{Event, Incarnation, RecoveryMode, Rerun, Response};
use byway_protocol::{Code, Error, OpId, Report, Result, SessionId, WorkerId};

use crate::outages::Departure;
use crate::process::{Health, Process};
use crate::scenario::{Defect, HEARTBEAT_INTERVAL};
use crate::server::Waiter;
use crate::world::World;

/// The controller decides nothing until no notice has come for this long.
const SETTLING: Duration = Duration::from_millis(200);

const MOST_EVENTS: u32 = 8;

#[derive(Default)]
pub struct Notices {
    /// Whether the workers have supervisors, which start successors.
    pub is_supervised: bool,
    /// Whether the whole job has notice.
    is_preempted: bool,
    /// When the controller last heard of one.
    newest: Option<Instant>,
    /// When each session was last told of a preemption.
    told: BTreeMap<SessionId, Instant>,
    /// The sessions that have just been told, for a reason that is still to come.
    unexplained: BTreeSet<SessionId>,
    has_failed_to_suspend: bool,
    /// When a drain last had the right not to wait for the work.
    overdue_at: Option<Instant>,
    /// The newest op when a worker was last let go. Those up to it have not waited for a successor.
    pub last_op: OpId,
    /// Whether a worker has been let go in the present poll.
    pub is_releasing: bool,
    events: u32,
}

/// What one process knows of its end.
#[derive(Default)]
pub struct Notice {
    /// Since when the controller has known.
    pub since: Option<Instant>,
    /// The end of its grace period, if that is short.
    pub ends: Option<Instant>,
    /// Since when its supervisor has been asked for a successor.
    asked: Option<Instant>,
    has_no_successor: bool,
}

impl World {
    /// One random event of a cluster on spot machines.
    pub fn preempt(&mut self) {
        if self.notices.events == MOST_EVENTS {
            return;
        }
        self.notices.events += 1;
        self.poll();
        let (rng, all) = (&mut self.fabric.rng, (0..self.config.workers).map(WorkerId));
        let slot = WorkerId(rng.u32(..self.config.workers));
        match rng.u8(..40) {
            0..11 => self.signal(slot),
            11..16 => self.ask_for_drain(slot),
            16..24 => all.for_each(|slot| self.signal(slot)),
            24..35 => self.start_for(slot, true),
            35..39 => self.break_spare(),
            _ => {
                self.notices.is_preempted = true;
                self.server.handle(Event::Preempted);
                all.for_each(|slot| self.signal(slot));
            }
        }
    }

    pub fn note_notice(&mut self, slot: WorkerId) {
        let process = self.slots[slot.index()].as_mut().expect("it is in its slot");
        process.notice.since.get_or_insert(self.server.now);
        self.notices.newest = Some(self.server.now);
    }

    /// A worker with notice stays only for a script that has been told, or until the job ends.
    pub fn waits_for_notice(&self) -> bool {
        let (notices, open) = (&self.notices, || self.clients.iter().filter(|c| c.is_open));
        let is_settling = notices.newest.is_some_and(|at| self.server.now <= at + 2 * SETTLING);
        let is_held = open().any(|client| client.is_paused);
        let has_asked = self.server.waiters.values().any(|w| matches!(w, Waiter::Drain(_)));
        self.processes().any(|Process { notice, .. }| {
            let Some(since) = notice.since else { return false };
            let stays = open().any(|c| notices.told.get(&c.session).is_some_and(|&at| at >= since))
                || (notices.is_preempted && (notices.is_supervised || open().next().is_some()));
            !stays || is_settling || is_held || has_asked || notice.ends.is_some()
        })
    }

    pub fn ask_for_successor(&mut self, pid: u32) {
        let process = self.slots.iter_mut().flatten().find(|p| p.registration.pid == pid);
        let notice = &mut process.expect("a successor for no worker").notice;
        assert!(notice.since.is_some() && self.notices.is_supervised, "a successor without need");
        assert!(notice.asked.replace(self.server.now).is_none(), "two successors");
    }

    /// A supervisor keeps a successor waiting once it has been asked, or says that it cannot.
    pub fn supply_successor(&mut self, slot: WorkerId) -> bool {
        let Some(Process { notice, registration, .. }) = &mut self.slots[slot.index()] else {
            return false;
        };
        let is_there = self.spares.values().any(|spare| spare.registration.slot == Some(slot));
        if notice.asked.is_none() || notice.has_no_successor || is_there {
            return false;
        }
        let is_false = self.fabric.defect == Some(Defect::NeedlessPreemption);
        notice.has_no_successor = !is_false && self.fabric.rng.u8(..5) == 0;
        if notice.has_no_successor || is_false {
            let (host, pid, supervisor) =
                (registration.host.clone(), registration.pid, registration.supervisor);
            self.server.handle(Event::NoSuccessor(byway_controller::Process {
                host,
                pid,
                supervisor,
            }));
            self.poll();
        } else {
            self.start_successor(slot);
        }
        true
    }

    /// Takes a worker that the controller has let go.
    pub fn release(&mut self, slot: WorkerId, error: Error) {
        let (now, timeout) = (self.server.now, self.config.recovery.timeout);
        let oldest = self.processes().filter_map(|process| process.notice.since).min();
        if oldest.zip(timeout).is_some_and(|(since, timeout)| now - since >= timeout) {
            self.notices.overdue_at = Some(now);
        }
        // A session that is in a pause already takes no last snapshot.
        let is_first = !std::mem::replace(&mut self.notices.is_releasing, true);
        self.outages.has_had_loss |= is_first && !self.server.recovering.is_empty();
        self.notices.last_op = self.server.controller.newest_op();
        let process = self.slots[slot.index()].take().expect("an empty slot was released");
        assert!(process.notice.since.is_some(), "a worker without notice was let go");
        let is_needed = self.clients.iter().any(|client| client.is_open);
        let may_go = self.fabric.recovers && !self.notices.is_preempted;
        assert!(may_go || !is_needed, "a worker was let go that a script needs");
        let (departure, situation) = if !is_needed {
            (Departure::Unneeded, "notice: worker left an idle cluster")
        } else if !error.message.contains("it was drained") {
            assert!(self.fabric.folder.exists, "a suspension without a folder");
            self.outages.has_had_loss |= self.notices.overdue_at == Some(now);
            (Departure::Suspended, "notice: worker left after a suspension")
        } else if self.notices.overdue_at == Some(now) {
            (Departure::Overdue, "notice: worker drained after the timeout")
        } else {
            let is_open = |session| self.clients.iter().any(|c| c.session == session && c.is_open);
            let cut = process.unanswered.iter().find(|&&op| is_open(self.server.model.session(op)));
            assert!(cut.is_none(), "a drain has cut op {cut:?}");
            (Departure::Drained, "notice: worker drained")
        };
        self.fabric.counters.count(situation);
        if is_needed && self.clients.iter().any(|client| client.is_open && client.has_opted_out) {
            self.fabric.counters.count("notice: moved a script that has recovery off");
        }
        self.end_process(process, error, departure);
    }

    pub fn answer_drain(&mut self, old: Option<Incarnation>, result: Result<Response>) {
        let present = old.and_then(|old| self.slots[old.worker.index()].as_ref());
        match result {
            Ok(Response::Moved(to)) => {
                let is_new =
                    |p: &Process| Some(p.id) != old && p.is_up && p.registration.pid == to.pid;
                assert!(present.is_some_and(is_new), "a drain has named a wrong successor");
                self.fabric.counters.count("notice: drain request answered");
            }
            Ok(response) => {
                let has_left = old.is_some() && present.is_none_or(|p| Some(p.id) != old);
                assert!(response == Response::Done && has_left, "a drain has ended too early");
            }
            Err(error) => assert!(matches!(error.code, Code::FailedPrecondition | Code::DataLoss)),
        }
    }

    pub fn tell(&mut self, session: SessionId) {
        self.notices.told.insert(session, self.server.now);
        match self.notices.is_preempted {
            true => self.fabric.counters.count("told: whole job"),
            false => _ = self.notices.unexplained.insert(session),
        }
    }

    pub fn check_explained(&self) {
        assert!(self.notices.unexplained.is_empty(), "a preemption without a reason");
    }

    /// Checks a warning about notices and suspensions. Returns whether it is one.
    pub fn check_notice_warning(&mut self, message: &str) -> bool {
        if let Some((worker, why)) = message.split_once(" has notice and cannot be moved: ") {
            let slot = WorkerId(worker.strip_prefix("worker ").unwrap().parse().unwrap());
            for session in std::mem::take(&mut self.notices.unexplained) {
                let excuse = self.excuse_for_telling(session, slot, why);
                let Some(excuse) = excuse else {
                    panic!("a preemption without an excuse: {message}")
                };
                self.fabric.counters.count(excuse);
            }
        } else if let Some((_, why)) = message.split_once("cannot be suspended to --snapshot-dir: ")
        {
            let is_true = self.fabric.folder.has_failed_write || self.may_be_unprotected(why);
            assert!(is_true, "no suspension without an excuse: {why}");
            self.notices.has_failed_to_suspend = true;
            self.fabric.counters.count("folder: could not be written");
        } else if message.contains("the scripts cannot resume") {
            assert!(self.fabric.folder.has_failed_read, "a false warning: {message}");
            self.fabric.counters.count("folder: could not be read");
        } else if message.contains("the cluster is suspended") {
            self.break_folder(true);
        } else {
            return false;
        }
        true
    }

    /// Now and then, the folder is full, is not seen by a worker, or has a damaged file.
    fn break_folder(&mut self, is_written: bool) {
        let (fabric, now) = (&mut self.fabric, self.server.now);
        let (rng, folder) = (&mut fabric.rng, &mut fabric.folder);
        if rng.f64() < fabric.rates.storage_fault / if is_written { 1. } else { 5. } {
            match rng.u8(u8::from(is_written)..3) {
                0 => folder.room = Some(rng.usize(..8)),
                1 => {
                    let worker = WorkerId(rng.u32(..self.config.workers));
                    folder.unseen.insert(worker, now + rng.u32(..70) * HEARTBEAT_INTERVAL);
                }
                _ => folder.damage(rng),
            }
        }
    }

    fn excuse_for_telling(
        &self,
        session: SessionId,
        slot: WorkerId,
        why: &str,
    ) -> Option<&'static str> {
        let (recovery, now) = (self.config.recovery, self.server.now);
        let notice = &self.slots[slot.index()].as_ref()?.notice;
        let is_overdue = |since| recovery.timeout.is_some_and(|timeout| now - since >= timeout);
        let (is_late, is_off) =
            (is_overdue(notice.since?), !self.fabric.recovers || recovery.timeout.is_none());
        let client = self.clients.iter().find(|client| client.session == session)?;
        let leaving = || self.processes().filter(|process| process.notice.since.is_some());
        if why.contains("no spare can take its slot") {
            let is_coming = self.notices.is_supervised
                && recovery.timeout.is_some()
                && !notice.has_no_successor
                && !notice.asked.is_some_and(is_overdue);
            let can_suspend = self.fabric.folder.exists
                && !is_off
                && !self.notices.has_failed_to_suspend
                && self.clients.iter().any(|client| client.is_open && !client.has_opted_out);
            // Each of the others may have claimed one.
            let has_spare = self.spares_for(slot) >= leaving().count();
            return (!is_coming && !can_suspend && !has_spare).then_some("told: no successor");
        }
        // The warning gives the reason of only one script.
        let is_named = why.contains(&format!("client {session} "));
        let is_suspension = why.contains("suspend");
        let has_state = self.server.model.records.iter().any(|record| {
            let is_there = |p: &Process| {
                record.workers.contains(&p.id.worker) && (is_suspension || p.id.worker == slot)
            };
            record.session == session
                && record.traits.rerun == Some(Rerun::Never)
                && leaving().any(is_there)
        });
        let excuses = [
            (is_off, "told: no recovery"),
            (self.is_unprotected(session), "told: unprotected"),
            (has_state && recovery.mode == RecoveryMode::Exact, "told: colocated state"),
            (client.has_opted_out && is_suspension, "told: recovery disabled"),
            // A drain that is called off for one script is not tried again for those that need a snapshot.
            (
                client.has_opted_out && (is_late || self.notices.told.len() > 1),
                "told: recovery disabled",
            ),
            (is_late && (why.contains("the only copy") || !is_named), "told: only copy"),
        ];
        excuses.iter().find(|excuse| excuse.0).map(|excuse| excuse.1)
    }

    /// SIGTERM.
    fn signal(&mut self, slot: WorkerId) {
        self.break_folder(false);
        let is_able = |p: &&mut Process| p.health == Health::Running && p.worker.is_some();
        let Some(process) = self.slots[slot.index()].as_mut().filter(is_able) else { return };
        process.report(Report::Notice);
        if self.fabric.rng.f64() < self.fabric.rates.short_grace {
            let grace = self.fabric.rng.u32(..16) * HEARTBEAT_INTERVAL;
            process.notice.ends.get_or_insert(self.server.now + grace);
        }
    }

    fn ask_for_drain(&mut self, slot: WorkerId) {
        let up = self.slots[slot.index()].as_ref().filter(|process| process.is_up);
        let (id, old) = (self.server.next_id(), up.map(|process| process.id));
        old.iter().for_each(|_| self.note_notice(slot));
        self.server.waiters.insert(id, Waiter::Drain(old));
        self.server.handle(Event::Drain(id, slot));
    }
}
