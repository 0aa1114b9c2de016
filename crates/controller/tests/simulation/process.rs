//! A worker's process, and its connection to the controller.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use byway_controller::Incarnation;
use byway_protocol::{Command, Members, OpId, Registration, Report};

use crate::clock::Heartbeats;
use crate::fabric::{Fabric, Value};
use crate::notices::Notice;
use crate::stalls::LaunchQueue;
use crate::team::Team;
use crate::worker::Worker;

pub struct Process {
    pub id: Incarnation,
    pub registration: Registration,
    pub health: Health,
    /// From its welcome on.
    pub worker: Option<Worker>,
    /// Whether the controller has been told that it is ready.
    pub is_up: bool,
    /// Whether it was a spare, and the server has not heard from it since it was given its slot.
    pub is_called: bool,
    pub notice: Notice,
    pub commands: Connection<Message>,
    pub reports: Connection<(Report, Bytes)>,
    /// The `order` of each command that the controller has given it, until it is carried out.
    pub expected: VecDeque<u64>,
    pub team: Team,
    pub heartbeats: Heartbeats,
    pub launches: LaunchQueue,
    /// The ops that it has been sent, and whose answers the server has not read.
    pub unanswered: Vec<OpId>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Health {
    Running,
    /// It does nothing until this time, and its connections stay open.
    Suspended(Instant),
    /// The same, for ever.
    Frozen,
    /// It has ended, which the controller does not know yet.
    Crashed,
}

#[derive(Clone)]
pub struct Message {
    pub command: Command,
    pub payload: Value,
    /// Its place among all commands. Heartbeats and array bytes may be overtaken, and have none.
    pub order: Option<u64>,
    /// The number of a team's shared command, and whom the leader passes it on to.
    pub shared: Option<(u64, Members)>,
}

/// One direction of a connection. What is left for later goes out with the next write.
pub struct Connection<M> {
    messages: VecDeque<M>,
    written: usize,
}

impl Process {
    pub fn new(id: Incarnation, registration: Registration, now: Instant) -> Self {
        Self {
            id,
            registration,
            health: Health::Running,
            worker: None,
            is_up: false,
            is_called: false,
            notice: Notice::default(),
            commands: Connection::new(),
            reports: Connection::new(),
            expected: VecDeque::new(),
            team: Team::default(),
            heartbeats: Heartbeats::new(now),
            launches: LaunchQueue::default(),
            unanswered: Vec::new(),
        }
    }

    /// The port on which it listens for its peers. No other process of the run has it.
    pub fn port(&self) -> u16 {
        self.registration.pid as u16
    }

    /// Takes the next command from the controller, if there is one.
    pub fn read_command(&mut self, fabric: &mut Fabric) -> bool {
        self.commands.overtake(fabric, |message| matches!(message.command, Command::Code(_)));
        let Some(message) = self.commands.receive() else { return false };
        self.team.relay_code(&message);
        match message.shared {
            Some(_) => self.take_shared(fabric, message),
            None => self.carry_out(fabric, message),
        }
        true
    }

    /// Every command comes here once, in the controller's order, whichever way it has taken.
    pub fn carry_out(&mut self, fabric: &mut Fabric, message: Message) {
        let Message { command, payload, order, .. } = message;
        if let Some(order) = order {
            let (worker, due) = (self.id.worker, self.expected.pop_front().unwrap_or_default());
            assert!(order == due, "commands out of order: worker {worker} got {order}, not {due}");
        }
        match command {
            Command::Lead(lead) => {
                self.team.lead(fabric, lead);
                self.reports.flush();
            }
            Command::Request(number, _) => self.report(Report::Response(number, Ok("".into()))),
            command => {
                self.work(|worker| {
                    worker.handle_command(fabric, command, payload);
                    true
                });
            }
        }
    }

    /// Lets the worker take a step, and sends its reports. Returns whether it could.
    pub fn work(&mut self, step: impl FnOnce(&mut Worker) -> bool) -> bool {
        let Some(worker) = &mut self.worker else { return false };
        let has_moved = step(worker);
        for (report, payload) in worker.table.uplink.reports.take() {
            self.answer(report, payload);
        }
        has_moved
    }

    pub fn report(&mut self, report: Report) {
        self.reports.send((report, Bytes::new()));
    }

    /// Whether a launch has killed it.
    pub fn is_killed(&self) -> bool {
        self.worker.as_ref().is_some_and(|worker| worker.launcher.is_killed)
    }

    /// Ends the process, which its peers can see.
    pub fn crash(&mut self, fabric: &mut Fabric) {
        if std::mem::replace(&mut self.health, Health::Crashed) != Health::Crashed {
            self.worker.iter().for_each(|worker| worker.launcher.break_connections(fabric));
            self.team.close(fabric);
            fabric.crashed[self.id.worker.index()] = true;
        }
    }
}

impl<M> Connection<M> {
    fn new() -> Self {
        Self { messages: VecDeque::new(), written: 0 }
    }

    pub fn send(&mut self, message: M) {
        self.send_later(message);
        self.flush();
    }

    pub fn send_later(&mut self, message: M) {
        self.messages.push_back(message);
    }

    pub fn flush(&mut self) {
        self.written = self.messages.len();
    }

    pub fn receive(&mut self) -> Option<M> {
        self.written = self.written.checked_sub(1)?;
        self.messages.pop_front()
    }

    /// Sometimes lets a message pass the bulky ones before it.
    fn overtake(&mut self, fabric: &mut Fabric, is_bulky: impl Fn(&M) -> bool) {
        let first = self.messages.iter().take(self.written).position(|message| !is_bulky(message));
        if let Some(first) = first.filter(|&first| first > 0 && fabric.rng.bool()) {
            self.messages.make_contiguous()[..=first].rotate_right(1);
        }
    }

    pub fn has_unwritten(&self) -> bool {
        self.written < self.messages.len()
    }

    /// All that has not been received, whether or not it has been written.
    pub fn pending(&self) -> impl Iterator<Item = &M> {
        self.messages.iter()
    }
}
