//! Ctrl-C. The first only sets a mark. A second, while work from before the mark is unfinished,
//! drops the session's queue.

use byway_protocol::{Error, OpId, Result, SessionId};

use crate::effects::Selection;
use crate::ops::{Kind, Op};
use crate::{Controller, Effect};

impl Controller {
    /// No op that has been submitted so far has a higher id than this.
    pub fn newest_op(&self) -> OpId {
        OpId(self.last_id)
    }

    pub(crate) fn mark(&mut self, session: SessionId) -> Result<()> {
        let newest = self.newest_op();
        let own = self.session(session)?;
        own.mark = (newest, own.effects.mark());
        Ok(())
    }

    /// How many launches and colocated calls from before the mark have no outcome yet, and how
    /// many ops wait for a recovery.
    pub(crate) fn backlog(&self, session: SessionId) -> usize {
        let Some(own) = self.sessions.get(&session) else { return 0 };
        let (newest, mark) = own.mark;
        let ops =
            self.ops.live.iter().filter(|(_, op)| op.session == session && op.error.is_none());
        let effects = own.effects.unfinished(Selection { mark, stream: None });
        let recovery = self.recoveries.get(&session);
        ops.filter(|(id, op)| is_launch_before(newest, **id, op)).count()
            + recovery.map_or(0, |recovery| recovery.withheld_through(newest))
            + effects.filter(|&effect| effect == Effect::Colocated).count()
    }

    /// Fails the session's ops that the workers have not been sent, and its launches from before
    /// the mark even if they are under way.
    pub(crate) fn interrupt(&mut self, session: SessionId, error: &Error) -> Result<()> {
        let (mark, _) = self.session(session)?.mark;
        self.give_up(session, "Ctrl-C ended the wait");
        let own = self.ops.live.iter().filter(|(_, op)| op.session == session);
        let unwanted = own.filter(|(id, op)| !op.is_sent() || is_launch_before(mark, **id, op));
        let mut unwanted: Vec<OpId> = unwanted.map(|(id, _)| *id).collect();
        unwanted.sort_unstable();
        unwanted.into_iter().for_each(|id| self.fail(id, error.clone()));
        Ok(())
    }
}

fn is_launch_before(mark: OpId, id: OpId, op: &Op) -> bool {
    op.entry.unwrap_or(id) <= mark && matches!(op.kind, Kind::Launch { .. })
}
