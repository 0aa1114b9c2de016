//! Fan-out: a team's leader passes commands on to its members, and gathers their answers.
//!
//! A write costs the controller a hundred times more than the command in it. So it writes a
//! shared command to the leader alone, and leaves it in the members' outboxes until something
//! else goes there, a heartbeat at the latest. A member holds its answer back as long. A leader
//! therefore only brings early what each worker's own link brings anyway, and nothing is lost with it.
//!
//! The code of a large program is the exception: the controller sends a member its own copy only if
//! the leader fails it.

mod leader;
mod member;

use byway_protocol::{CodeChunk, Command, OpId, Report, Result, Shared};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::leader::Leader;
use self::member::Member;
use crate::{Credentials, Inbox, Outbox};

/// What a leader passes on.
#[derive(Serialize, Deserialize)]
pub enum Relayed {
    /// A command, in its order.
    Shared(Shared),
    /// Some of a program's code, whose bytes are the payload.
    Code(CodeChunk),
}

/// A member's answer to each launch that its leader passes on.
#[derive(Serialize, Deserialize)]
struct Outcome {
    op: OpId,
    /// How long it took, unless the member tells the controller at once how it has ended.
    micros: Option<u32>,
}

/// A worker's part in its team.
pub struct Team {
    controller: Outbox,
    credentials: Option<Credentials>,
    member: Member,
    leader: Mutex<Option<Leader>>,
}

impl Team {
    /// For the worker that has this link to the controller.
    pub fn new(controller: Outbox, credentials: Option<Credentials>) -> Self {
        let member = Member::new(controller.clone());
        Self { controller, credentials, member, leader: Mutex::new(None) }
    }

    /// Takes a command from the controller, and has `handle_command` carry out what is new in it.
    pub fn take(&self, command: Command, handle_command: impl FnOnce(Command)) -> Result<()> {
        if !matches!(command, Command::Shared(_)) {
            self.member.release_reports();
        }
        match command {
            Command::Lead(lead) => {
                let leader = Leader::start(lead, self.controller.clone(), &self.credentials);
                *self.leader.lock() = Some(leader);
            }
            Command::Shared(shared) => {
                self.leader.lock().iter().for_each(|leader| leader.relay(&shared));
                self.member.take(&shared, handle_command)?;
            }
            Command::Code(chunk) => {
                self.leader.lock().iter().for_each(|leader| leader.relay_code(&chunk));
                handle_command(Command::Code(chunk));
            }
            command => handle_command(command),
        }
        Ok(())
    }

    /// Serves a connection from the leader until it ends. `handle_command` gets `None` at the end of each
    /// batch.
    pub async fn follow(
        &self,
        (inbox, outbox): (Inbox, Outbox),
        handle_command: impl FnMut(Option<Command>),
    ) {
        self.member.follow(inbox, outbox, handle_command).await;
    }

    /// Reports the end of an op, by way of the leader if that is how it came.
    pub fn answer(&self, op: OpId, report: &Report, payload: &[u8]) {
        let is_plain = matches!(report, Report::Done { .. }) && payload.is_empty();
        let is_left = |leader: &Leader| leader.answer_with_members(op, report);
        if !(is_plain && self.leader.lock().as_ref().is_some_and(is_left)) {
            self.member.answer(op, report, payload);
        }
    }
}
