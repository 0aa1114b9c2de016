//! `byway status`.

use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use byway_protocol::{
    AdminRequest, EventKind, IoTotals, Protection, RecoveryStatus, Status, WorkerStatus,
};
use byway_transport::Address;
use clap::Args;

use crate::flags::credentials::Access;
use crate::flags::memory::show;

const TIMEOUT: Duration = Duration::from_secs(10);
const SHOWN_FAILURES: usize = 3;
const SHOWN_EVENTS: usize = 5;

#[derive(Debug, Args)]
pub struct StatusArgs {
    /// The cluster's address
    #[arg(value_name = "HOST:PORT", env = "BYWAY_ADDRESS", default_value = "127.0.0.1")]
    pub address: Address,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub access: Access,
}

pub async fn main(StatusArgs { address, json, access }: StatusArgs) -> Result<i32> {
    let mut client = access.connect(&address).await?;
    let reply = tokio::time::timeout(TIMEOUT, client.call(&AdminRequest::Status)).await;
    let status: Status = reply.context("the controller does not answer")??;
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let text =
        if json { serde_json::to_string_pretty(&status)? + "\n" } else { describe(&status, now) };
    // A reader that has seen enough, like `head`, is no error.
    let _ = std::io::stdout().write_all(text.as_bytes());
    Ok(0)
}

fn describe(
    Status { controller, workers, spares, clients, failures, errors, timeline }: &Status,
    now: f64,
) -> String {
    let mut text = format!(
        "controller: byway {}, pid {}, up {}, {} relayed{}\n\n",
        controller.version,
        controller.pid,
        duration(controller.seconds),
        show(controller.relayed_bytes as f64),
        if controller.trace.is_some() { ", tracing" } else { "" },
    );
    let headings = "WORKER STATE HOST PID SLICE DEVICES MEMORY READ WRITTEN QUEUE RUNNING";
    text += &table(headings, workers.iter().map(row));
    for worker in workers.iter().filter(|worker| worker.stalled.is_some()) {
        text += &format!("worker {} is stalled: {}\n", worker.id, cell(worker.stalled.as_ref()));
    }
    for straggling in workers.iter().flat_map(|worker| &worker.straggling) {
        text += &format!("{}\n", cell(Some(straggling)));
    }
    for (worker, notice) in workers.iter().filter_map(|w| Some((w.id, w.notice.as_ref()?))) {
        text += &format!("worker {worker} has notice: {}\n", cell(Some(notice)));
    }
    if !spares.is_empty() {
        let rows = spares.iter().map(|spare| {
            let slot = spare.slot.map_or("any worker".into(), |slot| format!("worker {slot}"));
            let (host, pid) = (cell(Some(&spare.host)), spare.pid.to_string());
            vec![slot, host, pid, spare.devices.to_string(), duration(spare.seconds)]
        });
        text += &format!("\n{}", table("SPARE-FOR HOST PID DEVICES WAITING", rows));
    }
    let rows = clients.iter().map(|client| {
        let counts = [client.arrays, client.executables, client.queued].map(|n| n.to_string());
        [
            &[client.id.to_string(), cell(client.address.as_ref())][..],
            &counts,
            &recovery(&client.recovery),
        ]
        .concat()
    });
    text += "\n";
    text += &match clients.is_empty() {
        false => table(
            "CLIENT ADDRESS ARRAYS PROGRAMS QUEUE PROTECTED SNAPSHOT RECOVERIES GOODPUT",
            rows,
        ),
        true => "no clients\n".into(),
    };
    for client in clients {
        let reason = client.recovery.unprotected_because.as_ref();
        text.extend(
            reason
                .map(|why| format!("client {} is not protected: {}\n", client.id, cell(Some(why)))),
        );
    }
    // The losses are among the failures.
    let events = Vec::from_iter(timeline.iter().filter(|event| event.kind != EventKind::Loss));
    if !events.is_empty() {
        text += "\nrecent events:\n";
    }
    for event in events.into_iter().take(SHOWN_EVENTS) {
        let message = cell(event.message.lines().next());
        text += &format!("  {} ago: {message}\n", duration(now - event.time));
    }
    let losses = failures.iter().map(|loss| (now - loss.time, &loss.message));
    let mut recent =
        Vec::from_iter(losses.chain(errors.iter().map(|e| (now - e.time, &e.message))));
    recent.sort_by(|a, b| a.0.total_cmp(&b.0));
    if !recent.is_empty() {
        text += "\nrecent failures:\n";
    }
    for (age, message) in recent.into_iter().take(SHOWN_FAILURES) {
        text += &format!("  {} ago: {}\n", duration(age), cell(message.lines().next()));
    }
    text
}

fn row(worker: &WorkerStatus) -> Vec<String> {
    let state = match worker.state {
        _ if worker.notice.is_some() => "draining".into(),
        _ if !worker.waiting_for.is_empty() => "waiting".into(),
        state => format!("{state:?}").to_lowercase(),
    };
    vec![
        worker.id.to_string(),
        if worker.stalled.is_some() { "stalled".into() } else { state },
        cell(worker.host.as_ref()),
        cell(worker.pid),
        worker.slice.to_string(),
        match &worker.device_ids[..] {
            [first, .., last] => format!("{first}-{last}"),
            few => cell(few.first()),
        },
        match worker.bytes_limit {
            0 => "-".into(),
            limit => format!("{} of {}", show(worker.bytes_in_use as f64), show(limit as f64)),
        },
        moved(worker.io.read),
        moved(worker.io.write),
        worker.queued.to_string(),
        cell(worker.running.as_ref()),
    ]
}

fn recovery(status: &RecoveryStatus) -> [String; 4] {
    let protected = match status.protection {
        _ if status.is_suspended => "suspended",
        _ if status.is_recovering => "recovering",
        Protection::None => "no",
        Protection::Worker => "from one worker",
        Protection::Domain => "from one domain",
    };
    let snapshot = |age| format!("{}, {} ago", show(status.snapshot_bytes as f64), duration(age));
    [
        protected.into(),
        cell(status.snapshot_age_seconds.map(snapshot)),
        status.recoveries.to_string(),
        format!("{:.1}%", 100.0 * status.goodput),
    ]
}

/// Names come from users, and must not steer the terminal.
fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string().replace(char::is_control, "\u{fffd}"))
}

/// With the speed beside the total, a worker with slow storage stands out.
fn moved(IoTotals { raw_bytes, seconds, .. }: IoTotals) -> String {
    let bytes = raw_bytes as f64;
    if seconds > 0.0 {
        format!("{} at {}/s", show(bytes), show(bytes / seconds))
    } else {
        show(bytes)
    }
}

fn duration(seconds: f64) -> String {
    match seconds as u64 {
        whole @ ..120 => format!("{whole} s"),
        whole @ ..7200 => format!("{} min", whole / 60),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

fn table(headings: &str, rows: impl Iterator<Item = Vec<String>>) -> String {
    let headings: Vec<String> = headings.split(' ').map(String::from).collect();
    let rows: Vec<_> = std::iter::once(headings).chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use byway_protocol::{Failure, RepeatedError, WorkerId};

    use super::*;

    #[test]
    fn a_stall_and_failures_are_shown_as_harmless_text() {
        let (running, stalled) = (Some("\u{1b}[2Jf".into()), Some("f\nhangs".into()));
        let message = "newer\nand a second line".into();
        let status = Status {
            workers: vec![WorkerStatus { id: WorkerId(1), running, stalled, ..Default::default() }],
            failures: vec![Failure { time: 100.0, message: "older".into() }],
            errors: vec![RepeatedError { time: 395.0, message, count: 1 }],
            ..Status::default()
        };
        let text = describe(&status, 400.0);
        assert!(text.contains("\n1       stalled  "), "{text}");
        assert!(text.contains("\u{fffd}[2Jf\nworker 1 is stalled: f\u{fffd}hangs\n"), "{text}");
        assert!(text.ends_with("  5 s ago: newer\n  5 min ago: older\n"), "{text}");
    }
}
