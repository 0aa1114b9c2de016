//! The cluster's slots, and the worker that is in each.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use byway_array::DeviceId;
use byway_controller::{Controller, Limits};
use byway_ifrt::{Cluster, Device};
use byway_link::{
    Code, Command, DeviceInfo, Error, Outbox, Query, Registration, Result, Stats, Topology,
    Welcome, WorkerId,
};
use rustc_hash::FxHashMap;
use tokio::sync::{broadcast, oneshot};

use crate::Event;
use crate::hub::State;
use crate::reach::Reach;

/// How many losses status remembers.
const RECENT_LOSSES: usize = 20;

pub struct Roster {
    pub seats: Vec<Seat>,
    pub events: broadcast::Sender<Event>,
    pub losses: VecDeque<(SystemTime, Error)>,
    pub is_stopping: bool,
    /// How often a worker has come up or been lost.
    pub changes: u64,
    slices: u32,
    /// Whether the topology is fixed, which it is once every slot has been filled.
    is_fixed: bool,
    last_number: u64,
}

#[derive(Default)]
pub struct Seat {
    /// Of the worker that is in it, or was last.
    pub registration: Option<Registration>,
    pub reach: Option<Reach>,
    pub info: Option<DeviceInfo>,
    pub occupant: Option<Occupant>,
    /// Why the last worker left, until another is up.
    pub loss: Option<Error>,
    /// What its first launch waits for, if that has taken unusually long.
    pub stall: Option<String>,
    /// Rises with each worker that takes the slot.
    pub incarnation: u64,
}

pub struct Occupant {
    pub is_up: bool,
    pub stats: Stats,
    /// The heartbeats since anything came from it.
    pub silent_beats: u32,
    /// Where it listens for its peers, once it has been welcomed.
    pub port: u16,
    /// Whether it may be able to read this process's memory.
    pub is_neighbour: bool,
    outbox: Outbox,
    queries: FxHashMap<u64, oneshot::Sender<Result<Bytes>>>,
    /// Dropping it ends the task that reads the link.
    _reading: oneshot::Sender<()>,
}

impl Roster {
    pub fn new(workers: u32, slices: u32) -> Self {
        let seats = (0..workers).map(|_| Seat::default()).collect();
        let events = broadcast::Sender::new(4 * workers as usize);
        Self {
            seats,
            events,
            losses: VecDeque::new(),
            is_stopping: false,
            changes: 0,
            slices,
            is_fixed: false,
            last_number: 0,
        }
    }

    pub fn slice(&self, worker: WorkerId) -> u32 {
        worker.0 / (self.seats.len() as u32 / self.slices)
    }

    /// The workers that can take work.
    pub fn up(&self) -> impl Iterator<Item = WorkerId> {
        (0..self.seats.len() as u32).map(WorkerId).filter(|&worker| self.outbox(worker).is_some())
    }

    /// The slots that nobody is in.
    pub fn missing(&self) -> impl Iterator<Item = WorkerId> {
        (0..).map(WorkerId).zip(&self.seats).filter(|(_, s)| s.occupant.is_none()).map(|(id, _)| id)
    }

    /// Where a worker listens for its peers.
    pub fn address(&self, worker: WorkerId) -> Option<SocketAddr> {
        let seat = self.seats.get(worker.index())?;
        let port = seat.occupant.as_ref().map(|occupant| occupant.port).filter(|&port| port > 0)?;
        Some(SocketAddr::new(seat.reach?.ip, port))
    }

    /// If no slot is free for this worker, the workers that are up in those that it could have.
    pub fn in_the_way(&self, new: &Registration) -> Vec<WorkerId> {
        if self.choose_slot(new).is_ok() {
            return Vec::new();
        }
        self.up().filter(|&worker| self.suits(worker, new)).collect()
    }

    /// The link to a worker that is up.
    pub fn outbox(&self, worker: WorkerId) -> Option<&Outbox> {
        let occupant = self.seats.get(worker.index())?.occupant.as_ref()?;
        occupant.is_up.then_some(&occupant.outbox)
    }

    /// Why a worker is not up.
    pub fn absence(&self, worker: WorkerId) -> Error {
        let loss = self.seats.get(worker.index()).and_then(|seat| seat.loss.clone());
        loss.unwrap_or_else(|| Error::new(Code::DataLoss, format!("worker {worker} was lost")))
    }

    pub fn incarnation_of(&self, worker: WorkerId, pid: u32) -> Option<u64> {
        let seat = self.seats.get(worker.index())?;
        (seat.registration.as_ref()?.pid == pid).then_some(seat.incarnation)
    }

    /// The worker in a slot, if it is still this incarnation.
    pub fn occupant(&mut self, worker: WorkerId, incarnation: u64) -> Option<&mut Occupant> {
        let seat = &mut self.seats[worker.index()];
        seat.occupant.as_mut().filter(|_| seat.incarnation == incarnation)
    }

    pub fn open_queries(&self, worker: WorkerId) -> usize {
        self.seats[worker.index()].occupant.as_ref().map_or(0, |occupant| occupant.queries.len())
    }

    pub fn query(&mut self, worker: WorkerId, query: Query) -> oneshot::Receiver<Result<Bytes>> {
        let (sender, reply) = oneshot::channel();
        let seat = self.seats.get_mut(worker.index());
        match seat.and_then(|seat| seat.occupant.as_mut()).filter(|occupant| occupant.is_up) {
            Some(occupant) => {
                self.last_number += 1;
                occupant.queries.insert(self.last_number, sender);
                occupant.outbox.send(&Command::Query(self.last_number, query));
            }
            None => drop(sender.send(Err(self.absence(worker)))),
        }
        reply
    }

    /// The cluster as clients see it, once every slot has had a working engine.
    pub fn describe(&self, topology: &Topology) -> Option<Cluster> {
        // From the end, since workers tend to come up in order.
        self.seats.iter().rev().try_for_each(|seat| seat.info.as_ref().map(drop))?;
        let mut devices = Vec::new();
        for (worker, seat) in topology.workers().zip(&self.seats) {
            let (kind, slice) = (&seat.info.as_ref()?.kind, self.slice(worker));
            let device = |id| Device { id: DeviceId(id), kind: kind.clone(), worker, slice };
            devices.extend(topology.devices(worker).map(device));
        }
        let DeviceInfo { platform, platform_version, attributes, .. } =
            self.seats.first()?.info.clone()?;
        Some(Cluster { platform, platform_version, attributes, devices })
    }

    /// The seats that a newcomer must agree with. Until the topology is fixed, one that has left
    /// does not count: it may have been the wrong one.
    fn members(&self) -> impl Iterator<Item = &Seat> {
        self.seats.iter().filter(|seat| self.is_fixed || seat.occupant.is_some())
    }

    fn suits(&self, worker: WorkerId, new: &Registration) -> bool {
        let old = self.seats[worker.index()].registration.as_ref().filter(|_| self.is_fixed);
        new.slot.is_none_or(|slot| slot == worker)
            && new.devices > 0
            && old.is_none_or(|old| old.devices == new.devices)
    }

    fn choose_slot(&self, new: &Registration) -> Result<WorkerId> {
        let refuse = |why: String| Err(Error::new(Code::FailedPrecondition, why));
        let full = |why: String| Err(Error::new(Code::ResourceExhausted, why));
        let count = self.seats.len();
        if let Some(other) = self.members().find_map(|seat| seat.registration.as_ref())
            && other.engine != new.engine
        {
            return refuse(format!(
                "the cluster runs {}, and this worker {}",
                other.engine, new.engine
            ));
        }
        // A newcomer leaves the slots of others, who may be on their way back, for last.
        let is_elsewhere = |worker: &WorkerId| {
            let old = self.seats[worker.index()].registration.as_ref();
            old.is_some_and(|old| old.host != new.host)
        };
        let free = self.missing().filter(|&worker| self.suits(worker, new));
        let best =
            free.min_by_key(|worker| (Some(*worker) != new.former_slot, is_elsewhere(worker)));
        let is_wanted = |worker| new.slot.is_none_or(|slot| slot == worker);
        match (best, new.slot) {
            (Some(worker), _) => Ok(worker),
            (_, Some(slot)) if slot.index() >= count => {
                refuse(format!("slot {slot} is not one of the cluster's, 0 to {}", count - 1))
            }
            _ if self.missing().any(is_wanted) => {
                full(format!("no free slot is for a worker with {} devices", new.devices))
            }
            (_, Some(slot)) => full(format!("slot {slot} is not a free one of the {count}")),
            (_, None) => full(format!("the cluster already has all its {count} workers")),
        }
    }

    fn reaches(&self) -> Vec<Reach> {
        self.seats.iter().filter_map(|seat| seat.occupant.as_ref().and(seat.reach)).collect()
    }
}

impl Occupant {
    pub fn replied(&mut self, number: u64, reply: Result<Bytes>) {
        if let Some(asker) = self.queries.remove(&number) {
            let _ = asker.send(reply);
        }
    }
}

impl State {
    /// Seats a worker, and welcomes it as soon as every slot has been filled.
    pub fn join(
        &mut self,
        registration: Registration,
        reach: Reach,
        patience: Duration,
        outbox: Outbox,
        reading: oneshot::Sender<()>,
    ) -> Result<(WorkerId, u64)> {
        let roster = &mut self.roster;
        let worker = roster.choose_slot(&registration)?;
        roster.reaches().iter().try_for_each(|other| reach.check(other))?;
        let _ = roster.events.send(Event::Joined(worker, registration.host.clone()));
        let seat = &mut roster.seats[worker.index()];
        let (stats, queries) = (Stats::default(), FxHashMap::default());
        seat.occupant = Some(Occupant {
            is_up: false,
            stats,
            silent_beats: 0,
            port: 0,
            is_neighbour: reach.via.is_loopback() || reach.via == reach.ip,
            outbox,
            queries,
            _reading: reading,
        });
        (seat.registration, seat.reach) = (Some(registration), Some(reach));
        seat.incarnation += 1;
        let incarnation = seat.incarnation;
        let mut welcomed = worker.index()..worker.index() + 1;
        if !roster.is_fixed {
            if roster.seats.iter().any(|seat| seat.occupant.is_none()) {
                return Ok((worker, incarnation));
            }
            let counts = roster.seats.iter().flat_map(|seat| &seat.registration).map(|r| r.devices);
            self.controller = Controller::new(Topology::new(counts), Limits::default());
            (roster.is_fixed, welcomed) = (true, 0..roster.seats.len());
        }
        let (topology, epoch) = (self.controller.topology(), self.controller.epoch());
        // Those that are lost for the moment count too: they will be back where they were.
        let reaches: Vec<_> = roster.seats.iter().filter_map(|seat| seat.reach).collect();
        for index in welcomed {
            let seat = &mut roster.seats[index];
            let reach = seat.reach.as_mut().expect("it has just joined");
            reach.settle(&reaches);
            let (worker, topology) = (WorkerId(index as u32), topology.clone());
            let welcome = Welcome { worker, topology, epoch, ip: reach.ip, patience };
            let occupant = seat.occupant.as_ref().expect("it has just joined");
            occupant.outbox.send(&Ok::<_, Error>(welcome));
        }
        Ok((worker, incarnation))
    }

    pub fn ready(&mut self, worker: WorkerId, info: DeviceInfo) {
        let seat = &mut self.roster.seats[worker.index()];
        let Some(occupant) = seat.occupant.as_mut().filter(|_| self.roster.is_fixed) else {
            return;
        };
        (occupant.is_up, seat.info) = (true, Some(info));
        if seat.loss.take().is_some() {
            tracing::warn!("worker {worker} is up again");
        }
        self.controller.worker_up(worker);
        self.teams.reform(&self.roster, worker);
        self.announce_roster_change();
        let _ = self.roster.events.send(Event::Up(worker));
    }

    /// Ends an incarnation of a worker, and with it all that needed it.
    pub fn lose(&mut self, worker: WorkerId, incarnation: u64, cause: &str) {
        let seat = &mut self.roster.seats[worker.index()];
        let Some(occupant) = seat.occupant.take_if(|_| seat.incarnation == incarnation) else {
            return;
        };
        let Registration { host, pid, .. } = seat.registration.as_ref().expect("it has joined");
        let story = self.logs.lose(worker, *pid, cause);
        let message = format!("worker {worker} on {host} (pid {pid}) was lost: {story}");
        let (error, pid) = (Error::new(Code::DataLoss, message).on(worker), *pid);
        if occupant.is_up && !self.roster.is_stopping {
            tracing::warn!("{error}");
        }
        seat.loss = Some(error.clone());
        occupant.outbox.abort();
        occupant.queries.into_values().for_each(|asker| drop(asker.send(Err(error.clone()))));
        self.roster.losses.truncate(RECENT_LOSSES - 1);
        self.roster.losses.push_front((SystemTime::now(), error.clone()));
        self.downloads.lose(worker, &error);
        self.teams.reform(&self.roster, worker);
        if self.roster.is_fixed {
            self.controller.worker_lost(worker, error);
        }
        self.announce_roster_change();
        let _ = self.roster.events.send(Event::Lost(worker, pid, cause.into()));
    }
}
