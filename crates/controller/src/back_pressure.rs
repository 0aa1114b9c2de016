//! How far a client may run ahead of its workers.
//!
//! A session that is *full* is not read. That also stops its callbacks' requests and Ctrl-C, so the
//! client package asks for a *grant* before each run of launches instead. The queue of each worker
//! may hold about two seconds of a thread's work, or 32 launches if that is more. The controller
//! cannot know what the thread will launch next, so it grants as many launches as would fit if each
//! were the slowest program that the thread could launch.

use std::time::Duration;

use byway_protocol::{OpId, SessionId};

use crate::ops::{Kind, Op};
use crate::parked::Condition;
use crate::sessions::ended;
use crate::waits::AfterWait;
use crate::{Controller, RequestId, Response};

/// A client that is held back may hold the GIL that its callbacks need, or a callback may have sent
/// a request itself. So while a callback has waited this long, a full session is read on, slowly,
/// until it has `MOST_OPS`. A client that paces itself is read at full speed until then.
pub const CALLBACK_DELAY: Duration = Duration::from_millis(50);
const MOST_OPS: usize = 1 << 17;

/// The estimated work that one thread may have unfinished on a worker.
const BUDGET_MICROS: u64 = 2_000_000;

/// However slow they are, this many launches fit the budget.
pub const MIN_LAUNCHES_AHEAD: u64 = 32;

/// However fast they are, no more than this many fit it.
const MAX_LAUNCHES_AHEAD: u64 = 1024;

impl Controller {
    /// Whether the session's requests must not be read before a [`Read`](crate::Request::Read) has
    /// been answered.
    pub fn must_pause(&self, session: SessionId) -> bool {
        let is_spared = || self.sessions[&session].is_paced && self.can_take_more(session);
        self.drains.is_holding
            || (self.is_full(session, None) && (self.is_suspending() || !is_spared()))
    }

    /// Whether the session has no room for more work, or none for that of one thread.
    pub(crate) fn is_full(&self, session: SessionId, stream: Option<u64>) -> bool {
        let recovery = self.recoveries.get(&session);
        self.sessions.get(&session).is_some_and(|own| own.full)
            || recovery.is_some_and(|own| {
                own.holds_back(&self.config.limits, stream) || self.is_suspending()
            })
    }

    fn can_take_more(&self, session: SessionId) -> bool {
        let logged = self.recoveries.get(&session).map_or(0, |recovery| recovery.logged_ops());
        self.sessions[&session].unfinished.max(logged) < MOST_OPS
    }

    /// Whether a full session may be held up by nothing but its own callbacks, and has room to go on.
    pub(crate) fn may_overfill(&self, session: SessionId) -> bool {
        let own = &self.sessions[&session];
        let queues = [own.callback_queue, own.module_queue].into_iter().flatten();
        let mut calls = queues.filter_map(|queue| self.callbacks.oldest_call(queue));
        self.can_take_more(session) && calls.any(|since| self.now - since >= CALLBACK_DELAY)
    }

    /// Answers with how many more launches the thread with this execution stream may make, as soon
    /// as it may make any.
    pub(crate) fn grant(&mut self, session: SessionId, id: RequestId, stream: u64) {
        let Some(client) = self.sessions.get(&session) else {
            return self.respond(id, Err(ended()));
        };
        let programs = client.executables.values().filter_map(|executable| executable.program);
        let own = self.ops.live.iter().filter(|(_, op)| op.session == session);
        let queued: Vec<_> =
            own.filter_map(|(&id, op)| Some((id, op, self.cost_to(stream, op)?))).collect();
        let mut loads = vec![0; self.workers.len()];
        for (_, op, cost) in &queued {
            op.workers.iter().for_each(|worker| loads[worker.index()] += cost);
        }
        let measured = programs.filter_map(|program| self.programs.get(&program)?.micros);
        let costs = measured.map(|micros| cost(Some(micros))).chain(queued.iter().map(|q| q.2));
        let slowest = costs.max().unwrap_or(cost(None));
        let load = loads.iter().copied().max().unwrap_or(0);
        if load + slowest <= BUDGET_MICROS {
            // Copies and uploads can fill a session as well.
            if self.is_full(session, Some(stream)) && !self.may_overfill(session) {
                return self.park(session, id, Condition::HasRoom { stream }, None);
            }
            return self.respond(id, Ok(Response::Count((BUDGET_MICROS - load) / slowest)));
        }
        // Waiting for an eighth of the queue saves a round trip for each launch.
        let is_in_the_way = |op: &Op| op.workers.iter().any(|worker| loads[worker.index()] == load);
        let mut ahead: Vec<OpId> =
            queued.iter().filter(|(_, op, _)| is_in_the_way(op)).map(|q| q.0).collect();
        ahead.sort_unstable();
        let next = AfterWait::Grant { session, id, stream };
        self.wait(session, vec![ahead[ahead.len() / 8]], &[], next);
    }

    /// What an op counts against a stream's budget. A task in the stream's lane is a call of
    /// colocated Python, which may take any time.
    fn cost_to(&self, stream: u64, op: &Op) -> Option<u64> {
        match op.kind {
            _ if op.error.is_some() => None,
            Kind::Launch { program, stream: own, .. } if own == stream => {
                Some(cost(self.programs[&program].micros))
            }
            Kind::Feature { lane, .. } if lane == Some(stream) => Some(cost(None)),
            _ => None,
        }
    }
}

/// A program that has not been timed yet counts as a slow one.
fn cost(micros: Option<u64>) -> u64 {
    let (least, most) = (BUDGET_MICROS / MAX_LAUNCHES_AHEAD, BUDGET_MICROS / MIN_LAUNCHES_AHEAD);
    micros.unwrap_or(most).clamp(least, most)
}
