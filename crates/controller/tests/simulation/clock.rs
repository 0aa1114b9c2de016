//! The simulated time, and the rule that the controller's heartbeats must keep.
//!
//! The controller counts heartbeats, and this module measures time. At each tenth of the timeout,
//! exactly those workers must be lost that have been silent for more than the timeout. A leader's
//! report ends the silence of a member, unless that owes an answer to a heartbeat.

use std::time::{Duration, Instant};

use byway_controller::{Event, team_members};
use byway_protocol::{Members, Report, WorkerId};

use crate::client::Client;
use crate::fabric::Fabric;
use crate::process::{Health, Process};
use crate::scenario::{HEARTBEAT_INTERVAL, HEARTBEAT_TIMEOUT};
use crate::world::World;

/// Time stands still while a running worker owes this many answers, so it is never silent for long.
const MOST_UNANSWERED: u32 = 3;

/// What the server has heard from one process.
pub struct Heartbeats {
    pub last_heard: Instant,
    pub unanswered: u32,
    /// Whether it has been sent a heartbeat since its last report.
    is_asked: bool,
}

impl Heartbeats {
    pub fn new(now: Instant) -> Self {
        Self { last_heard: now, unanswered: 0, is_asked: false }
    }

    pub fn note_heartbeat(&mut self) {
        (self.unanswered, self.is_asked) = (self.unanswered + 1, true);
    }

    pub fn note_report(&mut self, report: &Report, fabric: &mut Fabric) {
        let silence = fabric.now - std::mem::replace(&mut self.last_heard, fabric.now);
        if self.unanswered > 0 && silence > HEARTBEAT_TIMEOUT - HEARTBEAT_INTERVAL {
            fabric.counters.count("heartbeat: worker answered just in time");
        }
        self.is_asked = false;
        self.unanswered -= u32::from(matches!(report, Report::Response(..)));
    }
}

impl World {
    pub fn note_gathered(&mut self, leader: WorkerId, members: Members) {
        for member in team_members(leader, members) {
            let process = self.slots[member.index()].as_mut();
            if let Some(process) = process.filter(|it| it.is_up && !it.heartbeats.is_asked) {
                process.heartbeats.last_heard = self.fabric.now;
            }
        }
    }

    /// Whether a fault is under way that only time can end.
    pub fn waits_for_time(&self) -> bool {
        self.waits_for_outage()
            || self.waits_for_notice()
            || self.waits_for_counts()
            || self.spares.values().any(|spare| spare.health != Health::Running)
            || self.waits_for_folder()
            || self.clients.iter().any(|client| self.waits_for_trim(client))
            || self.calls.oldest().is_some()
            || self.processes().any(|process| {
                let is_stalled = process
                    .worker
                    .as_ref()
                    .is_some_and(|w| w.launcher.is_stalled() || w.tasks.is_hung());
                is_stalled || process.health != Health::Running
            })
    }

    /// Lets time pass, up to the next timer at most. Returns whether it could.
    pub fn tick(&mut self) -> bool {
        self.poll();
        let is_behind = |process: &Process| {
            let Heartbeats { last_heard, unanswered, .. } = process.heartbeats;
            let is_slow = process.is_called
                && self.server.now - last_heard >= MOST_UNANSWERED * HEARTBEAT_INTERVAL;
            process.health == Health::Running && (unanswered >= MOST_UNANSWERED || is_slow)
        };
        if self.processes().any(is_behind) {
            return false;
        }
        let timer = self.server.controller.next_timer();
        let mut now = timer.min(self.next_beat);
        if self.fabric.rng.u8(..3) == 0 {
            now -= (now - self.server.now) / 2;
        }
        (self.server.now, self.fabric.now) = (now, now);
        self.review_timeouts();
        let is_late = |since| now - since >= self.config.client_timeout;
        self.server.has_waited_for_callback |= self.calls.oldest().is_some_and(is_late);
        let is_beat = now == self.next_beat;
        let mut silent = Vec::new();
        if is_beat {
            self.next_beat += HEARTBEAT_INTERVAL;
            self.hear_spares();
            self.poll();
            // A spare that has just been given a slot came before this beat, which counts against it.
            for process in self.slots.iter_mut().flatten() {
                let heard = &mut process.heartbeats.last_heard;
                *heard = (*heard).min(now - Duration::from_nanos(1));
            }
            silent = self.silent_workers();
            self.allow_deadlines();
        }
        self.expect_losses(silent, Event::Timer);
        if is_beat {
            self.check_deadlines();
            self.check_spares();
        }
        true
    }

    fn waits_for_folder(&self) -> bool {
        // The files stay for as long as a worker has notice.
        let has_notice = self.processes().any(|process| process.notice.since.is_some());
        let folder = &self.fabric.folder;
        folder.has_failed_read
            && !folder.files.is_empty()
            && !(has_notice && self.server.recovering.is_empty())
    }

    /// A log whose entries end after it has filled is looked at again on a timer.
    fn waits_for_trim(&self, client: &Client) -> bool {
        let logged = || self.server.controller.recovery_status(client.session).logged_ops;
        client.is_paused && logged() >= self.config.limits.logged_ops
    }

    fn silent_workers(&mut self) -> Vec<WorkerId> {
        let mut silent = Vec::new();
        for process in self.slots.iter().flatten().filter(|p| p.is_up || p.is_called) {
            if self.server.now - process.heartbeats.last_heard > HEARTBEAT_TIMEOUT {
                let worker = process.id.worker;
                let is_running = process.health == Health::Running;
                assert!(!is_running, "no heartbeat: worker {worker} would have answered one");
                self.fabric.counters.count("heartbeat: worker lost");
                silent.push(worker);
            }
        }
        silent
    }
}
