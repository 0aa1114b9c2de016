//! The status as metrics for Prometheus. No label holds text from a user.

use std::fmt;

use byway_protocol::{IoTotals, Protection, RecoveryStatus, Status, WorkerState, WorkerStatus};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Its kind, its name without `byway_` and a counter's `_total`, its meaning, and its value.
type Metric<T> = (MetricType, &'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const CLUSTER: [Metric<Status>; 8] = [
    (Gauge, "uptime_seconds", "Time since the controller started", |s| s.controller.seconds),
    (Gauge, "epoch", "Generation of the collective connections", |s| s.controller.epoch as f64),
    (Counter, "relayed_bytes", "Array bytes that passed through the controller",
        |s| s.controller.relayed_bytes as f64),
    (Counter, "programs_requested", "Programs that clients asked for",
        |s| s.controller.programs.requested as f64),
    (Counter, "programs_compiled", "Programs that were in no cache",
        |s| s.controller.programs.compiled as f64),
    (Gauge, "spares", "Processes that wait for a slot", |s| s.spares.len() as f64),
    (Gauge, "clients", "Open sessions", |s| s.clients.len() as f64),
    (Gauge, "client_queued_ops", "Unfinished launches and tasks of all sessions",
        |s| s.clients.iter().map(|client| client.queued).sum::<usize>() as f64),
];

#[rustfmt::skip]
const WORKER: [Metric<WorkerStatus>; 15] = [
    (Gauge, "worker_up", "Whether the worker can take work", |w| (w.state == WorkerState::Up).into()),
    (Gauge, "worker_stalled", "Whether the worker's status reports a stall",
        |w| w.stalled.is_some().into()),
    (Gauge, "worker_waiting", "Whether the worker waits for one that is stalled",
        |w| (!w.waiting_for.is_empty()).into()),
    (Gauge, "worker_slowdown_ratio", "A straggler's time divided by that of its peers, or 1",
        |w| w.slowdown.unwrap_or(1.0)),
    (Gauge, "worker_draining", "Whether the worker has notice", |w| w.notice.is_some().into()),
    (Counter, "worker_drains", "Processes that have left this slot after a notice", |w| w.drains as f64),
    (Counter, "worker_starts", "Processes that have taken this slot", |w| w.incarnation as f64),
    (Gauge, "worker_memory_bytes", "Bytes of the shards on the worker", |w| w.bytes_in_use as f64),
    (Gauge, "worker_memory_limit_bytes", "The most bytes that the worker will hold",
        |w| w.bytes_limit as f64),
    (Gauge, "worker_snapshot_bytes", "Host memory in which the worker keeps snapshots and mirrors",
        |w| w.snapshot_bytes as f64),
    (Gauge, "worker_queued_ops", "Launches and tasks sent to the worker and not finished",
        |w| w.queued as f64),
    (Counter, "worker_finished_ops", "Launches and tasks that succeeded", |w| w.finished_ops as f64),
    (Counter, "worker_failed_ops", "Launches and tasks that failed", |w| w.failed_ops as f64),
    (Counter, "worker_busy_seconds", "Time that launches took", |w| w.busy_seconds),
    (Gauge, "worker_abandoned_collectives", "Aborted launches that still hold threads",
        |w| w.abandoned_collectives.into()),
];

#[rustfmt::skip]
const IO: [Metric<IoTotals>; 3] = [
    (Counter, "worker_io_requested_bytes", "Array bytes read from or written to storage",
        |io| io.requested_bytes as f64),
    (Counter, "worker_io_raw_bytes", "Bytes that moved to or from storage", |io| io.raw_bytes as f64),
    (Counter, "worker_io_seconds", "Time spent on storage", |io| io.seconds),
];

#[rustfmt::skip]
const CLIENT: [Metric<RecoveryStatus>; 8] = [
    (Gauge, "client_protected", "Whether the client would recover from a lost worker",
        |r| (r.protection != Protection::None).into()),
    (Gauge, "client_recovering", "Whether the client waits for a recovery", |r| r.is_recovering.into()),
    (Gauge, "client_snapshot_age_seconds", "Time since the client's last snapshot",
        |r| r.snapshot_age_seconds.unwrap_or(f64::NAN)),
    (Gauge, "client_snapshot_bytes", "Size of the client's snapshot, without copies",
        |r| r.snapshot_bytes as f64),
    (Gauge, "client_logged_ops", "Launches and tasks in the client's log", |r| r.logged_ops as f64),
    (Counter, "client_recoveries", "Losses that the client has recovered from", |r| r.recoveries as f64),
    (Counter, "client_lost_seconds", "Time that losses have cost the client", |r| r.lost_seconds),
    (Gauge, "client_goodput_ratio", "Share of the client's time that was not lost", |r| r.goodput),
];

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Snapshot(Status);

pub fn render(status: Status) -> String {
    let (mut registry, mut page) = (Registry::with_prefix("byway"), String::new());
    registry.register_collector(Box::new(Snapshot(status)));
    text::encode(&mut page, &registry).expect("a string takes any text");
    page
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (status, encoder) = (&self.0, &mut encoder);
        let version = vec![("version", status.controller.version.clone())];
        let build: Metric<()> = (Gauge, "build_info", "The version of the controller", |()| 1.0);
        encode(encoder, &[build], &[(version, &())])?;
        encode(encoder, &CLUSTER, &[(Vec::new(), status)])?;
        let label = |worker: &WorkerStatus| ("worker", worker.id.to_string());
        encode(
            encoder,
            &WORKER,
            &Vec::from_iter(status.workers.iter().map(|w| (vec![label(w)], w))),
        )?;
        let clients =
            status.clients.iter().map(|c| (vec![("client", c.id.to_string())], &c.recovery));
        encode(encoder, &CLIENT, &Vec::from_iter(clients))?;
        let io = status.workers.iter().flat_map(|worker| {
            [("read", &worker.io.read), ("write", &worker.io.write)]
                .map(|(direction, io)| (vec![label(worker), ("direction", direction.into())], io))
        });
        encode(encoder, &IO, &Vec::from_iter(io))
    }
}

fn encode<T>(
    encoder: &mut DescriptorEncoder<'_>,
    metrics: &[Metric<T>],
    subjects: &[(Labels, &T)],
) -> fmt::Result {
    for &(kind, name, help, value) in metrics {
        let mut family = encoder.encode_descriptor(name, help, None, kind)?;
        for (labels, subject) in subjects {
            let mut sample = family.encode_family(labels)?;
            match kind {
                Counter => sample.encode_counter::<Labels, _, f64>(&value(subject), None)?,
                _ => sample.encode_gauge(&value(subject))?,
            }
        }
    }
    Ok(())
}
