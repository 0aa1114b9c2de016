//! The controller's part in `--snapshot-dir`: it makes the folder, has each new worker try it, and
//! removes files. The workers write and read them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use byway_checkpoint::SnapshotFolder;
use byway_controller::{Event, MembershipChange};
use byway_protocol::{Code, Result, WorkerId, WorkerRequest};
use byway_transport::blocking;
use parking_lot::Mutex;
use tokio::sync::broadcast::error::RecvError;

use crate::driver::Driver;

/// How long a controller that is stopping waits for the folder to be removed.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(8);

/// Makes this cluster's folder in `base`.
pub async fn open(driver: &Driver, base: String) -> Result<()> {
    let name = format!("byway-{:016x}", getrandom::u64().map_err(std::io::Error::other)?);
    let mut changes = driver.read(|core| core.membership.subscribe());
    let location = blocking(move || SnapshotFolder::create(&base, &name)).await?;
    driver.handle(Event::SnapshotFolder(location.clone()));
    let (driver, reported) = (driver.clone(), Arc::default());
    tokio::spawn(async move {
        loop {
            match changes.recv().await {
                Ok(MembershipChange::Up(worker)) => {
                    let reported = Arc::clone(&reported);
                    tokio::spawn(check(driver.clone(), worker, location.clone(), reported));
                }
                Ok(_) | Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return,
            }
        }
    });
    Ok(())
}

/// Removes files in the background. Whatever stays goes with the folder.
pub fn remove(location: String, names: Vec<String>) {
    tokio::task::spawn_blocking(move || {
        SnapshotFolder::open(&location, Arc::default()).map(|folder| folder.remove(&names))
    });
}

/// Removes the folder, if there is one.
pub async fn close(driver: &Driver) {
    let location = driver.read(|core| core.controller().snapshot_folder().map(String::from));
    let Some(location) = location else { return };
    let own = location.clone();
    let removal = blocking(move || SnapshotFolder::destroy(&own));
    match tokio::time::timeout(REMOVAL_TIMEOUT, removal).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::warn!("cannot remove {location}: {error}"),
        Err(_) => tracing::warn!("cannot remove {location}: its storage does not answer"),
    }
}

/// Warns long before the folder is needed, and only once for each host.
async fn check(
    driver: Driver,
    worker: WorkerId,
    location: String,
    reported: Arc<Mutex<HashSet<String>>>,
) {
    let host = driver.read(|core| {
        let joined = core.controller().slots()[worker.index()].registration.as_ref();
        joined.map(|joined| joined.host.clone()).unwrap_or_default()
    });
    if let Err(error) = driver.ask(worker, WorkerRequest::CheckSnapshotFolder(location)).await
        && !matches!(error.code, Code::DataLoss | Code::Unavailable)
        && reported.lock().insert(host.clone())
    {
        tracing::warn!("worker {worker} on {host} cannot use --snapshot-dir: {error}");
    }
}
