//! Keeps a script from running far ahead of its workers.
//!
//! A client without the package is slowed by not reading its requests, which also stops its
//! callbacks' requests and Ctrl-C. The package asks here instead, before each run of launches.

use byway_controller::Grant;
use byway_link::{Result, SessionId};
use tokio::time::timeout;

use crate::execute::Code;
use crate::hub::Hub;
use crate::session::CALLBACK_PATIENCE;

/// Waits until the thread with this stream may launch again, and gives how often.
pub async fn grant(hub: &Hub, id: SessionId, stream: u64) -> Result<u64> {
    // The launches that the thread made before it asked must be counted.
    let gathering = hub.lock().open(id)?.gathering.clone();
    gathering.end().await;
    loop {
        let (wait, room) = {
            let state = &mut *hub.lock();
            let room = state.open(id)?.room.clone().notified_owned();
            let programs =
                state.sessions[&id].executables.values().filter_map(|it| match it.code {
                    Code::Xla(program, _) => Some(program),
                    Code::Plugin(_) => None,
                });
            match state.controller.grant(id, stream, programs) {
                Grant::After(wait) => (Some(state.outcome(wait)), room),
                // Copies and uploads can fill a session as well.
                Grant::Launches(_)
                    if state.controller.is_full(id) && !state.may_wait_for_itself(id) =>
                {
                    (None, room)
                }
                Grant::Launches(count) => return Ok(count),
            }
        };
        match wait {
            Some(wait) => drop(wait.await),
            None => drop(timeout(CALLBACK_PATIENCE, room).await),
        }
    }
}
