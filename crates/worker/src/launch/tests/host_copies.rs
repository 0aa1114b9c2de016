//! The copies that a snapshot or a save takes off devices that queue their work.

use byway_protocol::{Error, Signature};

use super::fake::{Call, Origin};
use super::harness::{Harness, donating, local};

#[test]
fn a_donating_launch_is_queued_in_place_behind_the_copies_of_results_that_are_not_ready() {
    let mut worker = Harness::that_queues(u64::MAX);
    let (first, second) = (worker.load(local(0)), Signature { donated: vec![0, 1], ..local(2) });
    let second = worker.load(second);
    worker.launch(1, first, &[]);
    worker.launch(2, first, &[]);
    let running = [1, 2].map(|number| worker.run(number).accept());
    let copies = [1, 2].map(|buffer| worker.host_copy(buffer));
    worker.launch_and_free(3, second, &[1, 2]);
    let run = worker.run(3).accept();
    assert!(run.args.iter().all(|(origin, _)| *origin == Origin::Launch));
    assert_eq!([Call::Offload, Call::Export].map(|call| worker.platform.count(call)), [1, 0]);
    running.iter().for_each(|run| run.end(Ok(())));
    let values = copies.map(|copy| worker.values(&copy).unwrap());
    assert_eq!(values, [0, 1].map(|n| run.args[n].1.clone()));
}

#[test]
fn a_copy_of_a_donated_result_inherits_an_error_that_the_engine_does_not_know() {
    let mut worker = Harness::that_queues(u64::MAX);
    let (first, second) = (worker.load(local(0)), worker.load(donating(1)));
    worker.launch(1, first, &[]);
    let (running, copy) = (worker.run(1).accept(), worker.host_copy(1));
    worker.launch_and_free(2, second, &[1]);
    worker.run(2).accept();
    running.end(Err(Error::invalid("aborted")));
    assert_eq!(worker.values(&copy), Err(worker.report(1).unwrap_err()));
}

#[test]
fn a_copy_whose_source_is_slow_to_come_holds_up_no_other() {
    let mut worker = Harness::that_queues(u64::MAX);
    let (slow, values) = (worker.pending(1), worker.compute(2));
    let copies = [1, 2].map(|buffer| worker.host_copy(buffer));
    assert_eq!(worker.values(&copies[1]), Ok(values));
    slow.settle(Some(&Error::invalid("no more batches")));
    assert!(worker.values(&copies[0]).is_err());
}
