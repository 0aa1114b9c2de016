//! Aborts that pass the commands which they are about.

use byway_protocol::{BufferId, Code, Command, Epoch, Error, OpId, SessionId, Task, Work};

use super::harness::{Harness, collective, launch};

fn cancel(op: u64) -> Command {
    Command::Cancel(OpId(op), Error::interrupted())
}

#[test]
fn a_stuck_collective_is_aborted_before_the_launches_that_failed_with_it_have_arrived() {
    let mut worker = Harness::new();
    let program = worker.load(collective(0));
    worker.launch(1, program, &[]);
    let _stuck = worker.run(1);
    worker.send_over_link(|link| {
        link.send_urgent(&cancel(1));
        link.send_urgent(&cancel(2));
        link.send_urgent(&Command::Resume { through: 2, epoch: Epoch(1) });
    });
    assert_eq!(worker.failure(1).code, Code::Aborted);
    worker.send_over_link(|link| {
        link.send(&Command::Launch(launch(2, program, &[])));
        link.send(&cancel(1));
        link.send(&cancel(2));
        link.send(&Command::Launch(launch(3, program, &[])));
    });
    assert_eq!(worker.failure(2), Error::interrupted());
    assert_eq!(worker.succeed(3).engine, 1);
}

#[test]
fn a_task_fails_when_it_arrives_behind_its_cancellation() {
    let mut worker = Harness::new();
    let task = Task {
        op: OpId(1),
        session: SessionId(1),
        attempt: 0,
        inputs: Vec::new(),
        first_output: BufferId(1),
        outputs: Vec::new(),
        work: Work::Upload { parts: Vec::new() },
    };
    worker.send_over_link(|link| {
        link.send(&Command::Task(Box::new(task)));
        link.send_urgent(&cancel(1));
    });
    assert_eq!(worker.report(1), Err(Error::interrupted()));
}

#[test]
fn a_cancellation_is_forgotten_at_its_second_copy() {
    let mut worker = Harness::new();
    worker.send_over_link(|link| {
        link.send_urgent(&cancel(1));
        link.send(&cancel(1));
    });
    worker.compute(1);
}
