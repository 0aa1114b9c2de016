//! `byway status`.

use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::args::StatusArgs;
use crate::memory::show;

const PATIENCE: Duration = Duration::from_secs(10);
const SHOWN_FAILURES: usize = 3;

pub async fn main(StatusArgs { address, json, access }: StatusArgs) -> Result<i32> {
    let mut client = access.connect(&address).await?;
    let reply = tokio::time::timeout(PATIENCE, client.call("status", Default::default())).await;
    let status: Value = serde_json::from_slice(&reply.context("the controller does not answer")??)?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let text = if json { format!("{status:#}\n") } else { describe(&status, now.as_secs_f64()) };
    // A reader that has seen enough, like `head`, is no error.
    let _ = std::io::stdout().write_all(text.as_bytes());
    Ok(0)
}

fn describe(status: &Value, now: f64) -> String {
    let list = |name: &str| status[name].as_array().into_iter().flatten();
    let controller = &status["controller"];
    let mut text = format!(
        "controller: byway {}, pid {}, up {}, {} relayed{}\n\n",
        cell(&controller["version"]),
        controller["pid"],
        duration(controller["seconds"].as_f64().unwrap_or_default()),
        size(&controller["relayed_bytes"]),
        if controller["trace"].is_null() { "" } else { ", tracing" },
    );
    let workers = list("workers").map(|worker| {
        let devices = worker["device_ids"].as_array().map_or(&[][..], Vec::as_slice);
        vec![
            cell(&worker["id"]),
            if worker["stalled"].is_string() { "stalled".into() } else { cell(&worker["state"]) },
            cell(&worker["host"]),
            cell(&worker["pid"]),
            cell(&worker["slice"]),
            match devices {
                [] => "-".into(),
                [only] => only.to_string(),
                [first, .., last] => format!("{first}-{last}"),
            },
            match worker["bytes_limit"].as_u64() {
                None | Some(0) => "-".into(),
                _ => {
                    format!("{} of {}", size(&worker["bytes_in_use"]), size(&worker["bytes_limit"]))
                }
            },
            moved(&worker["io"]["read"]),
            moved(&worker["io"]["write"]),
            cell(&worker["queued"]),
            cell(&worker["running"]),
        ]
    });
    text +=
        &table("WORKER STATE HOST PID SLICE DEVICES MEMORY READ WRITTEN QUEUE RUNNING", workers);
    for worker in list("workers").filter(|worker| worker["stalled"].is_string()) {
        text += &format!("worker {} is stalled: {}\n", worker["id"], cell(&worker["stalled"]));
    }
    let fields = ["id", "address", "arrays", "executables", "queued"];
    let mut clients =
        list("clients").map(|client| fields.map(|f| cell(&client[f])).to_vec()).peekable();
    text += "\n";
    text += &match clients.peek() {
        Some(_) => table("CLIENT ADDRESS ARRAYS PROGRAMS QUEUE", clients),
        None => "no clients\n".into(),
    };
    let age = |failure: &Value| now - failure["time"].as_f64().unwrap_or_default();
    let mut failures: Vec<_> = list("failures").chain(list("errors")).collect();
    failures.sort_by(|a, b| age(a).total_cmp(&age(b)));
    if !failures.is_empty() {
        text += "\nrecent failures:\n";
    }
    for failure in failures.into_iter().take(SHOWN_FAILURES) {
        let first_line = failure["message"].as_str().and_then(|message| message.lines().next());
        text += &format!("  {} ago: {}\n", duration(age(failure)), cell(&first_line.into()));
    }
    text
}

/// Names come from users, and must not steer the terminal.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.replace(char::is_control, "\u{fffd}"),
        other => other.to_string(),
    }
}

fn size(bytes: &Value) -> String {
    show(bytes.as_f64().unwrap_or_default())
}

/// With the speed beside the total, a worker with slow storage stands out.
fn moved(io: &Value) -> String {
    let bytes = io["raw_bytes"].as_f64().unwrap_or_default();
    match io["seconds"].as_f64().filter(|&seconds| seconds > 0.0) {
        Some(seconds) => format!("{} at {}/s", show(bytes), show(bytes / seconds)),
        None => show(bytes),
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
    use serde_json::json;

    use super::*;

    #[test]
    fn a_stall_and_failures_are_shown_as_harmless_text() {
        let status = json!({
            "workers": [{"id": 1, "state": "up", "running": "\u{1b}[2Jf", "stalled": "f\nhangs"}],
            "failures": [{"time": 100.0, "message": "older"}],
            "errors": [{"time": 395.0, "message": "newer\nand a second line"}],
        });
        let text = describe(&status, 400.0);
        assert!(text.contains("\n1       stalled  "), "{text}");
        assert!(text.contains("\u{fffd}[2Jf\nworker 1 is stalled: f\u{fffd}hangs\n"), "{text}");
        assert!(text.ends_with("  5 s ago: newer\n  5 min ago: older\n"), "{text}");
    }
}
