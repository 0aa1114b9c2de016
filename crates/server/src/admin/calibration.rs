//! A client's calibration: a sink on every worker, for as long as its connection lasts.

use bytes::Bytes;
use byway_calibration::Statistics;
use byway_calibration::sinks::{FEATURE, Request, SinkId};
use byway_protocol::{Code, Error, Result, WorkerId, encode};
use futures_util::future::try_join_all;

use crate::driver::Driver;

/// The workers drop their sinks when this is dropped.
pub struct Calibration {
    driver: Driver,
    sink: SinkId,
    /// The workers that were up at the start, with their incarnations.
    members: Vec<(WorkerId, u64)>,
}

impl Calibration {
    pub async fn open(driver: &Driver, sink: u64, num_bins: usize) -> Result<Self> {
        let sink = SinkId(sink);
        let calibration = Self { driver: driver.clone(), sink, members: members(driver) };
        try_join_all(calibration.ask(&Request::Open(sink, num_bins))).await?;
        Ok(calibration)
    }

    /// What all workers have counted so far. It fails unless they are the ones of the start.
    pub async fn read(&self) -> Result<Bytes> {
        let now = members(&self.driver);
        if let Some((worker, _)) = self.members.iter().find(|member| !now.contains(member)) {
            let loss = self.driver.read(|core| core.controller().check_up(*worker)).err();
            let loss = loss
                .unwrap_or_else(|| Error::new(Code::DataLoss, format!("worker {worker} was lost")));
            return Err(loss.context("a part of the statistics is gone"));
        }
        if let Some((worker, _)) = now.iter().find(|member| !self.members.contains(member)) {
            let message =
                format!("worker {worker} joined after the start, and has counted nothing");
            return Err(Error::new(Code::DataLoss, message));
        }
        let replies = try_join_all(self.ask(&Request::Read(self.sink))).await?;
        let merge = move || -> byway_calibration::Result<Bytes> {
            let mut all = Statistics::default();
            replies.iter().try_for_each(|reply| all.merge(Statistics::decode(reply)?))?;
            Ok(all.encode().into())
        };
        let merged = tokio::task::spawn_blocking(merge).await;
        let merged =
            merged.map_err(|bug| Error::new(Code::Unknown, format!("a bug in byway: {bug}")));
        merged?.map_err(|error| Error::invalid(error.to_string()))
    }

    /// The queries are sent at once.
    fn ask(&self, request: &Request) -> Vec<impl Future<Output = Result<Bytes>> + use<>> {
        let body = encode(request);
        self.members
            .iter()
            .map(|&(worker, _)| self.driver.ask_feature(worker, FEATURE, body.clone()))
            .collect()
    }
}

impl Drop for Calibration {
    fn drop(&mut self) {
        drop(self.ask(&Request::Close(self.sink)));
    }
}

fn members(driver: &Driver) -> Vec<(WorkerId, u64)> {
    driver.read(|core| {
        let incarnation = |worker: WorkerId| core.controller().slots()[worker.index()].incarnation;
        core.controller().up_workers().map(|worker| (worker, incarnation(worker))).collect()
    })
}
