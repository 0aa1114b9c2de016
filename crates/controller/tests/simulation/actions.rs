//! The server's driver: carries out the controller's actions, and hands it the workers' reports.

use bytes::Bytes;
use byway_controller::{
    Action, CodeDelivery, Event, Incarnation, RecoveryMode, RequestId, Response, TeamDelivery,
};
use byway_protocol::{
    CodeChunk, Command, ControllerRequest, ProgramId, Report, Result, SessionId, WorkerId,
};

use crate::client::{Client, GRANTED};
use crate::fabric::Value;
use crate::process::{Health, Message, Process};
use crate::scenario::Defect;
use crate::server::Waiter;
use crate::world::World;

impl World {
    pub fn poll(&mut self) -> bool {
        let mut has_acted = false;
        self.notices.is_releasing = false;
        while let Some(action) = self.server.poll() {
            has_acted = true;
            self.carry_out(action);
        }
        self.check_stores();
        self.check_explained();
        if has_acted {
            self.check_flushed();
        }
        if self.fabric.recovers {
            self.review_refill();
        } else if has_acted {
            self.clients.iter().for_each(|c| c.check_back_pressure(&self.server, &self.config));
        }
        has_acted
    }

    /// Takes the next report that has been written, even if its worker has died since.
    pub fn read_report(&mut self, worker: WorkerId) -> bool {
        let Some(process) = &mut self.slots[worker.index()] else { return false };
        let Some((report, payload)) = process.reports.receive() else { return false };
        let from = process.id;
        process.is_called = false;
        process.heartbeats.note_report(&report, &mut self.fabric);
        self.note_answers(worker, &report);
        if let Report::Gathered { members, .. } = report {
            self.note_gathered(worker, members);
        }
        let event = |report| Event::Report { from, report, payload: payload.clone() };
        match report {
            Report::Response(..) if self.fabric.defect == Some(Defect::IgnoredHeartbeats) => {}
            Report::Response(..) => self.server.handle(Event::Heard(from)),
            Report::Offer(op, _) => self.take_offer(from, op, payload),
            Report::Request(number, request) => self.take_request(from, number, request),
            Report::Ready(Err(_)) => self.expect_loss(from, event(report)),
            Report::Ready(Ok(_)) => self.bring_up(worker, event(report)),
            Report::Notice => {
                self.poll();
                if self.slots[worker.index()].as_ref().is_some_and(|process| process.id == from) {
                    self.note_notice(worker);
                }
                self.server.handle(event(report));
            }
            report => self.server.handle(event(report)),
        }
        true
    }

    /// Gives a client the outcome of one of its records.
    pub fn resolve(&mut self, record: usize, outcome: Result<()>) {
        if let (Err(error), true) = (&outcome, self.fabric.recovers) {
            self.check_excuse(record, error);
            let session = self.server.model.records[record].session;
            self.server.handle(Event::ErrorShown(session, error.clone()));
        }
        self.server.model.resolve(record, outcome);
    }

    fn take_request(&mut self, from: Incarnation, number: u64, mut request: ControllerRequest) {
        let answer = match &mut request {
            ControllerRequest::Deposit(chunk, bytes) => self.deposit(*chunk, bytes.clone()),
            ControllerRequest::Withdraw(chunk) => self.withdraw(*chunk),
            ControllerRequest::Callback { site, .. } => {
                site.take_if(|_| self.fabric.defect == Some(Defect::UnloggedCallbacks));
                let (report, payload) = (Report::Request(number, request), Bytes::new());
                return self.server.handle(Event::Report { from, report, payload });
            }
            other => panic!("no simulated worker asks for {other:?}"),
        };
        self.answer(from, number, answer);
        self.server.handle(Event::Heard(from));
    }

    fn answer(&mut self, to: Incarnation, number: u64, answer: Result<Bytes>) {
        if let Some(process) = self.slots[to.worker.index()].as_mut().filter(|p| p.id == to) {
            let (command, payload) = (Command::Response(number, answer), Value::new());
            process.commands.send(Message { command, payload, order: None, shared: None });
        }
    }

    fn warn(&mut self, message: &str) {
        if self.check_notice_warning(message) {
            return;
        }
        let session = || {
            let (_, rest) = message.split_once("client ").expect("it names no client");
            SessionId(rest[..1].parse().unwrap())
        };
        if let Some((_, reason)) = message.split_once("not protected against a lost worker: ") {
            return self.check_unprotected(session(), reason);
        }
        if message.contains("goes on with the new one") {
            let is_loose = self.config.recovery.mode == RecoveryMode::Loose;
            assert!(is_loose && self.has_differed(session()), "a false warning: {message}");
        }
        let has_given_up = message.contains("only in part") || message.contains("not recovered");
        if has_given_up && !message.contains("gave another value") && !message.ends_with(" tries") {
            self.sightings.excuse(session());
        }
        if message.contains("has recovered from") {
            let losses = self.outages.losses;
            let is_repeat = self.outages.recovered_from.insert(session(), losses) == Some(losses);
            assert!(!is_repeat || !message.contains("replayed 0 "), "said twice: {message}");
        }
        let situations = [
            ("has recovered from", "recovery: complete"),
            ("is protected again", "recovery: session protected again"),
            ("goes on with the new one", "recovery: loose replay differs"),
        ];
        for (_, situation) in situations.iter().filter(|(text, _)| message.contains(text)) {
            self.fabric.counters.count(situation);
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Send(workers, command) => self.send(command, &[], &workers),
            Action::Relay { command, teams, direct } => self.send(command, &teams, &direct),
            Action::SendCode(id, _, deliveries) => self.send_code(id, &deliveries),
            Action::Flush(_) if self.fabric.defect == Some(Defect::SkippedFlush) => {}
            Action::Flush(workers) => {
                for worker in workers {
                    self.slots[worker.index()].iter_mut().for_each(|p| p.commands.flush());
                }
            }
            Action::Welcome(welcome) => self.welcome(welcome),
            Action::Membership(change) => self.note_change(change),
            Action::Respond(id, result) => self.respond(id, result),
            Action::Feed(session, op, parts, feed) => self.call_for((session, op), parts, feed),
            Action::Discard(session, handles) => {
                for handle in handles {
                    let buffer = self.server.host_buffers.remove(&(session, handle));
                    buffer.expect("a host buffer was called for twice");
                }
            }
            Action::Stalled(_) => self.fabric.counters.count("launch reported as stalled"),
            Action::Warn(message) => self.warn(&message),
            Action::Record(..) => {}
            Action::Standby(id, _) => self.stand_by(id),
            Action::Preempt(session) => self.tell(session),
            _ if !self.fabric.recovers => panic!("nobody has asked for {action:?}"),
            Action::Answer(to, number, answer) => self.answer(to, number, answer),
            Action::Callback(queue, message) => self.deliver(queue, message),
            Action::Forget(_, uploads, kept) => self.host_io.forget(&uploads, &kept),
            Action::Recovering(session, true) => {
                assert!(self.server.recovering.insert(session));
                self.outages.begin_pause(session);
            }
            Action::Recovering(session, false) => {
                assert!(self.server.recovering.remove(&session));
                self.client(session).resumed_at = self.server.controller.newest_op();
            }
            Action::RemoveFiles(..) if self.fabric.defect == Some(Defect::UnremovedFiles) => {}
            Action::RemoveFiles(_, names) => {
                self.outages.is_stored = false;
                names.iter().for_each(|name| _ = self.fabric.folder.files.remove(name))
            }
        }
    }

    fn respond(&mut self, id: RequestId, result: Result<Response>) {
        match self.server.waiters.remove(&id).expect("a request was answered twice") {
            Waiter::Record(record) => self.resolve(record, result.map(drop)),
            Waiter::Download(record) => self.end_download(record, result.map(drop)),
            // A user may close a session that is held back by a recovery.
            Waiter::Read(session) | Waiter::Grant(session)
                if self.fabric.recovers && !self.client(session).is_open => {}
            Waiter::Plan(record) => {
                let outcome = result.map(drop);
                self.resolve(record, outcome.clone());
                self.server.handle(Event::PlanFinished(id, outcome));
            }
            Waiter::Read(session) => {
                assert_eq!(result, Ok(Response::Done));
                self.fabric.counters.count("session resumed");
                let ops = self.server.controller.session_size(session).ops;
                let has_room = 4 * ops <= 3 * self.config.limits.session_ops;
                assert!(has_room || self.fabric.recovers, "resumed with {ops} ops");
                self.note_overfill(session, 1);
                self.client(session).is_paused = false;
            }
            Waiter::Grant(session) => {
                let Ok(Response::Count(launches @ 1..)) = result else { panic!("{result:?}") };
                self.fabric.counters.count("session granted launches");
                let ops = self.server.controller.session_size(session).ops;
                let has_room = ops < self.config.limits.session_ops;
                assert!(has_room || self.fabric.recovers, "a grant for a full session");
                self.note_overfill(session, GRANTED as usize);
                let client = self.client(session);
                (client.is_paused, client.granted) = (false, Some(launches.min(GRANTED)));
            }
            Waiter::Join(applicant) => self.answer_join(id, *applicant, result),
            Waiter::Drain(old) => self.answer_drain(old, result),
        }
    }

    /// A full session is read on while one of its callbacks waits.
    fn note_overfill(&mut self, session: SessionId, requests: usize) {
        if self.calls.is_running_in(session) {
            self.client(session).overfill += requests;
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

    fn send_code(&mut self, program: ProgramId, deliveries: &[CodeDelivery]) {
        // The first copies go to at least one leader.
        if deliveries.iter().all(|delivery| delivery.after == 0) {
            self.fabric.counters.count("fan-out: code sent past a leader");
            if self.fabric.defect == Some(Defect::UnsentCode) {
                return;
            }
        }
        for &CodeDelivery { to, relay_to, after } in deliveries {
            let Some(process) = self.slots[to.index()].as_mut().filter(|p| p.is_up) else {
                continue;
            };
            for (offset, is_last) in [(0, false), (1, true)] {
                let (bytes, payload) = Default::default();
                let chunk = CodeChunk { program, offset, is_last, relay_to, after, bytes };
                let command = Command::Code(chunk);
                process.commands.send(Message { command, payload, order: None, shared: None });
            }
        }
    }

    fn observe(&mut self, workers: &[WorkerId], command: &Command) {
        self.note_attempt(command);
        let op = match command {
            Command::Task(task) => Some(task.op),
            Command::Launch(launch) => Some(launch.op),
            _ => None,
        };
        workers.iter().for_each(|&worker| self.up_process(worker).unanswered.extend(op));
        let model = &mut self.server.model;
        model.sent.extend(op.map(|op| (op, self.server.now)));
        match command {
            Command::Progress(_) => {
                workers.iter().for_each(|&w| self.up_process(w).launches.questions += 1)
            }
            Command::Launch(launch) => {
                let record = model.record(launch.op);
                record.epoch = launch.epoch;
                for &worker in workers {
                    let before = self.launched.insert((record.session, worker), launch.op);
                    assert!(before < Some(launch.op), "a session's launches changed their order");
                }
                self.note_launch(workers, launch.op);
            }
            Command::Cancel(op, _) => _ = model.cancelled.insert(*op),
            Command::Request(..) => {
                workers.iter().for_each(|&w| self.up_process(w).heartbeats.note_heartbeat())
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
                let has_failed = self.server.model.cancelled.contains(&op);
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
