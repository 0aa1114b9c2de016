//! The pause that follows a failed collective launch, and the epoch that follows the pause.

use byway_protocol::{Code, Command, Epoch, Error, Launch, OpId};

use super::fake::{Call, Origin};
use super::harness::{FIRST_THREADS, Harness, collective, launch, local, shards, until};

#[test]
fn a_failed_collective_pauses_all_launches_until_the_controller_resumes_through_it() {
    for is_accepted in [false, true] {
        let mut worker = Harness::new();
        let program = worker.load(collective(0));
        worker.launch(2, program, &[]);
        let run = if is_accepted { worker.run(2).accept() } else { worker.run(2) };
        run.end(Err(Error::secondary("connection reset")));
        assert!(worker.failure(2).secondary);
        assert_paused_at(&mut worker, 2);
        assert_eq!(worker.launcher().abandoned(), 0);
    }
}

#[test]
fn a_collective_with_a_failed_argument_pauses_too() {
    let mut worker = Harness::new();
    let program = worker.load(collective(1));
    worker.pending(100).settle(Some(&Error::invalid("bad upload")));
    worker.launch(2, program, &[100]);
    assert_eq!(worker.failure(2), Error::invalid("bad upload"));
    assert_paused_at(&mut worker, 2);
}

#[test]
fn a_cancelled_collective_never_runs_and_pauses_when_its_turn_comes() {
    let mut worker = Harness::new();
    let (first, second) = (worker.load(local(0)), worker.load(collective(0)));
    worker.launch(1, first, &[]);
    worker.launch(2, second, &[]);
    worker.send(Command::Cancel(OpId(2), Error::interrupted()));
    assert_eq!(worker.failure(2), Error::interrupted());
    worker.succeed(1);
    assert_paused_at(&mut worker, 2);
}

#[test]
fn there_is_no_pause_if_the_controller_has_resumed_through_the_failure_already() {
    let mut worker = Harness::new();
    let (first, second) = (worker.load(local(0)), worker.load(collective(0)));
    worker.launch(1, first, &[]);
    worker.launch(2, second, &[]);
    worker.send(Command::Cancel(OpId(2), Error::interrupted()));
    worker.failure(2);
    worker.resume(2, 1);
    worker.succeed(1);
    worker.compute(3);
}

#[test]
fn a_failure_on_one_device_is_reported_while_the_others_wait_and_is_final() {
    let mut worker = Harness::new();
    let program = worker.load(collective(0));
    worker.launch(2, program, &[]);
    let run = worker.run(2).accept();
    run.fail_one_device(Error::invalid("bad index"));
    assert_eq!(&*worker.failure(2).message, "step failed on worker 0: bad index");
    run.end(Ok(()));
    until(|| worker.launcher().state.lock().collectives.is_empty());
    assert_paused_at(&mut worker, 2);
    assert!(worker.read(2).is_err());
}

#[test]
fn a_stuck_collective_is_aborted_and_another_thread_takes_over_the_queue() {
    for is_accepted in [false, true] {
        let mut worker = Harness::new();
        let (first, second) = (worker.load(collective(0)), worker.load(local(0)));
        worker.launch(1, first, &[]);
        worker.launch(2, second, &[]);
        let stuck = if is_accepted { worker.run(1).accept() } else { worker.run(1) };
        worker.resume(1, 1);
        assert_eq!(worker.failure(1).code, Code::Aborted);
        // The stuck launch may hold all threads of engine 0.
        assert_eq!(worker.succeed(2).engine, 1);
        assert_eq!(worker.platform.count(Call::Abort { engine: 0, launch_id: stuck.launch_id }), 1);
        assert_eq!(worker.launcher().abandoned(), 1);
    }
}

#[test]
fn an_abandoned_thread_that_comes_back_changes_no_result_and_takes_no_launch() {
    let mut worker = Harness::new();
    let program = worker.load(collective(0));
    (1..=3).for_each(|number| worker.launch(number, program, &[]));
    let stuck = worker.run(1);
    worker.resume(1, 1);
    let aborted = worker.failure(1);
    let second = worker.run(2);
    stuck.end(Ok(()));
    until(|| worker.launcher().abandoned() == 0);
    worker.assert_waits();
    assert_eq!(worker.read(1), Err(aborted));
    second.end(Ok(()));
    worker.report(2).unwrap();
    worker.succeed(3);
}

#[test]
fn a_collective_that_is_aborted_for_an_earlier_failure_needs_a_resume_of_its_own() {
    let mut worker = Harness::new();
    let program = worker.load(collective(0));
    worker.launch(2, program, &[]);
    worker.run(2);
    worker.resume(1, 1);
    assert_eq!(worker.failure(2).code, Code::Aborted);
    until(|| worker.platform.threads() == FIRST_THREADS + 1);
    assert_paused_at(&mut worker, 2);
}

#[test]
fn a_collective_that_has_not_started_is_not_aborted_and_runs_in_the_new_epoch() {
    let mut worker = Harness::new();
    let (program, argument) = (worker.load(collective(1)), worker.pending(100));
    worker.launch(2, program, &[100]);
    worker.assert_waits();
    worker.resume(1, 1);
    argument.fill(shards([10, 11]));
    assert_eq!(worker.succeed(2).engine, 1);
}

#[test]
fn the_first_collective_of_an_epoch_takes_programs_and_values_to_a_new_engine() {
    let mut worker = Harness::new();
    let values = worker.compute(1);
    let (local, collective) = (worker.load(local(1)), worker.load(collective(1)));
    let old_engine = std::sync::Arc::downgrade(&worker.launcher().epochs.engine());
    let steps = [
        (collective, 0, 0, Origin::Launch),
        (local, 1, 0, Origin::Launch),
        (collective, 1, 1, Origin::Import),
        (local, 1, 1, Origin::Import),
        (collective, 1, 1, Origin::Import),
    ];
    for (number, (program, epoch, engine, origin)) in (2..).zip(steps) {
        let epoch = Epoch(epoch);
        worker.send(Command::Launch(Launch { epoch, ..launch(number, program, &[1]) }));
        let run = worker.succeed(number);
        assert_eq!((run.engine, &run.args[..]), (engine, &[(origin, values.clone())][..]));
    }
    until(|| old_engine.strong_count() == 0);
}

#[test]
fn an_engine_that_is_kept_renews_its_collectives_once_in_each_epoch() {
    let mut worker = Harness::that_keeps_its_engine();
    let (values, program) = (worker.compute(1), worker.load(collective(1)));
    for (number, epoch) in (2..).zip([0, 1, 1, 2]) {
        let launch = Launch { epoch: Epoch(epoch), ..launch(number, program, &[1]) };
        worker.send(Command::Launch(launch));
        assert_eq!(worker.succeed(number).args, [(Origin::Launch, values.clone())]);
        assert_eq!(worker.platform.count(Call::Renew), epoch as usize);
    }
}

/// Asserts that the next launch waits for a `Resume` through this position, and for no more.
#[track_caller]
fn assert_paused_at(worker: &mut Harness, position: u64) {
    let program = worker.load(local(0));
    worker.launch(position + 1, program, &[]);
    worker.assert_waits();
    worker.resume(position - 1, 1);
    worker.assert_waits();
    worker.resume(position, 2);
    worker.succeed(position + 1);
}
