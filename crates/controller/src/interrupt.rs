//! Ctrl-C: a session gives up its queued work and goes on.

use byway_link::{Error, OpId, SessionId};

use crate::Controller;
use crate::ops::{Kind, Op};

impl Controller {
    /// Fails the session's ops that the workers have not been sent. Those that they have keep their
    /// results, so that a loop which waits for each step does not lose its state.
    ///
    /// Returns a mark. Launches from before the mark `earlier` fail too, if they are still under way.
    pub fn interrupt(&mut self, session: SessionId, earlier: OpId, error: &Error) -> OpId {
        let is_stale = |id: OpId, op: &Op| id <= earlier && matches!(op.kind, Kind::Launch { .. });
        let own = self.ops.live.iter().filter(|(_, op)| op.session == session);
        let mut unwanted: Vec<OpId> =
            own.filter(|(id, op)| !op.is_sent() || is_stale(**id, op)).map(|(id, _)| *id).collect();
        unwanted.sort_unstable();
        unwanted.into_iter().for_each(|id| self.fail(id, error.clone()));
        OpId(self.last_id)
    }
}
