//! Which array the engine is given for an argument, and when a donated one is copied.

use byway_protocol::{BufferId, Code, Command, Launch, ShardRef, Shards, Signature};

use super::fake::Origin;
use super::harness::{ARRAY_BYTES, DEVICES, Harness, donating, launch, local};

#[test]
fn a_donated_result_that_nobody_else_holds_is_overwritten_in_place() {
    let mut worker = Harness::with_memory(ARRAY_BYTES);
    let (values, program) = (worker.compute(1), worker.load(donating(1)));
    worker.launch_and_free(2, program, &[1]);
    assert_eq!(worker.succeed(2).args, [(Origin::Launch, values)]);
    assert_eq!(worker.launcher().table.budget.duplicated(), 0);
}

#[test]
fn a_result_that_is_still_being_computed_is_donated_in_place() {
    let mut worker = Harness::new();
    let (first, second) = (worker.load(local(0)), worker.load(donating(1)));
    worker.launch(1, first, &[]);
    worker.launch_and_free(2, second, &[1]);
    worker.run(1).accept();
    assert_eq!(worker.run(2).args[0].0, Origin::Launch);
}

#[test]
fn a_donated_argument_is_copied_while_another_array_has_its_buffer() {
    let mut worker = Harness::new();
    let (values, program) = (worker.compute(1), worker.load(donating(1)));
    worker.launch(2, program, &[1]);
    assert_eq!(worker.succeed(2).args, [(Origin::Duplicate, values)]);
    assert_eq!(worker.launcher().table.budget.duplicated(), ARRAY_BYTES);
}

#[test]
fn a_donated_argument_is_copied_while_a_task_holds_it() {
    let mut worker = Harness::new();
    let (values, program) = (worker.compute(1), worker.load(donating(1)));
    let _held = worker.input(1);
    worker.launch_and_free(2, program, &[1]);
    assert_eq!(worker.succeed(2).args, [(Origin::Duplicate, values)]);
}

#[test]
fn a_donated_argument_is_copied_while_its_bytes_are_being_read() {
    let mut worker = Harness::new();
    let (values, program) = (worker.compute(1), worker.load(donating(1)));
    let _bytes = worker.input(1).read_blocking(DEVICES[1]).unwrap();
    worker.launch_and_free(2, program, &[1]);
    assert_eq!(worker.succeed(2).args, [(Origin::Duplicate, values)]);
}

#[test]
fn a_buffer_that_is_passed_twice_is_copied_only_where_it_is_donated() {
    let mut worker = Harness::new();
    let (values, program) = (worker.compute(1), worker.load(donating(2)));
    worker.launch_and_free(2, program, &[1, 1]);
    let args = [(Origin::Duplicate, values.clone()), (Origin::Launch, values)];
    assert_eq!(worker.succeed(2).args, args);
}

#[test]
fn the_copy_of_a_donated_argument_must_fit_the_budget() {
    let mut worker = Harness::with_memory(2 * ARRAY_BYTES - 1);
    let (values, program) = (worker.compute(1), worker.load(donating(1)));
    worker.launch(2, program, &[1]);
    let error = worker.failure(2);
    assert_eq!(error.code, Code::ResourceExhausted);
    assert!(error.message.contains("argument 0 is donated"), "{error}");
    assert_eq!(worker.read(1), Ok(values));
}

#[test]
fn a_donated_argument_leaves_the_budget_when_its_collective_starts() {
    let mut worker = Harness::new();
    worker.compute(1);
    let program = worker.load(Signature { collective: true, ..donating(1) });
    worker.launch_and_free(2, program, &[1]);
    worker.run(2).accept();
    worker.assert_waits();
    assert_eq!(worker.launcher().table.budget.by_device().iter().sum::<u64>(), ARRAY_BYTES);
}

#[test]
fn donated_bytes_move_into_the_engine_and_are_given_up_only_if_nobody_can_read_them() {
    let mut worker = Harness::new();
    let program = worker.load(donating(1));
    (101..=103).for_each(|buffer| worker.upload(buffer, [10, 11]));
    let _bytes = worker.input(102).read_blocking(DEVICES[0]).unwrap();
    worker.launch_and_free(1, program, &[101]);
    worker.launch_and_free(2, program, &[102]);
    worker.launch(3, program, &[103]);
    for (number, is_unread) in [(1, true), (2, false), (3, false)] {
        let args = [(Origin::ImportWritable { is_unread }, vec![10, 11])];
        assert_eq!(worker.succeed(number).args, args, "launch {number}");
    }
}

#[test]
fn an_argument_in_another_layout_is_imported_anew() {
    let mut worker = Harness::new();
    let mut signature = local(1);
    signature.parameters[0].layout = Some(vec![0, 1]);
    let (values, program) = (worker.compute(1), worker.load(signature));
    worker.launch(2, program, &[1]);
    assert_eq!(worker.succeed(2).args, [(Origin::Import, values)]);
}

#[test]
fn shards_of_several_buffers_are_assembled_and_copied_if_any_of_those_is_shared() {
    for (freed, origin) in [(&[1, 2][..], Origin::Assemble), (&[1], Origin::Duplicate)] {
        let mut worker = Harness::new();
        let values = vec![worker.compute(1)[0], worker.compute(2)[1]];
        let program = worker.load(donating(1));
        let pick = |buffer, device| ShardRef { buffer: BufferId(buffer), device };
        let args = vec![Shards::Picked([pick(1, DEVICES[0]), pick(2, DEVICES[1])].into())];
        let free = freed.iter().copied().map(BufferId).collect();
        worker.send(Command::Launch(Launch { args, free, ..launch(3, program, &[]) }));
        assert_eq!(worker.succeed(3).args, [(origin, values)]);
    }
}
