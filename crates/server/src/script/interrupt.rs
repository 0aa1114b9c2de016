//! Ctrl-C in a client.
//!
//! The client may be held back, with thousands of requests that have not been read. So the client
//! package first has the session read on ([`hurry`]), then compiles a [`Fence`], whose answer shows
//! that all earlier requests have arrived, and only then calls [`interrupt`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_array::{DeviceId, DeviceList};
use byway_controller::Array;
use byway_ifrt::Ticket;
use byway_link::{COLOCATED, Code, ColocatedQuery, Error, OpId, Query, Result, SessionId, encode};
use tokio::sync::Notify;

use crate::hub::{Hub, State};
use crate::plan::{Plan, Planner};

/// For how long a full session is read on.
const HURRY: Duration = Duration::from_secs(1);

/// Work that ends within this time is not dropped.
const GRACE: Duration = Duration::from_millis(250);
const GRACE_STEP: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Interrupts {
    /// How many there have been.
    pub count: u64,
    /// The controller's mark of the last.
    mark: OpId,
    hurried: Option<Instant>,
    compiles: Arc<Notify>,
}

impl Interrupts {
    /// Whether the session is to be read on although it is full.
    pub fn is_hurried(&self) -> bool {
        self.hurried.is_some_and(|since| since.elapsed() < HURRY)
    }
}

/// A program that does nothing.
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

pub fn hurry(hub: &Hub, id: SessionId) -> Result<()> {
    let mut state = hub.lock();
    state.script(id)?.interrupts.hurried = Some(Instant::now());
    state.session(id).room.notify_waiters();
    Ok(())
}

pub fn cancel_compiles(hub: &Hub, id: SessionId) -> Result<()> {
    hub.lock().script(id)?.interrupts.compiles.notify_waiters();
    Ok(())
}

/// Drops the session's queued work and ends its colocated calls. The reply is empty if it had none.
pub async fn interrupt(hub: &Hub, id: SessionId) -> Result<Bytes> {
    hub.lock().script(id)?.interrupts.hurried = None;
    let began = Instant::now();
    while hub.lock().controller.session_size(id).1 > 0 {
        if began.elapsed() >= GRACE {
            return drop_work(&mut hub.lock(), id).map(|()| "dropped".into());
        }
        tokio::time::sleep(GRACE_STEP).await;
    }
    Ok(Bytes::new())
}

fn drop_work(state: &mut State, id: SessionId) -> Result<()> {
    let earlier = state.script(id)?.interrupts.mark;
    let mark = state.controller.interrupt(id, earlier, &interrupted());
    let interrupts = &mut state.script(id)?.interrupts;
    (interrupts.mark, interrupts.count) = (mark, interrupts.count + 1);
    let body = encode(&ColocatedQuery::Interrupt(id, interrupts.count));
    for worker in state.roster.up().collect::<Vec<_>>() {
        drop(state.roster.query(worker, Query::Feature(COLOCATED.into(), body.clone())));
    }
    Ok(())
}

fn interrupted() -> Error {
    Error::new(Code::Cancelled, "Ctrl-C dropped the work that was to make this result")
}
