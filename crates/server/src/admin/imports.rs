//! Imports one of a script's modules on all workers, and on later ones unless that fails.

use std::time::Duration;

use bytes::Bytes;
use byway_controller::{Config, Event};
use byway_protocol::{
    COLOCATED, Code, ColocatedRequest, Error, Import, Result, SessionId, WorkerId, WorkerState,
    encode,
};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::driver::{Core, Driver};

const STARTING_STEP: Duration = Duration::from_millis(20);

/// Takes an import off the list again, if it fails or its caller hangs up.
struct Entry<'a> {
    driver: &'a Driver,
    session: SessionId,
    request: Option<Bytes>,
}

pub async fn add(driver: &Driver, session: SessionId, request: Bytes) -> Result<()> {
    driver.update(|core| core.imports.add(session, request.clone()));
    let mut entry = Entry { driver, session, request: Some(request.clone()) };
    // One that is starting may have asked for the list already.
    let is_starting = |core: &Core| {
        core.controller().slots().iter().any(|slot| slot.state == WorkerState::Starting)
    };
    while driver.read(is_starting) {
        tokio::time::sleep(STARTING_STEP).await;
    }
    let body = encode(&ColocatedRequest::Import(Import::Shipped(session, request)));
    let ask = |worker| {
        watch(driver, session, worker, driver.ask_feature(worker, COLOCATED, body.clone()))
    };
    let replies = join_all(driver.up_workers().into_iter().map(ask)).await;
    match replies.into_iter().find_map(Result::err) {
        None => entry.request = None,
        Some(error) if error.code == Code::DataLoss => return Err(error.context("DATA_LOSS")),
        Some(error) => return Err(error),
    }
    Ok(())
}

/// Warns of an import that does not end, as behind a thread that holds the GIL, and enforces the
/// deadline. An honest import may take longer than a step, so that never comes before the warning.
async fn watch(
    driver: &Driver,
    session: SessionId,
    worker: WorkerId,
    reply: impl Future<Output = Result<Bytes>>,
) -> Result<Bytes> {
    let Config { stall_warning, launch_deadline, .. } = driver.options().cluster;
    let stall = |waited: Duration| {
        let seconds = waited.as_secs_f32();
        format!("--worker-import of client {session} has waited {seconds:.0} s for worker {worker}")
    };
    let mut reply = std::pin::pin!(reply);
    if let Ok(reply) = timeout(stall_warning, &mut reply).await {
        return reply;
    }
    tracing::warn!("{}", stall(stall_warning));
    let Some(deadline) = launch_deadline.map(|deadline| deadline.max(stall_warning)) else {
        return reply.await;
    };
    if let Ok(reply) = timeout(deadline - stall_warning, &mut reply).await {
        return reply;
    }
    let message = format!("{}, which is past --launch-deadline", stall(deadline));
    driver.handle(Event::Stuck(worker, message.clone()));
    // If the worker was given up, the reply is its loss, and the import is tried again.
    reply.now_or_never().unwrap_or(Err(Error::new(Code::Aborted, message)))
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        if let Some(request) = &self.request {
            self.driver.update(|core| core.imports.remove(self.session, request));
        }
    }
}
