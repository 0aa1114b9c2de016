//! Starts and breaks worker processes, and checks whom the controller admits, refuses and loses.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use byway_controller::{Event, Incarnation, MembershipChange, RequestId, Response};
use byway_protocol::{Code, Error, Registration, Report, Result, Topology, Welcome, WorkerId};

use crate::outages::Departure;
use crate::process::{Health, Process};
use crate::scenario::{HEARTBEAT_INTERVAL, HEARTBEAT_TIMEOUT};
use crate::server::Waiter;
use crate::worker::Worker;
use crate::world::World;

const ENGINE: &str = "simulated";

/// Recovering takes steps, in which more faults would come without end.
const MOST_FAULTS: u32 = 12;

#[derive(Default)]
pub struct Membership {
    pub is_formed: bool,
    /// For each slot that has had a process, how many, and whether one of them has come up.
    history: BTreeMap<WorkerId, (u64, bool)>,
    /// The workers that the controller must lose for the event that it has just been given.
    due_losses: Vec<WorkerId>,
    /// What is still on its way from or about the processes that have been lost.
    late_events: Vec<Event>,
    last_pid: u32,
    faults: u32,
}

/// A process that waits for a slot.
pub struct Applicant {
    pub registration: Registration,
    /// The workers that were up when it came, and could never answer again.
    dead: Vec<Incarnation>,
}

impl World {
    /// What the supervisor of a slot does next, if anything.
    pub fn supervise(&mut self, slot: WorkerId) -> bool {
        let Some(process) = &mut self.slots[slot.index()] else {
            let is_due = !self.outages.is_delayed(slot, self.server.now);
            if is_due {
                self.start_for(slot, false);
            }
            return is_due;
        };
        match process.health {
            Health::Suspended(until) if until <= self.server.now => {
                process.health = Health::Running
            }
            Health::Crashed => {
                let (id, pid) = (process.id, process.registration.pid);
                let event = self.end_of(id, pid);
                self.expect_loss(id, event);
            }
            _ if process.notice.ends.is_some_and(|end| end <= self.server.now) => {
                self.fabric.counters.count("notice: grace period ended");
                process.crash(&mut self.fabric);
            }
            _ => return self.supply_successor(slot),
        }
        true
    }

    /// One random fault of the cluster.
    pub fn disturb(&mut self) {
        if self.membership.faults == MOST_FAULTS {
            return;
        }
        self.membership.faults += 1;
        let fabric = &mut self.fabric;
        let slot = WorkerId(fabric.rng.u32(..self.config.workers));
        let kind = match std::mem::take(&mut self.outages.is_loss_due) {
            true => 0,
            false if fabric.rng.f64() < fabric.rates.eviction => 13,
            false => fabric.rng.u8(..if fabric.recovers { 13 } else { 9 }),
        };
        let is_running = |process: &&mut Process| process.health == Health::Running;
        let Some(process) = self.slots[slot.index()].as_mut().filter(is_running) else { return };
        match kind {
            0..2 | 9..12 => {
                fabric.counters.count("worker crashed");
                process.crash(fabric);
            }
            // Only a worker that is up gets heartbeats.
            2..4 if process.is_up => {
                fabric.counters.count("worker froze");
                process.health = Health::Frozen;
                if fabric.rng.bool() {
                    self.start_for(slot, false);
                }
            }
            2..6 => {
                fabric.counters.count("worker suspended");
                let length = fabric.rng.u32(5..13) * HEARTBEAT_INTERVAL;
                process.health = Health::Suspended(self.server.now + length);
            }
            6 | 7 => process.team.break_link(fabric),
            12 => self.crash_domain(slot),
            13 => self.evict(slot),
            _ => {
                let slot = fabric.rng.bool().then(|| fabric.rng.u32(..=self.config.workers));
                let engine = if fabric.rng.u8(..8) == 0 { "another" } else { ENGINE };
                let devices = fabric.rng.u32(1..=2);
                self.start(slot.map(WorkerId), devices, engine, false);
            }
        }
    }

    /// Hands over the end of a process, which the controller may have let go already.
    pub fn expect_loss(&mut self, id: Incarnation, event: Event) {
        self.poll();
        let is_there = self.processes().any(|process| process.id == id);
        self.expect_losses(Vec::from_iter(is_there.then_some(id.worker)), event);
    }

    /// Hands over an event, for which the controller must lose these workers and no others.
    pub fn expect_losses(&mut self, workers: Vec<WorkerId>, event: Event) {
        self.poll();
        self.membership.due_losses = workers;
        self.server.handle(event);
        self.poll();
        if let Some(&worker) = self.membership.due_losses.first() {
            panic!("a late loss: worker {worker} was kept, {}", self.describe_silence(worker));
        }
    }

    pub fn hand_over_late_event(&mut self) -> bool {
        let Some(event) = self.membership.late_events.pop() else { return false };
        let of = match &event {
            Event::Disconnected(of, _) | Event::Report { from: of, .. } => Some(of.worker),
            _ => None,
        };
        if of.is_some_and(|worker| self.slots[worker.index()].is_some()) {
            self.fabric.counters.count("join: event of a replaced worker");
        }
        self.server.handle(event);
        true
    }

    pub fn answer_join(
        &mut self,
        request: RequestId,
        applicant: Applicant,
        result: Result<Response>,
    ) {
        let spare = self.spares.remove(&request);
        let Applicant { registration, dead } = applicant;
        let is_free = |slot: WorkerId| self.slots[slot.index()].is_none();
        let mut suitable =
            (0..self.config.workers).map(WorkerId).filter(|&slot| self.suits(slot, &registration));
        let Ok(Response::Joined(id @ Incarnation { worker, number })) = result else {
            let is_of_use = suitable.next().is_some();
            match spare.filter(|_| result.is_err_and(|error| error.code == Code::Unavailable)) {
                Some(spare) => self.check_dropped(&spare),
                None => assert!(!is_of_use, "refused although a slot suits it"),
            }
            return;
        };
        assert!(is_free(worker) && suitable.any(|slot| slot == worker), "a wrong slot: {id:?}");
        let (processes, _) = self.membership.history.entry(worker).or_default();
        *processes += 1;
        assert_eq!(number, *processes, "a wrong incarnation");
        if number > 1 {
            self.fabric.counters.count("join: replacement");
        } else if (0..worker.0).map(WorkerId).any(is_free) {
            self.fabric.counters.count("join: out of order");
        }
        if dead.iter().any(|dead| dead.worker == worker) {
            self.fabric.counters.count("join: replacement before the loss");
        }
        self.outages.note_joined(worker);
        let mut process = Process::new(id, registration, self.server.now);
        if let Some(spare) = spare {
            (process.health, process.is_called) =
                (spare.health, self.fabric.topology.device_count() > 0);
            self.fabric.counters.count(match spare.health {
                Health::Running => "spare: took a slot",
                _ => "spare: took a slot after it had failed",
            });
        }
        self.slots[worker.index()] = Some(process);
    }

    pub fn welcome(&mut self, Welcome { worker, topology, epoch, .. }: Welcome) {
        if self.fabric.topology.device_count() == 0 {
            assert!(self.slots.iter().all(Option::is_some), "a welcome before all had joined");
            self.fabric.topology = Topology::new(self.processes().map(|p| p.registration.devices));
        }
        assert_eq!(topology, self.fabric.topology, "a wrong topology");
        let process = self.slots[worker.index()].as_mut().expect("a welcome for an empty slot");
        assert!(process.worker.is_none(), "worker {worker} was welcomed twice");
        process.worker = Some(Worker::new(worker, epoch));
        self.fabric.crashed[worker.index()] = process.health == Health::Crashed;
        if process.health == Health::Frozen {
            return;
        }
        process.report(Report::Listening(process.port()));
        if self.fabric.rng.f64() < 10. * self.fabric.rates.cluster_fault {
            self.fabric.counters.count("join: worker could not start");
            process.report(Report::Ready(Err(Error::new(Code::Unknown, "no engine"))));
        } else {
            process.report(Report::Ready(Ok(Default::default())));
        }
    }

    /// Hands over a worker's report that it is ready.
    pub fn bring_up(&mut self, worker: WorkerId, ready: Event) {
        self.slots[worker.index()].as_mut().unwrap().is_up = true;
        self.membership.history.get_mut(&worker).unwrap().1 = true;
        self.server.model.end_loss(worker);
        self.outages.note_up(worker);
        self.server.handle(ready);
    }

    pub fn note_change(&mut self, change: MembershipChange) {
        match change {
            MembershipChange::Joined(worker, _) => assert!(self.slots[worker.index()].is_some()),
            MembershipChange::Renumbered(order) => {
                assert_eq!(self.fabric.topology.device_count(), 0, "renumbered after a welcome");
                let ids = Vec::from_iter(self.processes().map(|process| process.id));
                let mut old = std::mem::take(&mut self.slots);
                for (id, from) in ids.into_iter().zip(order) {
                    let process = old[from.index()].take().expect("a worker was moved twice");
                    assert!(process.registration.slot.is_none(), "moved from a chosen slot");
                    self.slots.push(Some(Process { id, ..process }));
                }
                assert!(self.processes().map(|process| &process.registration.host).is_sorted());
            }
            MembershipChange::Up(worker) => {
                assert!(self.slots[worker.index()].as_ref().is_some_and(|process| process.is_up))
            }
            MembershipChange::SpareWaiting(_) | MembershipChange::SpareLost(..) => {}
            MembershipChange::SuccessorWanted(of) => self.ask_for_successor(of.pid),
            MembershipChange::Released { worker, error, .. } => self.release(worker, error),
            MembershipChange::Formed => {
                let up = self.membership.history.values().filter(|(_, was_up)| *was_up).count();
                assert_eq!(up, self.slots.len(), "the cluster formed too early");
                assert!(!std::mem::replace(&mut self.membership.is_formed, true), "formed twice");
                self.open_sessions();
            }
            MembershipChange::Lost { worker, pid, error, was_up, cause, .. } => {
                let is_stuck = cause.starts_with("it was stuck");
                let due = self.membership.due_losses.extract_if(.., |due| *due == worker).count();
                let silence = self.describe_silence(worker);
                assert!(due == 1 || is_stuck, "an early loss: worker {worker} was lost, {silence}");
                let process = self.slots[worker.index()].take().unwrap();
                assert_eq!((pid, was_up), (process.registration.pid, process.is_up));
                if is_stuck {
                    self.check_stuck(&process);
                }
                self.end_process(
                    process,
                    error,
                    if is_stuck { Departure::Stuck } else { Departure::Lost },
                );
            }
        }
    }

    /// The server closes the connection of a lost worker, which ends its process.
    pub fn end_process(&mut self, mut process: Process, error: Error, departure: Departure) {
        assert_eq!((error.code, error.worker), (Code::DataLoss, Some(process.id.worker)));
        self.server.model.begin_loss(process.id.worker, error);
        self.begin_outage(&process, departure);
        let counters = &mut self.fabric.counters;
        counters.count("worker lost");
        if !self.membership.is_formed {
            counters.count("join: worker lost before the cluster formed");
        }
        if process.owes_commands() {
            counters.count("fan-out: leader lost with commands to pass on");
        }
        process.crash(&mut self.fabric);
        let from = process.id;
        let end = self.end_of(from, process.registration.pid);
        let report = process.reports.receive();
        let report = report.map(|(report, payload)| Event::Report { from, report, payload });
        self.membership.late_events.extend(report.into_iter().chain([end]));
    }

    /// One of the two ways in which the server learns that a process has ended.
    fn end_of(&mut self, id: Incarnation, pid: u32) -> Event {
        match self.fabric.rng.bool() {
            true => Event::Disconnected(id, "the connection closed".into()),
            false => Event::ProcessEnded { worker: id.worker, pid, cause: "it was killed".into() },
        }
    }

    /// Starts a process that fits this slot, and may or may not ask for it.
    pub fn start_for(&mut self, slot: WorkerId, is_spare: bool) {
        let devices = self.devices_of(slot).unwrap_or_else(|| self.fabric.rng.u32(1..=2));
        let slot = self.fabric.rng.bool().then_some(slot);
        self.start(slot, devices, ENGINE, is_spare);
    }

    pub fn start_successor(&mut self, slot: WorkerId) {
        let devices = self.devices_of(slot).expect("the cluster has formed");
        self.start(Some(slot), devices, ENGINE, true);
    }

    fn start(&mut self, slot: Option<WorkerId>, devices: u32, engine: &str, is_spare: bool) {
        self.poll();
        self.membership.last_pid += 1;
        let (id, local_ip) = (self.server.next_id(), Ipv4Addr::LOCALHOST.into());
        // One that asks for no slot may come to move a slot to another domain.
        let domain = slot.map_or_else(|| self.fabric.rng.u32(..), |slot| slot.0) % self.domains;
        let registration = Registration {
            failure_domain: format!("domain-{domain}"),
            slot,
            former_slot: None,
            is_spare,
            supervisor: self.notices.is_supervised.then_some(0),
            devices,
            host: format!("host-{}", self.fabric.rng.u8(..2)),
            pid: self.membership.last_pid,
            ip: local_ip,
            is_advertised: false,
            engine: engine.into(),
            machine: Default::default(),
        };
        let is_dead =
            |p: &&Process| p.is_up && matches!(p.health, Health::Frozen | Health::Crashed);
        let dead = self.processes().filter(is_dead).map(|process| process.id).collect();
        let applicant = Applicant { registration: registration.clone(), dead };
        self.server.waiters.insert(id, Waiter::Join(Box::new(applicant)));
        self.server.handle(Event::Join { id, registration: Box::new(registration), local_ip });
        self.poll();
    }

    pub fn suits(&self, slot: WorkerId, new: &Registration) -> bool {
        new.engine == ENGINE
            && new.slot.is_none_or(|wanted| wanted == slot)
            && self.devices_of(slot).is_none_or(|devices| devices == new.devices)
    }

    /// How many devices a slot has, once the topology is fixed.
    fn devices_of(&self, slot: WorkerId) -> Option<u32> {
        let topology = &self.fabric.topology;
        (topology.device_count() > 0).then(|| topology.devices(slot).len() as u32)
    }

    fn describe_silence(&self, worker: WorkerId) -> String {
        let process = self.slots[worker.index()].as_ref().expect("an empty slot was lost");
        let silence = self.server.now - process.heartbeats.last_heard;
        format!("silent for {silence:?} with a timeout of {HEARTBEAT_TIMEOUT:?}")
    }
}
