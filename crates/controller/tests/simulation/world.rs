//! One run: a cluster whose parts take steps in random order until none can.

use std::collections::{BTreeMap, BTreeSet};

use byway_array::{DeviceId, DeviceList};
use byway_controller::{Action, Controller, Limits};
use byway_link::{Code, Command, Error, OpId, Report, SessionId, Topology, Work, WorkerId};
use fastrand::Rng;

use crate::client::{Client, Server, Turn};
use crate::fabric::{self, Fabric, Order, Tally, Value};
use crate::model::{Loss, Model};
use crate::worker::Worker;

/// A run that takes more steps than this is taken never to end.
const MOST_STEPS: usize = 1_000_000;

pub struct World {
    server: Server,
    fabric: Fabric,
    meshes: Vec<DeviceList>,
    clients: Vec<Client>,
    seats: Vec<Seat>,
    /// The uploads whose bytes the controller has asked for.
    feeding: Vec<OpId>,
    /// The newest launch that each session has had on each worker.
    launched: BTreeMap<(SessionId, WorkerId), OpId>,
    /// The chance that a worker dies in one step.
    death_rate: f64,
}

enum Seat {
    Up(Worker),
    /// Crashed or frozen, which the controller does not know yet.
    Dead(Worker),
    Lost,
}

#[derive(Clone, Copy)]
enum Actor {
    Poll,
    Feed,
    Client(usize),
    Worker(WorkerId, Part),
}

#[derive(Clone, Copy)]
enum Part {
    Commands,
    Reports,
    Launches,
    Completions,
    Tasks,
    Supervisor,
}

impl World {
    pub fn new(seed: u64, order: Order) -> Self {
        let mut rng = Rng::with_seed(seed);
        let topology = Topology::new((0..rng.u32(1..=5)).map(|_| rng.u32(1..=2)));
        let mesh = |_| {
            let mut devices: Vec<_> = (0..topology.device_count()).map(DeviceId).collect();
            rng.shuffle(&mut devices);
            devices.truncate(rng.usize(1..=devices.len()));
            DeviceList::new(devices).unwrap()
        };
        let meshes = (0..1 + seed % 4).map(mesh).collect();
        let limits = Limits {
            session_ops: [2, 8, 1024][rng.usize(..3)],
            window_micros: [100, 30_000, 30_000][rng.usize(..3)],
        };
        let mut controller = Controller::new(topology.clone(), limits);
        let open = |_| Client::new(controller.open_session(), rng.usize(10..70));
        let clients = (0..1 + seed % 3).map(open).collect();
        let seats = topology.workers().map(|id| Seat::Up(Worker::new(id, controller.epoch())));
        let seats = seats.collect();
        // Faults would end most deadlocks that a broken order causes.
        let mut rate = |rates: [f64; 4]| rates[rng.usize(..4) * usize::from(order == Order::Kept)];
        let (fault_rate, death_rate) =
            (rate([0., 0.003, 0.01, 0.04]), rate([0., 0., 0.001, 0.004]));
        let (model, waits, uploads) = (Model::default(), Default::default(), BTreeMap::new());
        Self {
            server: Server { controller, model, waits, uploads },
            fabric: Fabric::new(rng, topology, order, fault_rate),
            meshes,
            clients,
            seats,
            feeding: Vec::new(),
            launched: BTreeMap::new(),
            death_rate,
        }
    }

    /// Panics at the first broken promise.
    pub fn run(mut self) -> Tally {
        self.settle();
        (self.fabric.fault_rate, self.death_rate) = (0., 0.);
        self.each_open_client(|turn| turn.audit());
        self.settle();
        self.each_open_client(|turn| turn.close());
        self.settle();
        self.server.model.check_causes(&mut self.fabric);
        assert!(self.server.controller.is_empty(), "a leak in the controller");
        assert!(self.server.uploads.is_empty(), "an upload was neither fed nor abandoned");
        assert!(self.workers().all(Worker::is_empty), "a leak on a worker");
        self.fabric.tally
    }

    /// Runs until nothing can move, by which time all must have ended.
    fn settle(&mut self) {
        let mut actors = self.actors();
        let is_quiet = (0..MOST_STEPS).any(|step| {
            if step % 200 == 199 {
                actors = self.actors();
            }
            if self.fabric.rng.f64() < self.death_rate {
                self.kill();
            }
            !self.step(&actors)
        });
        assert!(is_quiet, "a livelock");
        let stuck = self.server.model.records.iter().find(|record| record.outcome.is_none());
        assert!(stuck.is_none(), "deadlock: nothing can move, and this has not ended: {stuck:?}");
        assert!(self.workers().all(Worker::is_idle), "deadlock: a worker is busy or paused");
        let is_done = |client: &Client| client.budget == 0 || !client.is_open;
        assert!(self.clients.iter().all(is_done), "deadlock: a session was never given room");
        let arrays = self.clients.iter().flat_map(|client| &client.arrays);
        let named: BTreeSet<_> = arrays.flat_map(|a| &a.1).map(|s| (s.buffer, s.device)).collect();
        for slot in self.workers().flat_map(|worker| worker.table.buffers.values().flatten()) {
            let shard = slot.name;
            assert!(named.contains(&(shard.buffer, shard.device)), "a leak of {shard:?}");
        }
    }

    /// Everyone who can take steps, with a speed. Some are a hundred times as slow as others.
    fn actors(&mut self) -> Vec<(Actor, f64)> {
        use Part::*;
        let parts = [Commands, Reports, Launches, Completions, Tasks, Supervisor];
        let workers = self.fabric.topology.workers();
        let workers = workers.flat_map(|id| parts.map(|part| Actor::Worker(id, part)));
        let clients = (0..self.clients.len()).map(Actor::Client);
        let all = [Actor::Poll, Actor::Feed].into_iter().chain(clients).chain(workers);
        all.map(|actor| (actor, [0.01, 0.2, 1., 1.][self.fabric.rng.usize(..4)])).collect()
    }

    /// Lets one of those who are not blocked take a step, the faster ones more often.
    fn step(&mut self, actors: &[(Actor, f64)]) -> bool {
        let rng = &mut self.fabric.rng;
        let mut race: Vec<_> = actors.iter().map(|&(a, speed)| (rng.f64() / speed, a)).collect();
        race.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let has_moved = race.into_iter().any(|(_, actor)| self.act(actor));
        for (shard, value) in self.fabric.made.drain(..) {
            self.server.model.check_made(shard, &value);
        }
        has_moved
    }

    fn act(&mut self, actor: Actor) -> bool {
        let (id, part) = match actor {
            Actor::Poll => return self.poll(),
            Actor::Feed => return self.feed(),
            Actor::Client(index) => return self.request(index),
            Actor::Worker(id, part) => (id, part),
        };
        let fabric = &mut self.fabric;
        match (&mut self.seats[id.index()], part) {
            (Seat::Up(worker), Part::Commands) => worker.obey(fabric),
            (Seat::Up(worker), Part::Completions) => worker.launcher.complete(fabric),
            (Seat::Up(worker), Part::Tasks) => worker.tasks.step(fabric),
            (Seat::Up(worker), Part::Launches) => worker.launcher.step(fabric),
            (Seat::Up(worker) | Seat::Dead(worker), Part::Reports) => {
                let next = worker.table.reports.borrow_mut().pop_front();
                next.map(|(report, payload)| self.take(id, report, &payload)).is_some()
            }
            (Seat::Dead(_), Part::Supervisor) => self.lose(id),
            (Seat::Lost, Part::Supervisor) => self.replace(id),
            _ => false,
        }
    }

    fn request(&mut self, index: usize) -> bool {
        let (client, records) = (&mut self.clients[index], &self.server.model.records);
        if !client.is_open || client.budget == 0 {
            return false;
        }
        let waits = client.waits_for.is_some_and(|record| records[record].outcome.is_none());
        if waits || client.waits_for_room {
            return false;
        }
        client.budget -= 1;
        let is_killed = self.fabric.rng.u8(..150) == 0;
        let is_interrupted = self.fabric.rng.u8(..60) == 0;
        let mut turn = self.turn(index);
        if is_killed {
            turn.close()
        } else if is_interrupted {
            turn.interrupt()
        } else {
            turn.request()
        };
        turn.client.waits_for_room = turn.server.controller.is_full(turn.client.session);
        true
    }

    fn take(&mut self, worker: WorkerId, report: Report, payload: &Value) {
        let controller = &mut self.server.controller;
        match report {
            Report::Done { op, micros } => controller.done(worker, op, micros),
            Report::Failed(op, error) => controller.failed(worker, op, error),
            Report::Alive(probe) => controller.alive(worker, probe),
            Report::Offer(op, _) => {
                self.fabric.tally.count("download checked");
                self.server.model.check_download(op, payload);
            }
            other => panic!("no simulated worker reports {other:?}"),
        }
    }

    fn poll(&mut self) -> bool {
        let mut has_acted = false;
        while let Some(action) = self.server.controller.poll() {
            has_acted = true;
            match action {
                Action::Send(workers, command) => {
                    self.observe(&workers, &command);
                    self.send(&workers, &command, &Value::new());
                }
                Action::Feed(op) => self.feeding.push(op),
                Action::Abandon(op) => {
                    self.server.uploads.remove(&op);
                    self.feeding.retain(|&fed| fed != op);
                }
                Action::Resolve(wait, outcome) => {
                    let record = self.server.waits.remove(&wait).expect("a wait ended twice");
                    self.server.model.resolve(record, outcome);
                }
                Action::Room(session) => {
                    self.fabric.tally.count("session given room");
                    let client = self.clients.iter_mut().find(|client| client.session == session);
                    client.unwrap().waits_for_room = false;
                }
            }
        }
        self.check_stores();
        has_acted
    }

    /// The server drops the rendezvous stores before the oldest epoch, and fails who waits in them.
    fn check_stores(&mut self) {
        for seat in &self.seats {
            if let Seat::Up(worker) = seat
                && let Some((op, epoch)) = worker.launcher.rendezvous(&self.fabric)
                && epoch < self.server.controller.oldest_epoch()
            {
                let has_failed = self.server.model.record(op).is_cancelled;
                assert!(has_failed, "the store of epoch {epoch} went too early");
            }
        }
    }

    fn observe(&mut self, workers: &[WorkerId], command: &Command) {
        let model = &mut self.server.model;
        match command {
            Command::Task(task) => {
                if matches!(task.work, Work::Transfer { .. }) {
                    model.name_transfer(task.first_output, task.op);
                }
                model.record(task.op).is_sent = true;
            }
            Command::Launch(launch) => {
                model.record(launch.op).is_sent = true;
                for &worker in workers {
                    let key = (model.record(launch.op).session, worker);
                    let before = self.launched.insert(key, launch.op);
                    assert!(before < Some(launch.op), "a session's launches changed their order");
                }
            }
            Command::Cancel(op, _) => model.record(*op).is_cancelled = true,
            _ => {}
        }
    }

    fn send(&self, workers: &[WorkerId], command: &Command, payload: &Value) {
        for worker in workers {
            if let Seat::Up(worker) = &self.seats[worker.index()] {
                worker.commands.borrow_mut().push_back((command.clone(), payload.clone()));
            }
        }
    }

    /// Sends one part of an upload, or has its client break off.
    fn feed(&mut self) -> bool {
        let Some(index) = self.fabric.rng.choice(0..self.feeding.len()) else { return false };
        let op = self.feeding[index];
        match self.server.uploads.get_mut(&op).unwrap().pop() {
            Some((part, workers, value)) if self.fabric.luck(op).is_ok() => {
                self.send(&workers, &Command::Chunk { op, part, total: 0 }, &value);
                return true;
            }
            Some(_) => self.server.controller.fail(op, fabric::fault(op)),
            None => {
                self.server.uploads.remove(&op);
                self.server.controller.fed(op);
            }
        }
        self.feeding.remove(index);
        true
    }

    fn kill(&mut self) {
        let index = self.fabric.rng.usize(..self.seats.len());
        self.seats[index] = match std::mem::replace(&mut self.seats[index], Seat::Lost) {
            Seat::Up(worker) => {
                let has_crashed = self.fabric.rng.bool();
                if has_crashed {
                    worker.launcher.sever(&mut self.fabric);
                }
                self.fabric.crashed[index] = has_crashed;
                self.fabric.tally.count(if has_crashed {
                    "worker crashed"
                } else {
                    "worker froze"
                });
                Seat::Dead(worker)
            }
            other => other,
        };
    }

    /// The server finds out, ends the process, and ignores whatever else it has reported.
    fn lose(&mut self, worker: WorkerId) -> bool {
        self.poll();
        if let Seat::Dead(dead) = std::mem::replace(&mut self.seats[worker.index()], Seat::Lost) {
            dead.launcher.sever(&mut self.fabric);
        }
        self.fabric.crashed[worker.index()] = true;
        let losses = &mut self.server.model.losses;
        let error = Error::new(Code::DataLoss, format!("loss {} was of {worker}", losses.len()));
        losses.push(Loss { worker, error: error.clone(), replaced_at: usize::MAX });
        self.server.controller.worker_lost(worker, error);
        self.poll();
        true
    }

    fn replace(&mut self, worker: WorkerId) -> bool {
        self.poll();
        let Server { controller, model, .. } = &mut self.server;
        let loss = model.losses.iter_mut().rfind(|loss| loss.worker == worker);
        loss.unwrap().replaced_at = model.records.len();
        self.seats[worker.index()] = Seat::Up(Worker::new(worker, controller.epoch()));
        self.fabric.crashed[worker.index()] = false;
        controller.worker_up(worker);
        true
    }

    fn turn(&mut self, index: usize) -> Turn<'_> {
        let Self { clients, server, fabric, meshes, .. } = self;
        Turn { client: &mut clients[index], server, fabric, meshes }
    }

    fn each_open_client(&mut self, step: impl Fn(&mut Turn<'_>)) {
        for index in 0..self.clients.len() {
            if self.clients[index].is_open {
                step(&mut self.turn(index));
            }
        }
    }

    fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.seats.iter().map(|seat| match seat {
            Seat::Up(worker) => worker,
            _ => panic!("every worker is replaced in the end"),
        })
    }
}
