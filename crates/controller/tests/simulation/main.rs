//! Drives the real controller with simulated clients and workers, under random delays and faults.
//!
//! A seed decides everything, so a failure repeats with `make simulate SEEDS=<seed>..<seed + 1>`.

mod client;
mod fabric;
mod launcher;
mod model;
mod tasks;
mod worker;
mod world;

use std::ops::Range;
use std::panic;

use fabric::{Order, Tally};
use world::World;

/// What a healthy set of seeds must have come across, or it would prove little.
const SITUATIONS: &[&str] = &[
    "argument overwritten",
    "collective aborted",
    "collective completed",
    "download checked",
    "error: cancelled",
    "error: data loss",
    "error: fault",
    "error: interrupted",
    "error: overtaken",
    "piece fetched",
    "probe answered",
    "session given room",
    "shards trimmed",
    "worker crashed",
    "worker froze",
];

#[test]
fn every_handle_ends_in_its_value_or_its_cause_and_nothing_hangs_or_leaks() {
    let seeds = seeds();
    let mut total = Tally::default();
    let mut check = |seed| match simulate(seed, Order::Kept).map(|tally| total.add(tally)) {
        Ok(()) => None,
        Err(finding) => Some(format!("seed {seed}: {finding}")),
    };
    let findings: Vec<_> = seeds.clone().filter_map(&mut check).take(10).collect();
    assert!(findings.is_empty(), "{}", findings.join("\n"));
    println!("{} seeds passed\n{total}", seeds.end - seeds.start);
    if seeds.end - seeds.start >= QUICK_SEEDS {
        let missed: Vec<_> = SITUATIONS.iter().filter(|what| !total.has(what)).collect();
        assert!(missed.is_empty(), "no seed came across {missed:?}");
    }
}

#[test]
fn collective_launches_out_of_the_global_order_are_found_to_deadlock() {
    let finding = (0..QUICK_SEEDS).find_map(|seed| simulate(seed, Order::Broken).err());
    assert!(finding.expect("every seed passed").starts_with("deadlock"));
}

const QUICK_SEEDS: u64 = 300;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("BYWAY_SEEDS") else { return 0..QUICK_SEEDS };
    let number = |text: &str| text.parse().expect("BYWAY_SEEDS must be a range such as 0..100");
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    number(start)..number(end)
}

/// A panic of the controller counts as a finding like any other.
fn simulate(seed: u64, order: Order) -> Result<Tally, String> {
    panic::catch_unwind(|| World::new(seed, order).run()).map_err(|payload| {
        let literal = payload.downcast_ref::<&str>().map(|text| text.to_string());
        literal.or_else(|| payload.downcast_ref().cloned()).unwrap_or_default()
    })
}
