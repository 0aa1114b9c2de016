//! Drives the real controller with simulated clients and workers, under random delays and faults.
//!
//! A seed decides everything, so a failure repeats with `make simulate SEEDS=<seed>..<seed + 1>`.
//! With `BYWAY_TRACE=1`, that prints every event and action of the controller.

mod actions;
mod callbacks;
mod client;
mod clock;
mod counts;
mod excuses;
mod fabric;
mod folder;
mod host_io;
mod launcher;
mod launches;
mod membership;
mod model;
mod notices;
mod outages;
mod process;
mod race;
mod replays;
mod requests;
mod scenario;
mod server;
mod shares;
mod sightings;
mod situations;
mod spares;
mod stalls;
mod tasks;
mod team;
mod worker;
mod world;

use std::ops::Range;
use std::{panic, thread};

use fabric::Counters;
use scenario::Defect;
use world::World;

const QUICK_SEEDS: u64 = 300;
const LONG_SEEDS: u64 = 10_000;

const MOST_FINDINGS: usize = 20;

#[test]
fn every_handle_ends_in_its_value_or_its_cause_and_nothing_hangs_or_leaks() {
    let seeds = seeds();
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let share = |first| simulate_all(seeds.clone().skip(first).step_by(threads));
    let (mut total, mut findings) = (Counters::default(), Vec::new());
    thread::scope(|scope| {
        for thread in Vec::from_iter((0..threads).map(|first| scope.spawn(move || share(first)))) {
            let (counters, found) = thread.join().unwrap();
            total.add(counters);
            findings.extend(found);
        }
    });
    print!("{total}");
    assert!(findings.is_empty(), "{} seeds failed", findings.len());
    println!("{} seeds passed", seeds.end - seeds.start);
    for (least, wanted) in [(QUICK_SEEDS, situations::COMMON), (LONG_SEEDS, situations::RARE)] {
        let missed: Vec<_> = wanted.iter().filter(|what| !total.has(what)).collect();
        let is_short = seeds.end - seeds.start < least;
        assert!(is_short || missed.is_empty(), "no seed came across {missed:?}");
    }
}

#[test]
fn collective_launches_out_of_the_global_order_are_found_to_deadlock() {
    assert_found(Defect::SwappedCollectives, "deadlock");
}

#[test]
fn a_controller_that_waits_too_long_for_a_heartbeat_is_found() {
    assert_found(Defect::LongHeartbeatTimeout, "a late loss");
}

#[test]
fn a_controller_that_gives_up_on_a_heartbeat_too_soon_is_found() {
    assert_found(Defect::ShortHeartbeatTimeout, "an early loss");
}

#[test]
fn a_controller_that_misses_the_answers_to_heartbeats_is_found() {
    assert_found(Defect::IgnoredHeartbeats, "an early loss");
}

#[test]
fn a_relayed_command_that_overtakes_a_direct_one_is_found() {
    assert_found(Defect::RelayedTooSoon, "commands out of order");
}

#[test]
fn commands_that_are_left_behind_when_a_leader_fails_are_found() {
    assert_found(Defect::SkippedFlush, "commands left behind");
}

#[test]
fn code_that_is_lost_with_a_leader_is_found() {
    assert_found(Defect::UnsentCode, "deadlock");
}

#[test]
fn a_snapshot_that_a_donation_overwrites_is_found() {
    assert_found(Defect::OverwrittenSnapshot, "a wrong value");
}

#[test]
fn a_callback_that_a_replay_delivers_again_is_found() {
    assert_found(Defect::UnloggedCallbacks, "an effect twice");
}

#[test]
fn a_replay_that_contradicts_what_a_client_has_seen_is_found() {
    assert_found(Defect::UncheckedDownloads, "a contradiction");
}

#[test]
fn a_recovery_that_gives_up_without_need_is_found() {
    assert_found(Defect::NeedlessGivingUp, "an error without an excuse");
}

#[test]
fn a_script_that_is_told_of_a_preemption_without_need_is_found() {
    assert_found(Defect::NeedlessPreemption, "a preemption without an excuse");
}

#[test]
fn a_snapshot_file_that_stays_behind_is_found() {
    assert_found(Defect::UnremovedFiles, "a leak of files");
}

#[test]
fn counts_that_are_collected_twice_are_found() {
    assert_found(Defect::UnreportedRound, "counted twice");
}

#[track_caller]
fn assert_found(defect: Defect, kind: &str) {
    let finding = (0..QUICK_SEEDS).find_map(|seed| simulate(seed, Some(defect)).err());
    let finding = finding.expect("every seed passed");
    assert!(finding.starts_with(kind), "{finding}");
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("BYWAY_SEEDS") else { return 0..QUICK_SEEDS };
    let number = |text: &str| text.parse().expect("BYWAY_SEEDS must be a range such as 0..100");
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    number(start)..number(end)
}

/// Gives the counters of the seeds that pass, and stops at a few that do not.
fn simulate_all(seeds: impl Iterator<Item = u64>) -> (Counters, Vec<String>) {
    let mut total = Counters::default();
    let check = |seed| match simulate(seed, None).map(|counters| total.add(counters)) {
        Ok(()) => None,
        Err(finding) => Some(format!("seed {seed}: {finding}")),
    };
    let findings = seeds
        .filter_map(check)
        .inspect(|finding| println!("{finding}"))
        .take(MOST_FINDINGS)
        .collect();
    (total, findings)
}

/// A panic of the controller counts as a finding like any other.
fn simulate(seed: u64, defect: Option<Defect>) -> Result<Counters, String> {
    panic::catch_unwind(|| World::new(seed, defect).run()).map_err(|payload| {
        let literal = payload.downcast_ref::<&str>().map(|text| text.to_string());
        literal.or_else(|| payload.downcast_ref().cloned()).unwrap_or_default()
    })
}
