//! Tells a client when a worker has gone or come.

use bytes::Bytes;
use byway_link::{Result, SessionId};
use tokio::sync::oneshot;

use super::ended;
use crate::hub::{Hub, State};

/// How often that has happened, and a byte for whether all are up. Waits while the count is `known`.
pub async fn news(hub: &Hub, id: SessionId, known: Option<u64>) -> Result<Bytes> {
    let (sender, changed) = oneshot::channel();
    {
        let mut state = hub.lock();
        match known == Some(state.roster.changes) {
            true => state.script(id)?.roster_readers.push(sender),
            false => drop(sender.send(())),
        }
    }
    changed.await.map_err(|_| ended())?;
    let roster = &hub.lock().roster;
    let is_whole = roster.up().count() == roster.seats.len();
    Ok([&roster.changes.to_le_bytes()[..], &[is_whole.into()]].concat().into())
}

impl State {
    pub fn announce_roster_change(&mut self) {
        self.roster.changes += 1;
        let readers = self.sessions.values_mut().flat_map(|it| it.script.roster_readers.drain(..));
        readers.for_each(|reader| _ = reader.send(()));
    }
}
