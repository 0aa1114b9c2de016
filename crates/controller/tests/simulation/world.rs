//! One run: a cluster whose parts take steps in random order until none can.

use std::collections::BTreeMap;
use std::time::Instant;

use byway_array::{DeviceId, DeviceList};
use byway_controller::{Config, Event, RecoveryMode};
use byway_protocol::{OpId, SessionId, ShardRef, Shards, WorkerId};
use fastrand::Rng;
use rustc_hash::FxHashSet;

use crate::callbacks::Calls;
use crate::client::{Client, Turn};
use crate::counts::Counts;
use crate::fabric::{Counters, Fabric};
use crate::folder;
use crate::host_io::HostIo;
use crate::membership::Membership;
use crate::notices::Notices;
use crate::outages::Outages;
use crate::process::{Health, Process};
use crate::race::Race;
use crate::scenario::{Defect, HEARTBEAT_INTERVAL, Rates, draw_config};
use crate::server::Server;
use crate::sightings::Sightings;
use crate::spares::Spares;
use crate::worker::Worker;

/// A run that takes more steps than this is taken never to end.
const MOST_STEPS: usize = 300_000;

pub struct World {
    pub config: Config,
    pub server: Server,
    pub fabric: Fabric,
    pub membership: Membership,
    /// The process in each slot, as the controller's actions have told it.
    pub slots: Vec<Option<Process>>,
    pub clients: Vec<Client>,
    pub host_io: HostIo,
    pub calls: Calls,
    pub outages: Outages,
    pub spares: Spares,
    pub notices: Notices,
    pub counts: Counts,
    pub sightings: Sightings,
    /// Into how many failure domains the workers fall, at most.
    pub domains: u32,
    /// The newest launch that each session has had on each worker.
    pub launched: BTreeMap<(SessionId, WorkerId), OpId>,
    /// How many commands the controller has given.
    pub commands: u64,
    /// When the controller must next look for silent workers and stalled launches.
    pub next_beat: Instant,
    meshes: Vec<DeviceList>,
    /// The chance that time passes in a step in which something else could happen.
    tick_rate: f64,
    /// Until then, time passes even if nothing waits for it.
    idle_until: Instant,
}

#[derive(Clone, Copy)]
enum Actor {
    Poll,
    Feed,
    Pull,
    Callbacks,
    LateEvents,
    Spares,
    Counts,
    Client(usize),
    Slot(WorkerId, Part),
}

#[derive(Clone, Copy)]
enum Part {
    Commands,
    Reports,
    Launches,
    Completions,
    Tasks,
    Shares,
    Leader,
    Member,
    Supervisor,
}

impl World {
    pub fn new(seed: u64, defect: Option<Defect>) -> Self {
        let (mut rng, now) = (Rng::with_seed(seed), Instant::now());
        let config = draw_config(&mut rng, defect);
        let recovers = config.recovery.mode != RecoveryMode::Off;
        let longest = if recovers && rng.u8(..60) == 0 { 300 } else { 60 };
        let client = |n| Client::new(SessionId(n), rng.usize(10..longest), rng.u8(..4) == 0);
        Self {
            clients: (0..1 + seed % 3).map(client).collect(),
            tick_rate: [0., 0.003, 0.02, 0.05][rng.usize(..3) + usize::from(recovers)],
            domains: rng.u32(1..=3),
            server: Server::new(config.clone(), now),
            fabric: Fabric::new(rng, &config, defect, now),
            membership: Membership::default(),
            slots: (0..config.workers).map(|_| None).collect(),
            host_io: HostIo::default(),
            calls: Calls::default(),
            outages: Outages::default(),
            spares: Spares::new(),
            notices: Notices::default(),
            counts: Counts::default(),
            sightings: Sightings::default(),
            launched: BTreeMap::new(),
            commands: 0,
            next_beat: now + HEARTBEAT_INTERVAL,
            meshes: Vec::new(),
            idle_until: now,
            config,
        }
    }

    /// Panics at the first broken promise.
    pub fn run(mut self) -> Counters {
        self.notices.is_supervised = self.fabric.rng.bool();
        self.fabric.folder.exists = self.fabric.rates.notice > 0. && self.fabric.rng.bool();
        if self.fabric.folder.exists {
            self.server.handle(Event::SnapshotFolder(folder::LOCATION.into()));
        }
        self.settle();
        (self.fabric.rates, self.tick_rate) = (Rates::default(), 0.);
        self.outages.end_delays();
        self.settle();
        self.each_open_client(|turn| turn.audit());
        self.settle();
        self.check_counts();
        if self.fabric.recovers && self.fabric.rng.u8(..4) == 0 {
            self.each_open_client(|turn| turn.release());
            self.idle_until = self.server.now + 3 * self.config.limits.snapshot_interval;
            self.settle();
            self.check_released();
        }
        self.each_open_client(|turn| turn.close());
        self.settle();
        match self.fabric.recovers {
            true => self.count_losses_unseen(),
            false => self.server.model.check_causes(&mut self.fabric),
        }
        self.check_sightings();
        assert!(self.host_io.is_empty(), "a leak in the server");
        assert!(self.fabric.folder.files.is_empty(), "a leak of files");
        assert!(self.server.controller.is_empty(), "a leak in the controller");
        assert!(self.server.host_buffers.is_empty(), "an upload was neither fed nor discarded");
        assert!(self.workers().all(Worker::is_empty), "a leak on a worker");
        self.fabric.counters
    }

    /// Lets the clients connect, once the cluster has formed.
    pub fn open_sessions(&mut self) {
        let Fabric { rng, topology, .. } = &mut self.fabric;
        for _ in 0..rng.usize(1..=4) {
            let mut devices: Vec<_> = (0..topology.device_count()).map(DeviceId).collect();
            rng.shuffle(&mut devices);
            devices.truncate(rng.usize(1..=devices.len()));
            self.meshes.push(DeviceList::new(devices).unwrap());
        }
        for index in 0..self.clients.len() {
            self.server.handle(Event::OpenSession(self.clients[index].session));
            self.turn(index).open();
        }
    }

    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.slots.iter().flatten()
    }

    /// The workers, less those whose replacements are held back.
    pub fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.slots.iter().zip((0..).map(WorkerId)).filter_map(|(slot, id)| match slot {
            Some(Process { worker: Some(worker), is_up: true, .. }) => Some(worker),
            None if self.outages.is_delayed(id, self.server.now) => None,
            _ => panic!("deadlock: a worker has not come up"),
        })
    }

    /// Runs until nothing can move, by which time all must have ended.
    ///
    /// Time passes then only for a fault that it will end. So no heartbeat or deadline can hide a
    /// deadlock.
    fn settle(&mut self) {
        let mut actors = self.actors();
        let is_quiet = (0..MOST_STEPS).any(|step| {
            if step % 200 == 199 {
                actors = self.actors();
            }
            let rate = if self.outages.is_loss_due { 0.1 } else { self.fabric.rates.cluster_fault };
            if self.fabric.rng.f64() < rate {
                self.disturb();
            }
            if self.fabric.rng.f64() < self.fabric.rates.notice {
                self.preempt();
            }
            let is_paused = !self.server.recovering.is_empty();
            if is_paused && self.fabric.rng.f64() < self.fabric.rates.interrupt / 5. {
                self.step_in();
            }
            if self.fabric.rng.f64() < self.tick_rate {
                self.tick();
            }
            let is_waiting =
                |world: &Self| world.waits_for_time() || world.server.now < world.idle_until;
            !(self.step(&mut actors) || is_waiting(self) && self.tick())
        });
        assert!(is_quiet, "a livelock");
        assert!(self.membership.is_formed, "deadlock: the cluster has not formed");
        let stuck = self.server.model.records.iter().find(|record| record.outcome.is_none());
        assert!(stuck.is_none(), "deadlock: nothing can move, and this has not ended: {stuck:?}");
        assert!(self.server.recovering.is_empty(), "deadlock: a pause has not ended");
        assert!(self.workers().all(Worker::is_idle), "deadlock: a worker is busy or paused");
        let is_done = |client: &Client| client.requests_left == 0 || !client.is_open;
        assert!(self.clients.iter().all(is_done), "deadlock: a session was never resumed");
        assert!(
            self.server.waiters.keys().eq(self.spares.keys()),
            "deadlock: a request has no response"
        );
        let has_all = |process: &Process| process.expected.is_empty();
        assert!(self.processes().all(has_all), "deadlock: a command has not reached its worker");
        let named: FxHashSet<_> = self.clients.iter().flat_map(|c| self.shards_of(c)).collect();
        for shard in self.workers().flat_map(|worker| worker.table.buffers.values().flatten()) {
            let name = shard.name;
            assert!(named.contains(&name), "a leak of {name:?}");
        }
    }

    /// The shards that a client's arrays name. Only a replay may have changed those.
    fn shards_of(&self, client: &Client) -> Vec<ShardRef> {
        let present = |(handle, first): &(_, Vec<ShardRef>)| {
            let array =
                self.server.controller.arrays(client.session, &[*handle]).unwrap().remove(0);
            match *array.shards() {
                _ if !self.fabric.recovers => first.clone(),
                Shards::Whole(buffer) => first.iter().map(|&s| ShardRef { buffer, ..s }).collect(),
                Shards::Picked(ref picks) => picks.to_vec(),
            }
        };
        client.arrays.iter().flat_map(present).collect()
    }

    /// Has the user of a script that waits for a recovery lose patience.
    fn step_in(&mut self) {
        let is_waiting = |c: &Client| c.is_open && self.server.recovering.contains(&c.session);
        if let Some(index) = self.clients.iter().position(is_waiting) {
            self.turn(index).step_in();
        }
    }

    fn count_losses_unseen(&mut self) {
        let is_clean = self.server.model.records.iter().all(|r| r.outcome == Some(Ok(())));
        if is_clean && self.outages.losses > 0 {
            self.fabric.counters.count("recovery: run with losses and no error");
        }
    }

    /// Everyone who can take steps, each with a new speed.
    fn actors(&mut self) -> Race<Actor> {
        use Part::*;
        let parts =
            [Commands, Reports, Launches, Completions, Tasks, Shares, Leader, Member, Supervisor];
        let slots = (0..self.config.workers).map(WorkerId);
        let slots = slots.flat_map(|id| parts.map(|part| Actor::Slot(id, part)));
        let clients = (0..self.clients.len()).map(Actor::Client);
        let all = [
            Actor::Poll,
            Actor::Feed,
            Actor::Pull,
            Actor::Callbacks,
            Actor::LateEvents,
            Actor::Spares,
            Actor::Counts,
        ]
        .into_iter()
        .chain(clients);
        Race::new(all.chain(slots), &mut self.fabric.rng)
    }

    /// Lets one of those who are not blocked take a step, the faster ones more often.
    fn step(&mut self, actors: &mut Race<Actor>) -> bool {
        let mut has_moved = false;
        actors.begin_step();
        while !has_moved && let Some(actor) = actors.draw(&mut self.fabric.rng) {
            has_moved = self.act(actor);
        }
        for (shard, value) in self.fabric.made.drain(..) {
            self.server.model.check_made(shard, &value);
        }
        has_moved
    }

    fn act(&mut self, actor: Actor) -> bool {
        let (id, part) = match actor {
            Actor::Poll => return self.poll(),
            Actor::Feed => return self.feed(),
            Actor::Pull => return self.pull(),
            Actor::Callbacks => return self.answer_call(),
            Actor::LateEvents => return self.hand_over_late_event(),
            Actor::Spares => return self.end_spare(),
            Actor::Counts => return self.collect(),
            Actor::Client(index) => return self.turn(index).step(),
            Actor::Slot(id, Part::Supervisor) => return self.supervise(id),
            Actor::Slot(id, Part::Reports) => return self.read_report(id),
            Actor::Slot(id, part) => (id, part),
        };
        let fabric = &mut self.fabric;
        let is_running = |process: &&mut Process| process.health == Health::Running;
        let Some(process) = self.slots[id.index()].as_mut().filter(is_running) else {
            return false;
        };
        match part {
            Part::Commands => process.read_command(fabric),
            Part::Launches => {
                let has_moved = process.work(|worker| worker.launcher.step(fabric));
                if process.is_killed() {
                    fabric.counters.count("loss: killed by a launch");
                    process.crash(fabric);
                }
                has_moved
            }
            Part::Shares => process.work(|worker| worker.shares.step(fabric)),
            Part::Completions => process.work(|worker| worker.launcher.complete(fabric)),
            Part::Tasks => process.work(|worker| worker.tasks.step(fabric)),
            Part::Member => process.follow_leader(fabric),
            Part::Leader => process.listen_to_members() || self.dial_member(id),
            Part::Reports | Part::Supervisor => unreachable!("they need no running process"),
        }
    }

    fn turn(&mut self, index: usize) -> Turn<'_> {
        let Self { clients, server, fabric, meshes, config, .. } = self;
        Turn { config, client: &mut clients[index], server, fabric, meshes }
    }

    fn each_open_client(&mut self, step: impl Fn(&mut Turn<'_>)) {
        for index in 0..self.clients.len() {
            if self.clients[index].is_open {
                step(&mut self.turn(index));
            }
        }
    }
}
