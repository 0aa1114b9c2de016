//! What every worker is running, and its Python threads, as text for a terminal or the log.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_protocol::{STACKS, Threads, WorkerId, WorkerState, decode, name_workers};
use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::driver::{Core, Driver};

/// A worker takes a second to find that the GIL is held. One that takes this long is frozen.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);

/// A worker, what the controller knows of it, and its threads or why they are unknown.
type Finding = (WorkerId, String, Result<Threads, String>);

/// Asks all workers at once.
pub async fn stacks(driver: &Driver) -> String {
    let ask = async |(worker, (activity, is_up)): (WorkerId, (String, bool))| {
        let answer =
            timeout(ANSWER_TIMEOUT, driver.ask_feature(worker, STACKS, Bytes::new())).await;
        let threads = match answer.map(|reply| decode::<Threads>(&reply?)) {
            _ if !is_up => Ok(Threads::default()),
            Ok(Ok(threads)) => Ok(threads),
            Ok(Err(error)) => {
                Err(format!("no stacks: {}", error.message.lines().next().unwrap_or("")))
            }
            Err(_) => {
                Err(format!("no answer in {} s, so frozen or cut off", ANSWER_TIMEOUT.as_secs()))
            }
        };
        (worker, activity, threads)
    };
    describe(join_all((0..).map(WorkerId).zip(driver.read(activities)).map(ask)).await)
}

/// Writes the stacks to the log after each stall. Stalls that come together share them.
pub async fn log_stacks(driver: Driver, stalls: Arc<Notify>) {
    loop {
        stalls.notified().await;
        let text = stacks(&driver).await;
        tracing::warn!("the workers at this stall:\n{}", text.trim_end());
    }
}

/// Names come from users, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// For each worker, what it is doing, and whether it is up.
fn activities(core: &Core) -> Vec<(String, bool)> {
    let slots = core.controller().slots().iter().zip(core.controller().activity());
    let describe = |(slot, activity): (&byway_controller::Slot, byway_controller::Activity)| {
        let mut text = match (slot.state, activity.oldest) {
            (WorkerState::Up, Some((_, label, client))) => {
                format!("running {label} of client {client}")
            }
            (WorkerState::Up, None) => "idle".into(),
            (state, _) => format!("{state:?}").to_lowercase(),
        };
        if slot.stall.is_some() {
            text += "; stalled";
        } else if !slot.waiting_for.is_empty() {
            text += &format!("; waiting for {}", name_workers(&slot.waiting_for));
        }
        (text, slot.state == WorkerState::Up)
    };
    slots.map(describe).collect()
}

fn describe(findings: Vec<Finding>) -> String {
    let mut states = BTreeMap::<String, Vec<WorkerId>>::new();
    // With the worker of each thread that has the stack.
    let mut stacks = BTreeMap::<Vec<String>, Vec<WorkerId>>::new();
    for (worker, mut state, threads) in findings {
        match threads {
            Ok(threads) => {
                state += if threads.is_gil_held { "; a thread holds the GIL" } else { "" };
                threads
                    .stacks
                    .into_iter()
                    .for_each(|one| stacks.entry(one).or_default().push(worker));
            }
            Err(why) => state += &format!("; {why}"),
        }
        states.entry(state).or_default().push(worker);
    }
    let (mut states, mut stacks) = (Vec::from_iter(states), Vec::from_iter(stacks));
    states.sort_by_key(|(_, workers)| workers[0]);
    // The odd one out comes first.
    stacks.sort_by_key(|(_, threads)| (threads.len(), threads[0]));
    let mut text = String::new();
    for (state, workers) in states {
        let _ = writeln!(text, "{}: {}", name_workers(&workers), printable(&state));
    }
    if stacks.is_empty() {
        text += "\nno Python threads to show\n";
    }
    for (frames, mut workers) in stacks {
        let count = workers.len();
        workers.dedup();
        let noun = if count == 1 { "thread" } else { "threads" };
        let _ = writeln!(text, "\n{count} {noun} on {}:", name_workers(&workers));
        frames.iter().for_each(|frame| _ = writeln!(text, "  {}", printable(frame)));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_workers_and_threads_are_grouped_and_shown_as_harmless_text() {
        let threads = |stacks: &[&str], is_gil_held| {
            Ok(Threads {
                stacks: stacks.iter().map(|s| vec![s.to_string()]).collect(),
                is_gil_held,
            })
        };
        let mut findings = Vec::from_iter(
            (0..3).map(|n| (WorkerId(n), "idle".into(), threads(&["a", "a"], false))),
        );
        findings.push((WorkerId(3), "running \u{1b}[2J".into(), threads(&["a", "b\n"], true)));
        findings.push((WorkerId(4), "idle".into(), Err("frozen".into())));
        assert_eq!(
            describe(findings),
            "workers 0-2: idle\nworker 3: running \u{fffd}[2J; a thread holds the GIL\n\
             worker 4: idle; frozen\n\n1 thread on worker 3:\n  b\u{fffd}\n\n\
             7 threads on workers 0-3:\n  a\n"
        );
    }
}
