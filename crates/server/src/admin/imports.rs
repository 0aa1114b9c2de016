//! Imports one of a script's modules on all workers, and on later ones unless that fails.

use std::time::Duration;

use bytes::Bytes;
use byway_protocol::{
    COLOCATED, Code, ColocatedRequest, Import, Result, SessionId, WorkerState, encode,
};
use futures_util::future::join_all;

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
    let ask = |worker| driver.ask_feature(worker, COLOCATED, body.clone());
    let replies = join_all(driver.up_workers().into_iter().map(ask)).await;
    match replies.into_iter().find_map(Result::err) {
        None => entry.request = None,
        Some(error) if error.code == Code::DataLoss => return Err(error.context("DATA_LOSS")),
        Some(error) => return Err(error),
    }
    Ok(())
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        if let Some(request) = &self.request {
            self.driver.update(|core| core.imports.remove(self.session, request));
        }
    }
}
