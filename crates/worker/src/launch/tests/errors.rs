//! A launch that is not collective fails alone: the error is in its result, and the next one runs.

use byway_protocol::{Code, Command, Error, OpId, ProgramId, Signature, WorkerId};

use super::fake::UNLOADABLE;
use super::harness::{ARRAY_BYTES, Harness, local, shards, until};

#[test]
fn an_error_in_an_argument_reaches_all_dependent_results_and_nothing_runs() {
    let mut worker = Harness::new();
    let (program, argument) = (worker.load(local(1)), worker.pending(100));
    worker.launch(1, program, &[100]);
    worker.launch(2, program, &[1]);
    worker.assert_waits();
    let error = Error::new(Code::DataLoss, "worker 7 was lost").on(WorkerId(7));
    argument.settle(Some(&error));
    assert_eq!([worker.failure(1), worker.failure(2)], [error.clone(), error]);
    worker.compute(3);
}

#[test]
fn an_error_of_the_engine_names_the_program_and_the_worker() {
    for is_accepted in [false, true] {
        let mut worker = Harness::new();
        let program = worker.load(local(0));
        worker.launch(1, program, &[]);
        let run = if is_accepted { worker.run(1).accept() } else { worker.run(1) };
        run.end(Err(Error::invalid("bad index")));
        let blamed = Error::invalid("step failed on worker 0: bad index").on(WorkerId(0));
        assert_eq!(worker.failure(1), blamed);
        worker.compute(2);
    }
}

#[test]
fn a_program_that_cannot_be_loaded_fails_its_launch() {
    let mut worker = Harness::new();
    let program = worker.load(Signature { name: UNLOADABLE.into(), ..local(0) });
    worker.launch(1, program, &[]);
    assert_eq!(&*worker.failure(1).message, "unloadable failed on worker 0: bad code");
    worker.compute(2);
}

#[test]
fn an_unknown_program_or_argument_fails_the_launch() {
    let mut worker = Harness::new();
    worker.launch(1, ProgramId(99), &[]);
    assert_eq!(worker.report(1).unwrap_err().code, Code::FailedPrecondition);
    let program = worker.load(local(1));
    worker.launch(2, program, &[100]);
    assert_eq!(worker.failure(2).code, Code::FailedPrecondition);
    worker.compute(3);
}

#[test]
fn a_launch_runs_only_if_its_results_and_scratch_memory_fit_the_budget() {
    let mut worker = Harness::with_memory(ARRAY_BYTES);
    let (too_large, fitting) = (Signature { scratch_bytes: 1, ..local(0) }, local(0));
    let (too_large, fitting) = (worker.load(too_large), worker.load(fitting));
    worker.launch(1, too_large, &[]);
    assert_eq!(worker.failure(1).code, Code::ResourceExhausted);
    worker.launch(2, fitting, &[]);
    worker.succeed(2);
    worker.launch(3, fitting, &[]);
    assert_eq!(worker.failure(3).code, Code::ResourceExhausted);
}

#[test]
fn a_launch_that_is_cancelled_before_its_start_fails_at_once_and_never_runs() {
    let mut worker = Harness::new();
    let (program, argument) = (worker.load(local(1)), worker.pending(100));
    (1..=4).for_each(|number| worker.launch(number, program, &[100]));
    worker.assert_waits();
    // The first waits for its argument, and the third in the queue.
    for number in [3, 1] {
        worker.send(Command::Cancel(OpId(number), Error::interrupted()));
        assert_eq!(worker.failure(number), Error::interrupted());
    }
    argument.fill(shards([10, 11]));
    worker.succeed(2);
    worker.succeed(4);
}

#[test]
fn a_launch_that_is_cancelled_while_it_runs_is_left_to_end() {
    for collective in [false, true] {
        let mut worker = Harness::new();
        let program = worker.load(Signature { collective, ..local(0) });
        worker.launch(1, program, &[]);
        let run = worker.run(1).accept();
        until(|| worker.launcher().state.lock().preparing.is_none());
        worker.send(Command::Cancel(OpId(1), Error::interrupted()));
        worker.assert_waits();
        run.end(Ok(()));
        worker.report(1).unwrap();
    }
}
