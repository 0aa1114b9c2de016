//! Every decision of the controller, as a state machine without I/O or clock.
//!
//! [`Controller::handle`] takes an [`Event`] and the time, and [`Controller::poll`] gives back the
//! [`Action`]s that follow. Both are plain data. No other method changes what the controller will
//! do. Nothing is sent to a worker before a poll, so a caller that hands over many events first gets
//! larger batches and more buffers reused in place.
//!
//! Invariants:
//! 1. An op is sent to its workers only after every op that it waits for there has been sent, so
//!    the workers cannot deadlock.
//! 2. Launches reach all workers in one global order.
//! 3. The unfinished collective launches on a worker all span the same set of workers and belong to
//!    one session, so aborting that worker's collectives harms no other group and no other session.
//! 4. Every op ends in success or an error, and an error reaches all that depends on it.
//! 5. Every request gets exactly one response.
//! 6. No session is shown the error of a loss while `recovery` may yet undo it.

mod action;
mod addresses;
mod arrays;
mod back_pressure;
mod buffers;
mod callbacks;
mod code;
mod config;
mod deadlines;
mod drains;
mod effects;
mod event;
mod executables;
mod failure;
mod fan_out;
mod handles;
mod interrupt;
mod liveness;
mod membership;
mod memory;
mod notices;
mod numbering;
mod ops;
mod parked;
mod placement;
mod plans;
mod recovery;
mod reports;
mod schedule;
mod sessions;
mod spares;
mod stalls;
mod submit;
mod transfer;
mod waits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use byway_protocol::{Command, Epoch, EventKind, ProgramId, Result, SessionId, Topology};
use rustc_hash::FxHashMap;

pub use action::{Action, Feed, MembershipChange, NewHandles, Response};
pub use arrays::Array;
pub use back_pressure::MIN_LAUNCHES_AHEAD;
pub use code::{CodeDelivery, LEAST_RELAYED_BYTES};
pub use config::{Config, Limits, RecoveryConfig, RecoveryMode};
pub use deadlines::WorkerGroups;
pub use effects::Effect;
pub use event::{Event, Executable, Request, RequestId};
pub use fan_out::{LARGEST_TEAM, TeamDelivery, team_members};
pub use membership::{Incarnation, Process, Slot};
pub use ops::Activity;
pub use placement::WorkerSet;
pub use plans::{Bodies, FeatureTask, Plan, Rerun, Value};
pub use recovery::Collection;
pub use sessions::SessionSize;
pub use stalls::Straggler;

use crate::waits::AfterWait;

/// Knows where every shard is, orders all work, and decides what has failed.
pub struct Controller {
    config: Config,
    /// The time of the newest event.
    now: Instant,
    timers: BTreeSet<(Instant, Timer)>,
    membership: membership::Membership,
    spares: Vec<spares::Spare>,
    notices: notices::Notices,
    drains: drains::Drains,
    probes: liveness::Probes,
    stalls: stalls::Stalls,
    teams: fan_out::Teams,
    relays: code::Relays,
    placements: placement::Placements,
    workers: Vec<schedule::WorkerLoad>,
    sessions: FxHashMap<SessionId, sessions::Session>,
    parked: parked::Parked,
    callbacks: callbacks::Queues,
    runs: plans::Runs,
    deadlines: deadlines::Deadlines,
    buffers: buffers::Buffers,
    programs: FxHashMap<ProgramId, schedule::LoadedProgram>,
    ops: ops::Ops,
    waits: waits::Waits,
    queue: schedule::Queue,
    suspects: failure::Suspects,
    /// Of the sessions that recover from losses.
    recoveries: BTreeMap<SessionId, recovery::Recovery>,
    recovery: recovery::Shared,
    epoch: Epoch,
    last_id: u64,
    actions: VecDeque<Action>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Heartbeat,
    Stalls,
    Parked,
    Recovery,
    Notices,
    Deadline(RequestId),
}

impl Controller {
    /// A controller that no worker has joined yet.
    pub fn new(config: Config, now: Instant) -> Self {
        Self {
            now,
            timers: BTreeSet::from([
                (now + config.heartbeat_interval(), Timer::Heartbeat),
                (now + config.stall_interval(), Timer::Stalls),
            ]),
            membership: membership::Membership::new(config.workers),
            spares: Vec::new(),
            drains: Default::default(),
            notices: Default::default(),
            probes: Default::default(),
            stalls: Default::default(),
            teams: fan_out::Teams::new(&config),
            relays: Default::default(),
            placements: placement::Placements::new(Topology::new([])),
            workers: vec![Default::default(); config.workers as usize],
            sessions: Default::default(),
            parked: Default::default(),
            callbacks: Default::default(),
            runs: Default::default(),
            deadlines: Default::default(),
            buffers: Default::default(),
            programs: Default::default(),
            ops: Default::default(),
            waits: Default::default(),
            queue: Default::default(),
            suspects: Default::default(),
            recoveries: BTreeMap::new(),
            recovery: recovery::Shared::new(config.workers),
            epoch: Epoch(0),
            last_id: 0,
            actions: VecDeque::new(),
            config,
        }
    }

    /// Takes what has happened at this time, which must not be before that of the last event.
    pub fn handle(&mut self, now: Instant, event: Event) {
        self.now = now;
        match event {
            Event::Timer => self.fire_timers(),
            Event::Join { id, registration, local_ip } => self.join(id, *registration, local_ip),
            Event::Report { from, report, payload } => self.take_report(from, report, payload),
            Event::Heard(from) => _ = self.hear(from),
            Event::Disconnected(worker, cause) => self.lose(worker, &cause),
            Event::ProcessEnded { worker, pid, cause } => self.process_ended(worker, pid, &cause),
            Event::NoReplacement(worker) => self.no_replacement(worker),
            Event::SpareHeard(id) => self.hear_spare(id),
            Event::SpareLeft(id) => self.drop_spare(id, "its connection has closed"),
            Event::Drain(id, worker) => self.request_drain(id, worker),
            Event::NoSuccessor(process) => self.no_successor(&process),
            Event::Stuck(worker, why) => self.replace_if_safe(worker, &why),
            Event::Preempted => self.preempt_job(),
            Event::Printed { worker, pid, line } => self.membership.note_line(worker, pid, line),
            Event::SnapshotFolder(location) => self.use_snapshot_folder(location),
            Event::OpenSession(session) => self.open_session(session),
            Event::CloseSession(session) => self.close_session(session),
            Event::Request { session, id, request } => self.take_request(session, id, request),
            Event::ErrorShown(session, error) => self.error_shown(session, &error),
            Event::PartSent(upload) => self.part_sent(upload),
            Event::UploadFailed(upload, error) => self.fail(upload, error),
            Event::DownloadEnded(session, download) => self.download_ended(session, download),
            Event::Collected(round) => self.collected(*round),
            Event::PlanFinished(id, result) => self.plan_finished(id, result),
            Event::OpenCallbackQueue(queue) => self.open_callback_queue(queue),
            Event::CloseCallbackQueue(queue) => self.close_callback_queue(queue),
            Event::CallbackAnswered { queue, number, answer } => {
                self.callback_answered(queue, number, answer)
            }
        }
    }

    /// The next thing to do, if there is any.
    pub fn poll(&mut self) -> Option<Action> {
        while self.actions.is_empty() {
            while let Some((next, outcome)) = self.waits.ended.pop_front() {
                self.after_wait(next, outcome);
            }
            self.review_recoveries();
            self.review_notices();
            self.dispatch();
            self.review_parked();
            self.buffers.flush(&mut self.actions);
            if self.waits.ended.is_empty() && !self.recovery.must_review {
                break;
            }
        }
        Some(match self.actions.pop_front()? {
            Action::Send(workers, command) => self.fan_out(workers, command),
            action => action,
        })
    }

    /// When the next [`Event::Timer`] is due. Any event may bring that forward.
    pub fn next_timer(&self) -> Instant {
        self.timers.first().expect("there is always a next heartbeat").0
    }

    /// Which worker holds which devices. It has none until every slot has been filled once.
    pub fn topology(&self) -> &Topology {
        self.placements.topology()
    }

    /// The epoch of the launches that are sent from now on.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Whether nothing at all is left of past sessions and their work.
    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty()
            && self.buffers.is_empty()
            && self.programs.is_empty()
            && self.relays.is_empty()
            && self.ops.is_empty()
            && self.waits.is_empty()
            && self.suspects.is_empty()
            && self.runs.is_empty()
            && self.parked.is_empty()
            && self.recoveries.is_empty()
            && self.recovery.is_empty()
            && self.workers.iter().all(|worker| worker.load == 0 && worker.group.is_none())
    }

    fn fire_timers(&mut self) {
        while self.next_timer() <= self.now {
            match self.timers.pop_first().expect("it was looked at").1 {
                Timer::Heartbeat => self.beat(),
                Timer::Stalls => self.review_stalls(),
                Timer::Parked => self.parked.may_move = true,
                Timer::Recovery => self.tick_recovery(),
                Timer::Notices => self.tick_notices(),
                Timer::Deadline(run) => self.deadline_passed(run),
            }
        }
    }

    fn after_wait(&mut self, next: AfterWait, outcome: Result<()>) {
        match next {
            AfterWait::Respond(id) => self.respond(id, outcome.map(|()| Response::Done)),
            AfterWait::Grant { session, id, stream } => self.grant(session, id, stream),
            AfterWait::EndRun(run) => self.end_run(run, outcome),
            AfterWait::Plan(id) => self.plan_ended(id, outcome),
            AfterWait::Job(job) => self.job_step_ended(job, outcome),
        }
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn send(&mut self, workers: WorkerSet, command: Command) {
        self.actions.push_back(Action::Send(workers, command));
    }

    fn record(&mut self, kind: EventKind, line: String) {
        self.actions.push_back(Action::Record(kind, line));
    }

    /// Tells the operator, now and in the timeline.
    fn announce(&mut self, kind: EventKind, line: String) {
        self.actions.push_back(Action::Warn(line.clone()));
        self.record(kind, line);
    }

    fn respond(&mut self, id: RequestId, result: Result<Response>) {
        self.actions.push_back(Action::Respond(id, result));
    }
}
