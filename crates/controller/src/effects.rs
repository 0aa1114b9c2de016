//! A session's work that does more than make arrays: callbacks, colocated calls and saves.
//!
//! A script waits for these before it ends. It is then shown the errors of its colocated calls that
//! it has not met. JAX logs those of callbacks itself, and a save's caller waits for its status.

use std::collections::{BTreeMap, VecDeque};

use byway_protocol::{Code, Error, FIRST_PREFETCH_STREAM, Result, SessionId};

use crate::Controller;

/// How many different errors a session remembers.
const REMEMBERED_ERRORS: usize = 64;

/// What a run does beside making arrays.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// It calls Python in its client.
    Callback,
    /// It calls Python on the workers.
    Colocated,
    /// It writes a checkpoint.
    Save,
}

#[derive(Default)]
pub struct Effects {
    /// With the execution stream of the thread that started each, in the order of their starts.
    unfinished: BTreeMap<u64, (Effect, u64)>,
    started: u64,
    /// Each has the stream of its colocated call until the client has been given it.
    errors: VecDeque<(Error, Option<u64>)>,
}

/// The effects that a wait is for.
#[derive(Clone, Copy)]
pub struct Selection {
    /// Those that had started when [`Effects::mark`] gave this.
    pub mark: u64,
    /// Only the colocated calls of this stream.
    pub stream: Option<u64>,
}

impl Effects {
    /// Gives the number for [`end`](Self::end).
    pub fn start(&mut self, effect: Effect, stream: u64) -> u64 {
        self.started += 1;
        if stream < FIRST_PREFETCH_STREAM {
            self.unfinished.insert(self.started, (effect, stream));
        }
        self.started
    }

    pub fn mark(&self) -> u64 {
        self.started
    }

    pub fn unfinished(
        &self,
        Selection { mark, stream }: Selection,
    ) -> impl Iterator<Item = Effect> {
        let all = self.unfinished.range(..=mark).map(|(_, &entry)| entry);
        all.filter(move |&entry| stream.is_none_or(|stream| entry == (Effect::Colocated, stream)))
            .map(|(effect, _)| effect)
    }

    pub fn end(&mut self, number: u64, result: &Result<()>) {
        if let (Some((Effect::Colocated, stream)), Err(error)) =
            (self.unfinished.remove(&number), result)
            && error.code != Code::Cancelled
        {
            self.remember(error, Some(stream));
        }
    }

    /// The errors of one stream's colocated calls, or of all, that the client has not been given.
    pub fn take_errors(&mut self, stream: Option<u64>) -> Vec<String> {
        let is_wanted = |own: &mut u64| stream.is_none_or(|stream| stream == *own);
        let errors = self.errors.iter_mut();
        errors
            .filter_map(|(error, own)| own.take_if(is_wanted).map(|_| error.to_string()))
            .collect()
    }

    fn remember(&mut self, error: &Error, stream: Option<u64>) -> &mut Option<u64> {
        let known = self.errors.iter().position(|(known, _)| known.message == error.message);
        let index = known.unwrap_or_else(|| {
            if self.errors.len() == REMEMBERED_ERRORS {
                let delivered = self.errors.iter().position(|(_, stream)| stream.is_none());
                self.errors.remove(delivered.unwrap_or(REMEMBERED_ERRORS - 1));
            }
            self.errors.push_back((error.clone(), stream));
            self.errors.len() - 1
        });
        &mut self.errors[index].1
    }
}

impl Controller {
    /// Whether `text` is that of an error which the session's script has been given.
    pub fn was_shown(&self, session: SessionId, text: &str) -> bool {
        let mut errors =
            self.sessions.get(&session).into_iter().flat_map(|own| &own.effects.errors);
        errors.any(|(error, stream)| stream.is_none() && text.contains(&*error.message))
    }

    pub(crate) fn error_shown(&mut self, session: SessionId, error: &Error) {
        self.note_shown(session, &error.message);
        if let Some(session) = self.sessions.get_mut(&session) {
            *session.effects.remember(error, None) = None;
        }
    }
}
