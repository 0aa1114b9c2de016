//! An engine that queues its work has several launches in flight, collective or not.

use std::sync::Arc;

use byway_protocol::{Code, Command, Error, OpId};

use super::fake::{Call, Origin, Run};
use super::harness::{DEVICES, Harness, collective, local, shards, until};

#[test]
fn each_launch_starts_while_the_earlier_ones_run_and_is_reported_at_its_own_end() {
    let mut worker = Harness::that_queues(u64::MAX);
    let programs = [local(0), collective(1), collective(1), local(1)].map(|p| worker.load(p));
    worker.launch(1, programs[0], &[]);
    (2..).zip(&programs[1..]).for_each(|(n, &program)| worker.launch(n, program, &[n - 1]));
    let runs = [1, 2, 3, 4].map(|number| worker.run(number).accept());
    assert!(runs[1..].iter().all(|run| run.args[0].0 == Origin::Launch));
    for (number, run) in (1..).zip(runs) {
        worker.assert_waits();
        run.end(Ok(()));
        worker.report(number).unwrap();
    }
}

#[test]
fn collectives_on_disjoint_devices_run_at_once_and_fail_apart() {
    let mut worker = Harness::that_queues(u64::MAX);
    for (number, device) in (1..).zip(DEVICES) {
        let program = worker.load_on(&[device], collective(0));
        worker.launch(number, program, &[]);
    }
    let [first, second] = [1, 2].map(|number| worker.run(number).accept());
    first.end(Err(Error::invalid("bad index")));
    worker.failure(1);
    second.end(Ok(()));
    worker.report(2).unwrap();
}

#[test]
fn what_took_the_result_of_a_failed_launch_fails_even_if_the_engine_says_otherwise() {
    let mut worker = Harness::that_queues(u64::MAX);
    let (first, second) = (worker.load(collective(0)), worker.load(local(1)));
    worker.launch(1, first, &[]);
    worker.launch(2, second, &[1]);
    worker.launch(3, second, &[2]);
    let failing = worker.run(1).accept();
    // One ends within the call, and the other has an echo of the error.
    worker.run(2).end(Ok(()));
    worker.run(3).end(Err(Error::invalid("an input is poisoned")));
    worker.assert_waits();
    failing.end(Err(Error::secondary("connection reset")));
    let error = worker.failure(1);
    assert_eq!([worker.failure(2), worker.failure(3)], [error.clone(), error]);
}

#[test]
fn collectives_behind_a_failed_one_fail_since_peers_may_have_paired_them_with_it() {
    let mut worker = Harness::that_queues(u64::MAX);
    let (shared, own) = (worker.load(collective(0)), worker.load(local(0)));
    (1..).zip([shared, own, shared]).for_each(|(n, program)| worker.launch(n, program, &[]));
    let [first, second, third] = [1, 2, 3].map(|number| worker.run(number).accept());
    first.end(Err(Error::invalid("bad index")));
    worker.failure(1);
    second.end(Ok(()));
    worker.report(2).unwrap();
    third.end(Ok(()));
    assert_eq!(worker.failure(3).code, Code::Aborted);
    assert_paused_at(&mut worker, 3);
}

#[test]
fn a_collective_that_the_engine_refuses_pauses_the_thread_before_the_earlier_ones_end() {
    let mut worker = Harness::that_queues(u64::MAX);
    let program = worker.load(collective(0));
    (1..=3).for_each(|number| worker.launch(number, program, &[]));
    let first = worker.run(1).accept();
    worker.run(2).end(Err(Error::invalid("out of memory")));
    worker.assert_waits();
    first.end(Ok(()));
    worker.report(1).unwrap();
    assert_eq!(&*worker.failure(2).message, "step failed on worker 0: out of memory");
    worker.assert_waits();
    worker.resume(2, 1);
    worker.succeed(3);
}

#[test]
fn a_collective_that_was_being_prepared_when_another_failed_waits_for_the_new_epoch() {
    let mut worker = Harness::that_queues(u64::MAX);
    let (first, second) = (worker.load(collective(0)), worker.load(collective(1)));
    let argument = worker.pending(100);
    worker.launch(1, first, &[]);
    worker.launch(2, second, &[100]);
    let failing = worker.run(1).accept();
    worker.assert_waits();
    failing.end(Err(Error::invalid("bad index")));
    worker.failure(1);
    argument.fill(shards([10, 11]));
    worker.assert_waits();
    worker.resume(1, 1);
    worker.succeed(2);
    assert_eq!(worker.platform.count(Call::Renew), 1);
}

#[test]
fn a_new_epoch_aborts_all_collectives_in_flight_and_spares_unrelated_launches() {
    let mut worker = Harness::that_queues(u64::MAX);
    let (shared, own, reader) = (collective(0), local(0), local(1));
    let [shared, own, reader] = [shared, own, reader].map(|signature| worker.load(signature));
    (1..).zip([shared, shared, own]).for_each(|(n, program)| worker.launch(n, program, &[]));
    worker.launch(4, reader, &[1]);
    let runs = [1, 2, 3, 4].map(|number| worker.run(number).accept());
    worker.assert_waits();
    worker.resume(1, 1);
    let aborted = [worker.failure(1), worker.failure(2)];
    assert!(aborted.iter().all(|error| error.code == Code::Aborted));
    until(|| worker.platform.count(Call::Renew) == 1);
    assert!(runs[..2].iter().all(|run| was_aborted(&worker, run)));
    assert_eq!(worker.launcher().abandoned(), 0);
    // An aborted collective of NCCL's ends without an error.
    runs.iter().for_each(|run| run.end(Ok(())));
    worker.report(3).unwrap();
    assert_eq!(worker.failure(4), aborted[0]);
    assert_paused_at(&mut worker, 2);
}

#[test]
fn a_thread_that_is_stuck_in_starting_a_collective_is_abandoned() {
    let mut worker = Harness::that_queues(u64::MAX);
    let program = worker.load(collective(0));
    (1..=3).for_each(|number| worker.launch(number, program, &[]));
    let (first, stuck) = (worker.run(1).accept(), worker.run(2));
    worker.resume(2, 1);
    assert_eq!([1, 2].map(|number| worker.failure(number).code), [Code::Aborted; 2]);
    let third = worker.run(3).accept();
    assert!(was_aborted(&worker, &first) && was_aborted(&worker, &stuck));
    assert_eq!((worker.platform.count(Call::Renew), worker.launcher().abandoned()), (1, 1));
    first.end(Ok(()));
    stuck.end(Ok(()));
    until(|| worker.launcher().abandoned() == 0);
    third.end(Ok(()));
    worker.report(3).unwrap();
    worker.compute(4);
}

#[test]
fn a_local_launch_that_holds_the_thread_does_not_delay_the_abort() {
    let mut worker = Harness::that_queues(u64::MAX);
    let (first, second) = (worker.load(collective(0)), worker.load(local(0)));
    worker.launch(1, first, &[]);
    worker.launch(2, second, &[]);
    let (stuck, blocked) = (worker.run(1).accept(), worker.run(2));
    worker.resume(1, 1);
    worker.failure(1);
    until(|| worker.platform.count(Call::Renew) == 1);
    stuck.end(Ok(()));
    blocked.end(Ok(()));
    worker.report(2).unwrap();
    assert_eq!(worker.launcher().abandoned(), 0);
}

#[test]
fn a_failure_on_one_device_is_found_behind_later_launches_and_pauses_the_thread() {
    let mut worker = Harness::that_queues(u64::MAX);
    let program = worker.load(collective(0));
    (1..=2).for_each(|number| worker.launch(number, program, &[]));
    let [first, _] = [1, 2].map(|number| worker.run(number).accept());
    first.fail_one_device(Error::invalid("bad index"));
    assert_eq!(&*worker.failure(1).message, "step failed on worker 0: bad index");
    worker.launch(3, program, &[]);
    worker.assert_waits();
}

#[test]
fn a_cancelled_collective_pauses_the_thread_and_the_earlier_ones_still_succeed() {
    let mut worker = Harness::that_queues(u64::MAX);
    let program = worker.load(collective(0));
    (1..=2).for_each(|number| worker.launch(number, program, &[]));
    let first = worker.run(1);
    worker.send(Command::Cancel(OpId(2), Error::interrupted()));
    assert_eq!(worker.failure(2), Error::interrupted());
    let first = first.accept();
    worker.assert_waits();
    first.end(Ok(()));
    worker.report(1).unwrap();
    assert_paused_at(&mut worker, 2);
}

fn was_aborted(worker: &Harness, run: &Arc<Run>) -> bool {
    worker.platform.count(Call::Abort { engine: 0, launch_id: run.launch_id }) == 1
}

/// Asserts that the next launch waits for a `Resume` through this position, and for no more.
#[track_caller]
fn assert_paused_at(worker: &mut Harness, position: u64) {
    let program = worker.load(local(0));
    worker.launch(100, program, &[]);
    worker.resume(position - 1, 1);
    worker.assert_waits();
    worker.resume(position, 2);
    worker.succeed(100);
}
