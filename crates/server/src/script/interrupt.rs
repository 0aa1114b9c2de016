//! Ctrl-C in a client.
//!
//! At the first, the client package calls [`mark`] and then waits with [`settle`]. Another Ctrl-C
//! during that wait makes it call [`interrupt`].

use std::sync::Arc;
use std::time::Duration;

use byway_array::{DeviceId, DeviceList};
use byway_controller::Array;
use byway_ifrt::Ticket;
use byway_link::{COLOCATED, Code, ColocatedQuery, Error, OpId, Query, Result, SessionId, encode};
use tokio::sync::Notify;

use super::effects::{Effect, Selection};
use crate::hub::{Hub, State};
use crate::plan::{Plan, Planner};

/// How often [`settle`] looks at the queue.
const POLL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Interrupts {
    /// How often the queue has been dropped.
    pub count: u64,
    /// The newest op and the newest effect at the last first Ctrl-C.
    mark: (OpId, u64),
    compiles: Arc<Notify>,
}

/// A program that does nothing. The answer to its compile request shows the client that all its
/// earlier requests have been taken.
pub struct Fence;

impl Planner for Fence {
    fn name(&self) -> String {
        "fence".into()
    }

    fn devices(&self) -> DeviceList {
        DeviceList::single(DeviceId(0))
    }

    fn plan(&self, _: &mut Plan<'_>, _: Vec<Array>) -> Result<Vec<Array>> {
        Ok(Vec::new())
    }
}

/// Runs `answer`, which answers a request that the client cannot stop waiting for.
pub fn unless_cancelled(
    hub: &Arc<Hub>,
    state: &mut State,
    (id, ticket): (SessionId, Ticket),
    answer: impl Future<Output = ()> + Send + 'static,
) {
    let (hub, compiles) = (hub.clone(), state.session(id).script.interrupts.compiles.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = answer => {}
            () = compiles.notified() => hub.lock().respond(id, ticket, Err(interrupted())),
        }
    });
}

pub fn cancel_compiles(hub: &Hub, id: SessionId) -> Result<()> {
    hub.lock().script(id)?.interrupts.compiles.notify_waiters();
    Ok(())
}

/// Notes which work was queued at a first Ctrl-C.
pub fn mark(state: &mut State, id: SessionId) -> Result<()> {
    let op = state.controller.mark();
    let script = state.script(id)?;
    script.interrupts.mark = (op, script.effects.mark());
    Ok(())
}

/// How many launches and colocated calls from before the mark are unfinished.
pub fn backlog(state: &mut State, id: SessionId) -> Result<usize> {
    let script = state.script(id)?;
    let (op, mark) = script.interrupts.mark;
    let effects = script.effects.unfinished(Selection { mark, stream: None });
    let calls = effects.filter(|&effect| effect == Effect::Colocated).count();
    Ok(calls + state.controller.launches_before(id, op))
}

/// Waits until there is no [`backlog`].
pub async fn settle(hub: &Hub, id: SessionId) -> Result<()> {
    while backlog(&mut hub.lock(), id)? > 0 {
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

/// Drops the session's queued work and ends its colocated calls.
pub fn interrupt(state: &mut State, id: SessionId) -> Result<()> {
    let (mark, _) = state.script(id)?.interrupts.mark;
    state.controller.interrupt(id, mark, &interrupted());
    let interrupts = &mut state.script(id)?.interrupts;
    interrupts.count += 1;
    let body = encode(&ColocatedQuery::Interrupt(id, interrupts.count));
    for worker in state.roster.up().collect::<Vec<_>>() {
        drop(state.roster.query(worker, Query::Feature(COLOCATED.into(), body.clone())));
    }
    Ok(())
}

fn interrupted() -> Error {
    Error::new(Code::Cancelled, "Ctrl-C dropped the work that was to make this result")
}
