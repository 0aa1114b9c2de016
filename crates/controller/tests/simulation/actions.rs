//! The server's driver: carries out the controller's actions, and hands it the workers' reports.

use byway_controller::{Action, Event, RequestId, Response, TeamDelivery};
use byway_protocol::{Command, OpId, Report, Result, SessionId, Work, WorkerId};

use crate::client::Client;
use crate::fabric::{self, Value};
use crate::process::{Health, Message, Process};
use crate::scenario::Defect;
use crate::server::Waiter;
use crate::world::World;

/// A host buffer on its way to the workers.
pub struct UploadPart {
    op: OpId,
    part: u32,
    workers: Vec<WorkerId>,
    value: Value,
}

impl World {
    pub fn poll(&mut self) -> bool {
        let mut has_acted = false;
        while let Some(action) = self.server.poll() {
            has_acted = true;
            self.carry_out(action);
        }
        self.check_stores();
        if has_acted {
            self.check_flushed();
            self.clients.iter().for_each(|c| c.check_back_pressure(&self.server, &self.config));
        }
        has_acted
    }

    /// Sends one part of an upload, or has its client break off.
    pub fn feed(&mut self) -> bool {
        let Some(index) = self.fabric.rng.choice(0..self.feeding.len()) else { return false };
        let UploadPart { op, part, workers, value } = self.feeding.swap_remove(index);
        if self.fabric.draw_fault(op).is_err() {
            self.server.handle(Event::UploadFailed(op, fabric::fault(op)));
            return true;
        }
        let command = Command::Chunk { op, part, total: 0 };
        let message = Message { command, payload: value, order: None, shared: None };
        for worker in workers {
            if let Some(process) = self.slots[worker.index()].as_mut().filter(|p| p.is_up) {
                process.commands.send(message.clone());
            }
        }
        self.server.handle(Event::PartSent(op));
        true
    }

    /// Takes the next report that has been written, even if its worker has died since.
    pub fn read_report(&mut self, worker: WorkerId) -> bool {
        let Some(process) = &mut self.slots[worker.index()] else { return false };
        let Some((report, payload)) = process.reports.receive() else { return false };
        let from = process.id;
        process.heartbeats.note_report(&report, &mut self.fabric);
        self.note_answers(worker, &report);
        let event = |report| Event::Report { from, report, payload: Default::default() };
        match report {
            Report::Response(..) if self.fabric.defect == Some(Defect::IgnoredHeartbeats) => {}
            Report::Response(..) => self.server.handle(Event::Heard(from)),
            Report::Offer(op, _) => {
                self.fabric.counters.count("download checked");
                self.server.model.check_download(op, &payload);
                self.server.handle(Event::Heard(from));
            }
            Report::Ready(Err(_)) => self.expect_losses(vec![worker], event(report)),
            Report::Ready(Ok(_)) => self.bring_up(worker, event(report)),
            report => self.server.handle(event(report)),
        }
        true
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Send(workers, command) => self.send(command, &[], &workers),
            Action::Relay { command, teams, direct } => self.send(command, &teams, &direct),
            Action::Flush(_) if self.fabric.defect == Some(Defect::SkippedFlush) => {}
            Action::Flush(workers) => {
                for worker in workers {
                    self.slots[worker.index()].iter_mut().for_each(|p| p.commands.flush());
                }
            }
            Action::Welcome(welcome) => self.welcome(welcome),
            Action::Membership(change) => self.note_change(change),
            Action::Respond(id, result) => self.respond(id, result),
            Action::Feed(session, op, parts, _) => {
                for ((handle, called), part) in parts.into_iter().zip(0..) {
                    let buffer = self.server.host_buffers.remove(&(session, handle));
                    let (workers, value) = buffer.expect("a host buffer was called for twice");
                    assert_eq!(*called, workers, "a host buffer goes to the wrong workers");
                    self.feeding.push(UploadPart { op, part, workers, value });
                }
            }
            Action::Discard(session, handles) => {
                for handle in handles {
                    let buffer = self.server.host_buffers.remove(&(session, handle));
                    buffer.expect("a host buffer was called for twice");
                }
            }
            Action::Stalled(_) => self.fabric.counters.count("launch reported as stalled"),
            Action::Warn(_) => {}
            Action::Answer(..)
            | Action::Preempt(_)
            | Action::Standby(..)
            | Action::Record(..)
            | Action::Callback(..)
            | Action::Forget(..)
            | Action::RemoveFiles(..)
            | Action::Recovering(..) => panic!("nobody has asked for {action:?}"),
        }
    }

    fn respond(&mut self, id: RequestId, result: Result<Response>) {
        match self.server.waiters.remove(&id).expect("a request was answered twice") {
            Waiter::Record(record) => self.server.model.resolve(record, result.map(drop)),
            Waiter::Plan(record) => {
                let outcome = result.map(drop);
                self.server.model.resolve(record, outcome.clone());
                self.server.handle(Event::PlanFinished(id, outcome));
            }
            Waiter::Read(session) => {
                assert_eq!(result, Ok(Response::Done));
                self.fabric.counters.count("session resumed");
                let ops = self.server.controller.session_size(session).ops;
                assert!(4 * ops <= 3 * self.config.limits.session_ops, "resumed with {ops} ops");
                self.client(session).is_paused = false;
            }
            Waiter::Grant(session) => {
                let Ok(Response::Count(launches @ 1..)) = result else { panic!("{result:?}") };
                self.fabric.counters.count("session granted launches");
                let ops = self.server.controller.session_size(session).ops;
                assert!(ops < self.config.limits.session_ops, "a grant for a full session");
                // It takes only a few, so that a short script asks often.
                let client = self.client(session);
                (client.is_paused, client.granted) = (false, Some(launches.min(4)));
            }
            Waiter::Join(applicant) => self.answer_join(applicant, result),
        }
    }

    /// Writes a command as `crates/server/src/state/links.rs` does.
    fn send(&mut self, command: Command, teams: &[TeamDelivery], direct: &[WorkerId]) {
        let relayed = teams.iter().flat_map(|team| team.workers().map(|(worker, _)| worker));
        let workers: Vec<_> = relayed.chain(direct.iter().copied()).collect();
        self.observe(&workers, &command);
        self.commands += 1;
        let order = (!matches!(command, Command::Request(..))).then_some(self.commands);
        let message = Message { command, payload: Value::new(), order, shared: None };
        for &worker in &workers {
            self.up_process(worker).expected.extend(order);
        }
        for team in teams {
            let is_too_soon = self.fabric.defect == Some(Defect::RelayedTooSoon);
            let relay_to = if is_too_soon { team.members & !1 } else { team.relay_to };
            let message = Message { shared: Some((team.number, relay_to)), ..message.clone() };
            for (worker, is_relayed) in team.workers() {
                let commands = &mut self.up_process(worker).commands;
                match is_relayed {
                    true => commands.send_later(message.clone()),
                    false => commands.send(message.clone()),
                }
            }
        }
        direct.iter().for_each(|&worker| self.up_process(worker).commands.send(message.clone()));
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
                let record = model.record(launch.op);
                (record.is_sent, record.epoch) = (true, launch.epoch);
                for &worker in workers {
                    let before = self.launched.insert((record.session, worker), launch.op);
                    assert!(before < Some(launch.op), "a session's launches changed their order");
                }
                self.note_launch(workers, launch.op);
            }
            Command::Cancel(op, _) => model.record(*op).is_cancelled = true,
            Command::Request(..) => {
                workers.iter().for_each(|&w| self.up_process(w).heartbeats.unanswered += 1)
            }
            _ => {}
        }
    }

    /// The server drops the rendezvous stores before the oldest epoch, and fails who waits in them.
    fn check_stores(&mut self) {
        for process in self.slots.iter().flatten().filter(|p| p.health == Health::Running) {
            if let Some(worker) = &process.worker
                && let Some((op, epoch)) = worker.launcher.rendezvous(&self.fabric)
                && epoch < self.server.controller.oldest_epoch()
            {
                let has_failed = self.server.model.record(op).is_cancelled;
                assert!(has_failed, "the store of epoch {epoch} went too early");
            }
        }
    }

    /// Only a worker that a leader reaches may have commands that are left for later.
    fn check_flushed(&self) {
        for process in self.processes().filter(|process| process.commands.has_unwritten()) {
            let worker = process.id.worker;
            let has_leader = self.server.controller.leader(worker).is_some();
            assert!(has_leader, "commands left behind: no leader reaches worker {worker}");
        }
    }

    fn up_process(&mut self, worker: WorkerId) -> &mut Process {
        let process = self.slots[worker.index()].as_mut().filter(|process| process.is_up);
        process.expect("a command for a worker that is not up")
    }

    fn client(&mut self, session: SessionId) -> &mut Client {
        self.clients.iter_mut().find(|client| client.session == session).unwrap()
    }
}
