//! How shards reach devices that have memory of their own, and move among them.

use byway_array::MemoryKind::{Device, PinnedHost};
use byway_protocol::{BufferId, Code, Command, Error, OpId};

use super::fake::{Call, Origin};
use super::harness::{ARRAY_BYTES, Harness, collective, donating, local, shards, until};

#[test]
fn a_copy_is_queued_behind_the_launch_that_makes_its_source_and_stays_off_the_host() {
    let mut worker = Harness::that_queues(u64::MAX);
    let (first, second) = (worker.load(local(0)), worker.load(local(1)));
    worker.launch(1, first, &[]);
    worker.swap(2, 1, Device);
    worker.launch(3, second, &[2]);
    let [source, reader] = [1, 3].map(|number| worker.run(number).accept());
    assert_eq!(reader.args[0].0, Origin::Copy);
    worker.assert_waits();
    source.end(Ok(()));
    worker.report(1).unwrap();
    worker.report(2).unwrap();
    assert_eq!([Call::Export, Call::Import].map(|call| worker.platform.count(call)), [0, 0]);
}

#[test]
fn a_copy_takes_each_shard_from_the_device_that_it_names() {
    let mut worker = Harness::that_queues(u64::MAX);
    worker.upload(100, [10, 11]);
    worker.swap(1, 100, Device);
    worker.report(1).unwrap();
    assert_eq!((worker.read(1), worker.platform.count(Call::Copy)), (Ok(vec![11, 10]), 1));
}

#[test]
fn a_copy_starts_before_any_later_launch_which_may_then_overwrite_its_source() {
    let mut worker = Harness::that_queues(u64::MAX);
    let (source, program) = (worker.pending(100), worker.load(collective(0)));
    let step = worker.load(donating(1));
    worker.swap(1, 100, Device);
    worker.launch(2, program, &[]);
    worker.launch_and_free(3, step, &[100]);
    worker.assert_waits();
    source.fill(shards([10, 11]));
    drop(source);
    worker.run(2).accept();
    assert_eq!(worker.platform.count(Call::Copy), 1);
    assert_eq!(worker.run(3).args, [(Origin::Import, vec![10, 11])]);
    assert_eq!(worker.launcher().table.budget.duplicated(), 0);
}

#[test]
fn a_copy_inherits_the_error_of_its_source() {
    let mut worker = Harness::that_queues(u64::MAX);
    let program = worker.load(local(0));
    worker.launch(1, program, &[]);
    worker.swap(2, 1, Device);
    let source = worker.run(1).accept();
    until(|| worker.platform.count(Call::Copy) == 1);
    source.end(Err(Error::invalid("bad index")));
    assert_eq!(worker.failure(1), worker.failure(2));
}

#[test]
fn a_copy_that_is_cancelled_or_has_no_room_never_starts() {
    let mut worker = Harness::that_queues(2 * ARRAY_BYTES - 1);
    let source = worker.pending(100);
    (1..=2).for_each(|number| worker.swap(number, 100, Device));
    worker.send(Command::Cancel(OpId(1), Error::interrupted()));
    assert_eq!(worker.failure(1), Error::interrupted());
    source.fill(shards([10, 11]));
    assert_eq!(worker.failure(2).code, Code::ResourceExhausted);
    assert_eq!(worker.platform.count(Call::Copy), 0);
}

#[test]
fn bytes_go_to_the_device_at_once_and_are_read_on_the_host_until_they_are_there() {
    let mut worker = Harness::that_queues(u64::MAX);
    worker.upload(100, [10, 11]);
    worker.swap(1, 100, PinnedHost);
    worker.report(1).unwrap();
    assert_eq!(worker.platform.count(Call::Import), 0);
    let link = worker.platform.link.clone();
    let busy = link.write();
    worker.swap(2, 1, Device);
    worker.report(2).unwrap();
    assert_eq!(worker.platform.count(Call::Import), 1);
    assert_eq!((worker.read(2), worker.platform.count(Call::Export)), (Ok(vec![10, 11]), 0));
    drop(busy);
    until(|| worker.input(2).shards().all(|(buffer, _)| !buffer.has_bytes()));
    let program = worker.load(donating(1));
    worker.launch_and_free(3, program, &[2]);
    assert_eq!(worker.succeed(3).args, [(Origin::Import, vec![10, 11])]);
    assert_eq!(worker.platform.count(Call::Import), 1);
}

#[test]
fn an_argument_in_another_layout_is_rearranged_on_its_devices() {
    let mut worker = Harness::that_queues(u64::MAX);
    let mut signature = local(1);
    signature.parameters[0].layout = Some(vec![0, 1]);
    let (first, second) = (worker.load(local(0)), worker.load(signature));
    worker.launch(1, first, &[]);
    worker.launch(2, second, &[1]);
    worker.send(Command::Free(vec![BufferId(1)]));
    worker.run(1).accept();
    assert_eq!(worker.run(2).args[0].0, Origin::Copy);
    assert_eq!([Call::Export, Call::Import].map(|call| worker.platform.count(call)), [0, 0]);
}
