//! How far one thread of a client may run ahead of its workers.
//!
//! The queue of each worker may hold about two seconds of the thread's work, or 32 launches if that
//! is more. The controller cannot know what the thread will launch next, so it grants as many
//! launches as would fit if each were the slowest program that the thread could launch.

use byway_link::{OpId, ProgramId, SessionId};

use crate::ops::{Kind, Op};
use crate::{Controller, WaitId};

/// The estimated work that one thread may have unfinished on a worker.
const BUDGET_MICROS: u64 = 2_000_000;

/// However slow they are, this many launches fit the budget.
pub const MIN_LAUNCHES_AHEAD: u64 = 32;

/// However fast they are, no more than this many fit it.
const MAX_LAUNCHES_AHEAD: u64 = 1024;

/// The answer to a thread that has used up its grant.
#[derive(Debug, PartialEq, Eq)]
pub enum Grant {
    /// It may make this many launches, and must then ask again.
    Launches(u64),
    /// It is too far ahead, and must ask again when this wait has ended.
    After(WaitId),
}

impl Controller {
    /// Decides how many more launches the thread with this execution stream may make. `programs`
    /// are those that its session has loaded.
    pub fn grant(
        &mut self,
        session: SessionId,
        stream: u64,
        programs: impl Iterator<Item = ProgramId>,
    ) -> Grant {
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
            return Grant::Launches((BUDGET_MICROS - load) / slowest);
        }
        // Waiting for an eighth of the queue saves a round trip for each launch.
        let is_in_the_way = |op: &Op| op.workers.iter().any(|worker| loads[worker.index()] == load);
        let mut ahead: Vec<OpId> =
            queued.iter().filter(|(_, op, _)| is_in_the_way(op)).map(|q| q.0).collect();
        ahead.sort_unstable();
        Grant::After(self.wait_for_ops(&[ahead[ahead.len() / 8]]))
    }

    /// What an op counts against a stream's budget. A task in the stream's lane is a call of
    /// colocated Python, which may take any time.
    fn cost_to(&self, stream: u64, op: &Op) -> Option<u64> {
        match op.kind {
            _ if op.error.is_some() => None,
            Kind::Launch { program, stream: own, .. } if own == stream => {
                Some(cost(self.programs[&program].micros))
            }
            Kind::Feature { lane } if lane == Some(stream) => Some(cost(None)),
            _ => None,
        }
    }
}

/// A program that has not been timed yet counts as a slow one.
fn cost(micros: Option<u64>) -> u64 {
    let (least, most) = (BUDGET_MICROS / MAX_LAUNCHES_AHEAD, BUDGET_MICROS / MIN_LAUNCHES_AHEAD);
    micros.unwrap_or(most).clamp(least, most)
}
