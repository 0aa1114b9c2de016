//! The modules that every worker imports, such as those that register FFI kernels.
//!
//! A worker asks for the list before it reports that it is ready, so a replacement has them all.

use std::time::Duration;

use bytes::Bytes;
use byway_link::{COLOCATED, Code, ColocatedQuery, Import, Query, Result, SessionId, encode};
use futures_util::future::join_all;

use crate::Server;
use crate::hub::{Hub, State};

const STARTING_STEP: Duration = Duration::from_millis(20);

/// The cluster's own. Those of a session are wanted for as long as it lasts.
#[derive(Default)]
pub struct Imports(Vec<String>);

impl Server {
    /// Has every worker that joins import these modules from its own machine.
    pub fn import(&self, modules: Vec<String>) {
        self.hub.lock().imports = Imports(modules);
    }
}

impl State {
    /// The answer to a worker that starts.
    pub fn wanted_imports(&self) -> Bytes {
        let mut all: Vec<_> = self.imports.0.iter().cloned().map(Import::Local).collect();
        for (&id, session) in &self.sessions {
            all.extend(session.script.imports.iter().map(|one| Import::Shipped(id, one.clone())));
        }
        encode(&all)
    }
}

/// Imports a module on all workers, and on later ones unless that fails.
pub async fn add(hub: &Hub, id: SessionId, request: Bytes) -> Result<()> {
    hub.lock().script(id)?.imports.push(request.clone());
    let mut entry = Entry { hub, id, request: Some(request.clone()) };
    // One that is starting may have asked for the list already.
    let is_starting = || {
        let seats = &hub.lock().roster.seats;
        seats.iter().any(|seat| seat.occupant.as_ref().is_some_and(|occupant| !occupant.is_up))
    };
    while is_starting() {
        tokio::time::sleep(STARTING_STEP).await;
    }
    let body = encode(&ColocatedQuery::Import(Import::Shipped(id, request)));
    let up: Vec<_> = hub.lock().roster.up().collect();
    let ask = |&worker| hub.query(worker, Query::Feature(COLOCATED.into(), body.clone()));
    let mut errors = join_all(up.iter().map(ask)).await.into_iter().filter_map(Result::err);
    match errors.next() {
        None => entry.request = None,
        Some(error) if error.code == Code::DataLoss => return Err(error.context("DATA_LOSS")),
        Some(error) => return Err(error),
    }
    Ok(())
}

/// Takes an import off its session's list again, if it fails or its caller hangs up.
struct Entry<'a> {
    hub: &'a Hub,
    id: SessionId,
    request: Option<Bytes>,
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        if let Ok(script) = self.hub.lock().script(self.id)
            && let Some(index) =
                script.imports.iter().rposition(|r| Some(r) == self.request.as_ref())
        {
            script.imports.remove(index);
        }
    }
}
