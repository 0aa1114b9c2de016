//! Requests that wait for the state of their session, or for a timeout.

use std::time::{Duration, Instant};

use byway_protocol::SessionId;

use crate::back_pressure::CALLBACK_DELAY;
use crate::effects::Selection;
use crate::sessions::ended;
use crate::{Controller, RequestId, Response, Timer};

#[derive(Default)]
pub struct Parked {
    requests: Vec<ParkedRequest>,
    /// Whether anything has happened that one of them may be waiting for.
    pub may_move: bool,
}

struct ParkedRequest {
    session: SessionId,
    id: RequestId,
    condition: Condition,
    until: Option<Instant>,
}

#[derive(Clone, Copy)]
pub enum Condition {
    /// The session's requests may be read again.
    Readable,
    /// The session is no longer full, so that this thread can have a grant.
    HasRoom {
        stream: u64,
    },
    EffectsEnded(Selection),
    /// The work from before a first Ctrl-C has ended.
    Settled,
}

impl Parked {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }
}

impl Controller {
    /// A session that is held back is looked at again and again, and has no timeout of its own.
    pub(crate) fn park(
        &mut self,
        session: SessionId,
        id: RequestId,
        condition: Condition,
        timeout: Option<Duration>,
    ) {
        let is_held_back = matches!(condition, Condition::Readable | Condition::HasRoom { .. });
        let timeout = if is_held_back { Some(CALLBACK_DELAY) } else { timeout };
        let until = timeout.and_then(|timeout| self.now.checked_add(timeout));
        self.timers.extend(until.map(|until| (until, Timer::Parked)));
        self.parked.requests.push(ParkedRequest { session, id, condition, until });
        self.parked.may_move = true;
    }

    pub(crate) fn review_parked(&mut self) {
        if std::mem::take(&mut self.parked.may_move) && !self.parked.is_empty() {
            for request in std::mem::take(&mut self.parked.requests) {
                self.review(request);
            }
        }
    }

    fn review(&mut self, request: ParkedRequest) {
        let ParkedRequest { session, id, condition, until } = request;
        let Some(own) = self.sessions.get(&session) else { return self.respond(id, Err(ended())) };
        let is_due = until.is_some_and(|until| until <= self.now);
        match condition {
            Condition::Readable
                if !self.must_pause(session) || is_due && self.may_overfill(session) =>
            {
                self.respond(id, Ok(Response::Done))
            }
            Condition::Readable if is_due => self.park(session, id, condition, None),
            Condition::HasRoom { stream } if !self.is_full(session, Some(stream)) || is_due => {
                self.grant(session, id, stream)
            }
            Condition::EffectsEnded(selection)
                if is_due || own.effects.unfinished(selection).next().is_none() =>
            {
                let effects = &mut self.sessions.get_mut(&session).expect("it is open").effects;
                let unfinished = effects.unfinished(selection).count();
                let errors = effects.take_errors(selection.stream);
                errors.iter().for_each(|text| self.note_shown(session, text));
                self.respond(id, Ok(Response::Finished { unfinished, errors }))
            }
            Condition::Settled if is_due || self.backlog(session) == 0 => {
                self.respond(id, Ok(Response::Count(self.backlog(session) as u64)))
            }
            _ => self.parked.requests.push(request),
        }
    }
}
