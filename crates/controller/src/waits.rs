//! Waits for ops and arrays. A wait outlasts a loss for as long as a recovery may undo that.

use std::collections::VecDeque;

use byway_protocol::{Error, OpId, Result, SessionId, Shards};
use rustc_hash::FxHashMap;

use crate::executables::RunEnd;
use crate::recovery::{JobStep, Outcome};
use crate::{Array, Controller, RequestId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WaitId(u64);

/// What follows when a wait ends.
#[derive(Debug, Clone, Copy)]
pub enum AfterWait {
    Respond(RequestId),
    Grant { session: SessionId, id: RequestId, stream: u64 },
    EndRun(RunEnd),
    Plan(RequestId),
    Job(JobStep),
}

#[derive(Default)]
pub struct Waits {
    /// For each wait that has not ended, how many things it still needs.
    open: FxHashMap<WaitId, (usize, AfterWait)>,
    pub ended: VecDeque<(AfterWait, Result<()>)>,
}

impl Waits {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.ended.is_empty()
    }

    /// Notes that one of the things that a wait needs has ended. An error ends the whole wait.
    pub fn advance(&mut self, wait: WaitId, error: Option<&Error>) {
        let Some((needed, next)) = self.open.get_mut(&wait) else { return };
        *needed -= 1;
        if *needed == 0 || error.is_some() {
            self.ended.push_back((*next, error.cloned().map_or(Ok(()), Err)));
            self.open.remove(&wait);
        }
    }

    /// Has a wait need one thing more. Returns false if it has ended already.
    fn extend(&mut self, wait: WaitId) -> bool {
        self.open.get_mut(&wait).map(|(needed, _)| *needed += 1).is_some()
    }
}

impl Controller {
    /// Waits until these ops have succeeded and these arrays have their values, or one has failed.
    pub(crate) fn wait(
        &mut self,
        session: SessionId,
        ops: Vec<OpId>,
        arrays: &[Array],
        next: AfterWait,
    ) {
        let wait = WaitId(self.next_id());
        self.waits.open.insert(wait, (1, next));
        ops.into_iter().for_each(|op| self.wait_for_op(session, wait, op));
        self.wait_for_shards(session, wait, arrays.iter().map(|array| &array.shards));
        self.waits.advance(wait, None);
    }

    pub(crate) fn wait_for_shards<'a>(
        &mut self,
        session: SessionId,
        wait: WaitId,
        all: impl Iterator<Item = &'a Shards>,
    ) {
        let mut producers = Vec::new();
        for shards in all {
            let Err(error) = self.buffers.inspect(shards, self.topology(), &mut producers) else {
                continue;
            };
            if !self.waits.extend(wait) {
                return;
            }
            match self.recoveries.get_mut(&session).filter(|_| error.is_recoverable) {
                Some(recovery) => {
                    self.buffers.hold(shards);
                    recovery.park(wait, Some(shards.clone()));
                }
                None => return self.waits.advance(wait, Some(&error)),
            }
        }
        producers.into_iter().for_each(|op| self.wait_for_op(session, wait, op));
    }

    fn wait_for_op(&mut self, session: SessionId, wait: WaitId, id: OpId) {
        if !self.waits.extend(wait) {
            return;
        }
        let first = self.first_attempt(id);
        let entry = self.recoveries.get_mut(&session).and_then(|own| own.entry_mut(first));
        let id = match entry {
            None => id,
            Some(entry) => match &entry.outcome {
                Outcome::Withheld(_) => return entry.rare().waits.push(wait),
                Outcome::Failed(error) => return self.waits.advance(wait, Some(error)),
                Outcome::Pending | Outcome::Done => entry.op,
            },
        };
        match self.ops.live.get_mut(&id) {
            Some(op) if op.error.is_none() => op.waits.push(wait),
            op => self.waits.advance(wait, op.and_then(|op| op.error.as_ref())),
        }
    }
}
