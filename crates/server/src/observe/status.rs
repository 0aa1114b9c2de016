//! Gathers the cluster's status.

use std::time::Duration;

use byway_array::DeviceId;
use byway_controller::Activity;
use byway_protocol::{
    ClientStatus, ControllerStatus, Error, Result, Stats, Status, VERSION, WorkerId, WorkerRequest,
    WorkerStatus, decode,
};
use futures_util::future::join_all;
use tokio::time::timeout;

use super::Observer;
use crate::driver::Core;

/// How long to wait for a worker's present figures before showing those of its last heartbeat.
const STATS_TIMEOUT: Duration = Duration::from_millis(250);

impl Observer {
    pub async fn status(&self) -> Status {
        let (driver, up) = (&self.driver, self.driver.up_workers());
        let ask =
            |&worker: &WorkerId| timeout(STATS_TIMEOUT, driver.ask(worker, WorkerRequest::Stats));
        let replies = join_all(up.iter().map(ask)).await;
        driver.update(|core| {
            for (worker, reply) in up.into_iter().zip(replies) {
                let stats = reply.ok().and_then(|reply| decode::<Stats>(&reply.ok()?).ok());
                let current = core.links.find(worker).map(|(current, _)| current);
                if let Some((link, stats)) = current.and_then(|c| core.links.current(c)).zip(stats)
                {
                    link.stats = stats;
                }
            }
            self.describe(core)
        })
    }

    /// A device's bytes in use, their peak, and its part of the budget, which its worker's devices share.
    pub async fn memory(&self, device: DeviceId) -> Result<(u64, u64, u64)> {
        let home = self.driver.read(|core| {
            let topology = core.controller().topology();
            topology.worker(device).map(|worker| (worker, topology.devices(worker)))
        });
        let (worker, devices) =
            home.ok_or_else(|| Error::invalid(format!("there is no device {device}")))?;
        let reply = timeout(STATS_TIMEOUT, self.driver.ask(worker, WorkerRequest::Stats)).await;
        let last = |core: &Core| core.links.find(worker).map(|(_, link)| link.stats.clone());
        let present = reply.ok().and_then(|reply| decode(&reply.ok()?).ok());
        let stats: Stats = present.or_else(|| self.driver.read(last)).unwrap_or_default();
        let own = |all: &[u64]| all.get((device.0 - devices.start) as usize).copied().unwrap_or(0);
        let limit = stats.bytes_limit / devices.len() as u64;
        Ok((own(&stats.device_bytes), own(&stats.peak_device_bytes), limit))
    }

    fn describe(&self, core: &Core) -> Status {
        let counters = &core.counters;
        let controller = ControllerStatus {
            pid: std::process::id(),
            version: VERSION.into(),
            epoch: core.controller().epoch().0,
            preempted: core.controller().is_preempted().into(),
            relayed_bytes: counters.relayed_bytes,
            programs: self.compiler.counts(),
            calibrations: self.driver.calibrations().count(),
            seconds: counters.began.elapsed().as_secs_f64(),
            trace: self.tracer.status(),
        };
        let activity = (0..).map(WorkerId).zip(core.controller().activity());
        let workers = activity.map(|(id, activity)| worker(core, id, activity)).collect();
        let mut clients = Vec::from_iter(core.sessions.iter().map(|(id, session)| {
            let size = core.controller().session_size(id);
            ClientStatus {
                id,
                address: session.peer.map(|peer| peer.to_string()),
                pid: session.pid,
                seconds: session.opened.elapsed().as_secs_f64(),
                arrays: size.arrays,
                executables: size.executables,
                queued: size.ops,
                recovery: core.controller().recovery_status(id),
            }
        }));
        clients.sort_by_key(|client| client.id);
        let (failures, errors) = counters.recent();
        let (spares, timeline) = (core.controller().spares(), counters.timeline.clone().into());
        Status { controller, workers, spares, clients, failures, errors, timeline }
    }
}

fn worker(core: &Core, id: WorkerId, activity: Activity) -> WorkerStatus {
    let (controller, ops) = (core.controller(), core.counters.ops(id));
    let (slot, topology) = (&controller.slots()[id.index()], controller.topology());
    let stats = core.links.find(id).map(|(_, link)| link.stats.clone()).unwrap_or_default();
    let has_devices = id.index() < topology.workers().len();
    WorkerStatus {
        id,
        pid: slot.registration.as_ref().map(|registration| registration.pid),
        host: slot.registration.as_ref().map(|registration| registration.host.clone()),
        failure_domain: slot.registration.as_ref().map(|joined| joined.failure_domain.clone()),
        address: slot.address().map(|address| address.to_string()),
        leader: controller.leader(id),
        slice: controller.slice(id),
        state: slot.state,
        incarnation: slot.incarnation,
        device_ids: if has_devices { topology.devices(id).collect() } else { Vec::new() },
        bytes_in_use: stats.device_bytes.iter().sum(),
        device_bytes_in_use: stats.device_bytes,
        bytes_limit: stats.bytes_limit,
        snapshot_bytes: stats.snapshot_bytes,
        queued: activity.ops,
        running: activity.oldest.map(|(_, name, _)| name.to_string()),
        stalled: slot.stall.clone(),
        waiting_for: slot.waiting_for.clone(),
        straggling: slot.straggler.as_ref().map(|straggler| straggler.message.clone()),
        slowdown: slot.straggler.as_ref().map(|straggler| straggler.ratio),
        finished_ops: ops.done,
        failed_ops: ops.failed,
        busy_seconds: ops.busy_micros as f64 / 1e6,
        abandoned_collectives: stats.abandoned,
        io: stats.counters.io,
        collectives: stats.counters.collectives,
        calibrations: stats.counters.calibrations,
        duplicated_bytes: stats.counters.duplicated_bytes,
        preempted: controller.has_notice(id).into(),
        notice: controller.notice_state(id).map(String::from),
        drains: ops.drains,
    }
}
