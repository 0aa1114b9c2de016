//! When a launch starts, and when it is reported.

use byway_protocol::{BufferId, Command};

use super::fake::{Call, Origin};
use super::harness::{DEVICES, Harness, collective, local, shards, until};
use crate::launch::launch_id;

#[test]
fn launches_start_one_at_a_time_in_the_order_of_their_commands() {
    let mut worker = Harness::new();
    let programs = [worker.load(local(0)), worker.load(collective(0))];
    (1..=8).for_each(|number| worker.launch(number, programs[usize::from(number % 3 == 0)], &[]));
    for number in 1..=8 {
        let run = worker.run(number);
        worker.assert_waits();
        run.end(Ok(()));
        worker.report(number).unwrap();
    }
}

#[test]
fn a_launch_waits_for_all_its_arguments_and_is_not_overtaken() {
    let mut worker = Harness::new();
    let (binary, nullary) = (worker.load(local(2)), worker.load(local(0)));
    let (first, second) = (worker.pending(100), worker.pending(101));
    worker.launch(1, binary, &[100, 101]);
    worker.launch(2, nullary, &[]);
    worker.assert_waits();
    first.fill(shards([10, 11]));
    worker.assert_waits();
    second.fill(shards([20, 21]));
    let args = [(Origin::Import, vec![10, 11]), (Origin::Import, vec![20, 21])];
    assert_eq!(worker.succeed(1).args, args);
    worker.succeed(2);
}

#[test]
fn a_running_result_can_be_launched_on_but_is_neither_readable_nor_reported() {
    let mut worker = Harness::new();
    let (nullary, unary) = (worker.load(local(0)), worker.load(local(1)));
    worker.launch(1, nullary, &[]);
    worker.launch(2, unary, &[1]);
    let (first, second) = (worker.run(1).accept(), worker.run(2).accept());
    worker.assert_waits();
    assert!(worker.input(1).shards().all(|(buffer, _)| !buffer.is_ready()));
    first.end(Ok(()));
    worker.report(1).unwrap();
    assert_eq!(second.args, [(Origin::Launch, worker.read(1).unwrap())]);
    worker.assert_waits();
    second.end(Ok(()));
    worker.report(2).unwrap();
}

#[test]
fn a_long_launch_does_not_hide_the_end_of_a_short_one_on_another_device() {
    let mut worker = Harness::new();
    for (number, device) in (1..).zip(DEVICES) {
        let program = worker.load_on(&[device], local(0));
        worker.launch(number, program, &[]);
    }
    let (long, short) = (worker.run(1).accept(), worker.run(2).accept());
    short.end(Ok(()));
    worker.report(2).unwrap();
    long.end(Ok(()));
    worker.report(1).unwrap();
}

#[test]
fn a_collective_waits_until_the_earlier_launches_on_all_devices_have_ended() {
    let mut worker = Harness::new();
    for (number, device) in (1..).zip(DEVICES) {
        let program = worker.load_on(&[device], local(0));
        worker.launch(number, program, &[]);
    }
    let program = worker.load(collective(0));
    worker.launch(3, program, &[]);
    for (number, earlier) in [1, 2].map(|number| (number, worker.run(number).accept())) {
        worker.assert_waits();
        earlier.end(Ok(()));
        worker.report(number).unwrap();
    }
    worker.succeed(3);
}

#[test]
fn nothing_starts_until_a_collective_has_ended() {
    for next in [local(0), collective(0)] {
        let mut worker = Harness::new();
        let (first, next) = (worker.load(collective(0)), worker.load(next));
        worker.launch(1, first, &[]);
        worker.launch(2, next, &[]);
        let run = worker.run(1).accept();
        worker.assert_waits();
        run.end(Ok(()));
        worker.report(1).unwrap();
        worker.succeed(2);
    }
}

#[test]
fn a_program_is_loaded_once_at_its_first_launch() {
    let mut worker = Harness::new();
    let program = worker.load(local(0));
    worker.assert_waits();
    assert_eq!(worker.platform.count(Call::Load { engine: 0 }), 0);
    for number in 1..=3 {
        worker.launch(number, program, &[]);
        worker.succeed(number);
    }
    assert_eq!(worker.platform.count(Call::Load { engine: 0 }), 1);
}

#[test]
fn a_queued_launch_keeps_its_program_and_its_arguments() {
    let mut worker = Harness::new();
    let (nullary, unary) = (worker.load(local(0)), worker.load(local(1)));
    worker.upload(100, [10, 11]);
    worker.launch(1, nullary, &[]);
    worker.launch(2, unary, &[100]);
    worker.send(Command::Unload(unary));
    worker.send(Command::Free(vec![BufferId(100)]));
    worker.succeed(1);
    assert_eq!(worker.succeed(2).args, [(Origin::Import, vec![10, 11])]);
}

#[test]
fn garbage_is_collected_once_the_queue_is_empty() {
    let mut worker = Harness::new();
    let program = worker.load(local(0));
    worker.upload(100, [10, 11]);
    (1..=2).for_each(|number| worker.launch(number, program, &[]));
    let first = worker.run(1);
    worker.send(Command::Free(vec![BufferId(100)]));
    first.end(Ok(()));
    let second = worker.run(2);
    assert_eq!(worker.platform.count(Call::CollectGarbage), 0);
    second.end(Ok(()));
    until(|| worker.platform.count(Call::CollectGarbage) == 1);
}

#[test]
fn an_idle_worker_collects_even_a_little_garbage() {
    let mut worker = Harness::new();
    worker.compute(1);
    worker.assert_waits();
    worker.send(Command::Free(vec![BufferId(1)]));
    until(|| worker.platform.count(Call::CollectGarbage) == 1);
}

#[test]
fn launch_ids_are_positive_and_differ_between_neighbours() {
    for position in [0, i32::MAX as u64 - 1, i32::MAX as u64, u32::MAX.into(), u64::MAX - 1] {
        assert!(launch_id(position) > 0);
        assert_ne!(launch_id(position), launch_id(position + 1));
    }
}
