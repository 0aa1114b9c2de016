//! The clients' calibrations. The workers count, and the server keeps the sum of what they have
//! counted, where no lost worker can take it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_calibration::Statistics;
use byway_calibration::launches::{Collect, FEATURE, Reply};
use byway_calibration::sinks::SinkId;
use byway_controller::Event;
use byway_protocol::{Code, Error, Result, decode, encode};
use futures_util::future::try_join_all;
use parking_lot::Mutex;

use crate::driver::Driver;

/// A loss makes the programs of about this much time run again.
const BETWEEN_ROUNDS: Duration = Duration::from_secs(1);

/// How often a reader looks whether those have run.
const RECOVERY_STEP: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Calibrations {
    /// The sum of each, or why its parts do not fit together.
    open: Mutex<BTreeMap<SinkId, Result<Statistics>>>,
    round: tokio::sync::Mutex<()>,
}

/// It is open until this is dropped.
pub struct Calibration {
    driver: Driver,
    sink: SinkId,
    /// How often counts had been lost before it began.
    losses: u64,
}

impl Calibrations {
    pub fn count(&self) -> usize {
        self.open.lock().len()
    }

    /// Also drops the counts of calibrations that have ended.
    pub async fn keep_collecting(driver: Driver) {
        loop {
            tokio::time::sleep(BETWEEN_ROUNDS).await;
            // A round fails if a worker is lost, and the next one makes up for it.
            _ = collect(&driver).await;
        }
    }

    fn add(&self, reply: &[u8]) -> Result<()> {
        for (sink, encoded) in decode::<Reply>(reply)? {
            if let Some(sum) = self.open.lock().get_mut(&sink)
                && let Ok(statistics) = sum
                && let Err(error) = Statistics::decode(&encoded).and_then(|s| statistics.merge(s))
            {
                *sum = Err(Error::invalid(error.to_string()));
            }
        }
        Ok(())
    }
}

impl Calibration {
    pub fn open(driver: &Driver, sink: u64) -> Self {
        let (sink, losses) = (SinkId(sink), driver.read(|core| core.controller().lost_counts().0));
        driver.calibrations().open.lock().insert(sink, Ok(Statistics::default()));
        Self { driver: driver.clone(), sink, losses }
    }

    /// All that the programs which have ended have counted. It waits for a recovery.
    pub async fn read(&self) -> Result<Bytes> {
        loop {
            // A reader that hangs up must not end a round half way.
            let driver = self.driver.clone();
            let round = tokio::spawn(async move { collect(&driver).await }).await.map_err(bug)?;
            self.driver.read(|core| match core.controller().lost_counts() {
                (losses, Some(cause)) if losses > self.losses => {
                    Err(cause.clone().context("a part of the statistics is gone"))
                }
                _ => Ok(()),
            })?;
            match round {
                Ok(true) => break,
                Err(error) if error.code != Code::DataLoss => return Err(error),
                _ => tokio::time::sleep(RECOVERY_STEP).await,
            }
        }
        let sum = self.driver.calibrations().open.lock()[&self.sink].clone()?;
        tokio::task::spawn_blocking(move || sum.encode().into()).await.map_err(bug)
    }
}

impl Drop for Calibration {
    fn drop(&mut self) {
        self.driver.calibrations().open.lock().remove(&self.sink);
    }
}

/// Returns whether no counts were missing.
async fn collect(driver: &Driver) -> Result<bool> {
    let calibrations = Arc::clone(driver.calibrations());
    let _turn = driver.calibrations().round.lock().await;
    let mut round = driver.read(|core| core.controller().uncollected());
    let ask = |(worker, (wanted, spent))| {
        driver.ask_feature(worker, FEATURE, encode(&Collect { wanted, spent }))
    };
    let replies = try_join_all(std::mem::take(&mut round.workers).into_iter().map(ask)).await?;
    let is_complete = round.is_complete;
    driver.handle(Event::Collected(Box::new(round)));
    if !replies.is_empty() {
        let add = move || replies.iter().try_for_each(|reply| calibrations.add(reply));
        tokio::task::spawn_blocking(add).await.map_err(bug)??;
    }
    Ok(is_complete)
}

fn bug(panic: tokio::task::JoinError) -> Error {
    Error::new(Code::Unknown, format!("a bug in byway: {panic}"))
}
