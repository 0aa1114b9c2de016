//! Ctrl-C. The first only sets a mark. A second, while work from before the mark is unfinished,
//! drops the session's queue.

use byway_link::{Error, OpId, SessionId};

use crate::Controller;
use crate::ops::{Kind, Op};

impl Controller {
    /// No op that has been submitted so far has a higher id than this.
    pub fn mark(&self) -> OpId {
        OpId(self.last_id)
    }

    /// How many of the session's launches from before `mark` have no outcome yet.
    pub fn launches_before(&self, session: SessionId, mark: OpId) -> usize {
        let own = self.ops.live.iter().filter(|(_, op)| op.session == session);
        own.filter(|(id, op)| op.error.is_none() && is_launch_before(mark, **id, op)).count()
    }

    /// Fails the session's ops that the workers have not been sent, and its launches from before
    /// `mark` even if they are under way.
    pub fn interrupt(&mut self, session: SessionId, mark: OpId, error: &Error) {
        let own = self.ops.live.iter().filter(|(_, op)| op.session == session);
        let unwanted = own.filter(|(id, op)| !op.is_sent() || is_launch_before(mark, **id, op));
        let mut unwanted: Vec<OpId> = unwanted.map(|(id, _)| *id).collect();
        unwanted.sort_unstable();
        unwanted.into_iter().for_each(|id| self.fail(id, error.clone()));
    }
}

fn is_launch_before(mark: OpId, id: OpId, op: &Op) -> bool {
    id <= mark && matches!(op.kind, Kind::Launch { .. })
}
