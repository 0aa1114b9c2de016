//! Which launches the controller sends, and when.

mod support;

use std::time::Duration;

use byway_array::{DeviceId, DeviceList};
use byway_controller::{Action, Event, Limits, Request, Response};
use byway_protocol::{
    Code, Command, Error, Execute, Handle, Regroup, Report, Result, SessionId, Shards,
};
use support::Cluster;

#[test]
fn sessions_take_turns() {
    let mut cluster = Cluster::new(1, Limits::default());
    let (early, late) = (cluster.open_session(), cluster.open_session());
    let (early, late) = (cluster.load(early, &[0], 0), cluster.load(late, &[0], 0));
    let backlog: Vec<_> = (0..50).map(|_| cluster.launch(early)).collect();
    let mut order = cluster.sent();
    assert_eq!(order, backlog[..3]);
    let few: Vec<_> = (0..2).map(|_| cluster.launch(late)).collect();
    for finished in 0..5 {
        cluster.done(&[0], order[finished]);
        order.extend(cluster.sent());
    }
    assert_eq!(order[3..], [backlog[3], few[0], backlog[4], few[1], backlog[5]]);
}

#[test]
fn programs_on_disjoint_workers_run_at_the_same_time() {
    let mut cluster = Cluster::new(4, Limits::default());
    let session = cluster.open_session();
    let (left, right) = (cluster.load(session, &[0, 1], 0), cluster.load(session, &[2, 3], 0));
    (0..50).for_each(|_| _ = cluster.launch(left));
    let other = cluster.launch(right);
    let sent = cluster.sent();
    assert!(sent.len() < 50 && sent.contains(&other));
}

#[test]
fn a_wide_launch_is_not_starved_by_narrow_ones() {
    let mut cluster = Cluster::new(3, Limits::default());
    let (busy, other) = (cluster.open_session(), cluster.open_session());
    let (narrow, wide) = (cluster.load(busy, &[0, 1], 0), cluster.load(other, &[0, 1, 2], 0));
    let first = cluster.launch(narrow);
    assert_eq!(cluster.sent(), [first]);
    let waiting = cluster.launch(wide);
    cluster.launch(narrow);
    assert_eq!(cluster.sent(), []);
    cluster.done(&[0, 1], first);
    assert_eq!(cluster.sent(), [waiting]);
}

#[test]
fn a_full_session_is_told_of_room_once() {
    let mut cluster = Cluster::new(1, Limits { session_ops: 8, ..Limits::default() });
    let (session, other) = (cluster.open_session(), cluster.open_session());
    let program = cluster.load(session, &[0], 0);
    let ops: Vec<_> = (0..8).map(|_| cluster.launch(program)).collect();
    assert!(cluster.controller.must_pause(session) && !cluster.controller.must_pause(other));
    let read = cluster.request(session, Request::Read);
    assert_eq!(cluster.response(read), None);
    let mut is_told = |op| {
        cluster.done(&[0], op);
        cluster.response(read) == Some(Ok(Response::Done))
    };
    let told: Vec<_> = ops.into_iter().map(&mut is_told).collect();
    assert_eq!(told, [false, true, false, false, false, false, false, false]);
    assert!(!cluster.controller.must_pause(session));
}

#[test]
fn only_the_last_reader_of_a_deleted_array_may_overwrite_it() {
    let mut cluster = Cluster::new(1, Limits::default());
    let session = cluster.open_session();
    let (make, step) = (cluster.load(session, &[0], 0), cluster.load(session, &[0], 1));
    let (_, made) = cluster.call(make, &[]);
    let arrays = cluster.controller.arrays(session, &[made]).unwrap();
    let &Shards::Whole(buffer) = arrays[0].shards() else { panic!("a result is a buffer") };
    for _ in 0..2 {
        let run = Execute { keep: vec![0], ..cluster.run_of(step, &[made]) };
        cluster.execute(session, run);
    }
    cluster.request(session, Request::Delete(vec![made]));
    let freed: Vec<_> = cluster.launches().into_iter().map(|launch| launch.free).collect();
    assert_eq!(freed, [vec![], vec![], vec![buffer]]);
}

#[test]
fn a_collective_that_is_failed_from_outside_is_aborted_without_a_word_from_its_workers() {
    let mut cluster = Cluster::new(2, Limits::default());
    let session = cluster.open_session();
    let program = cluster.load(session, &[0, 1], 0);
    cluster.launch(program);
    cluster.request(session, Request::Mark);
    assert!(!cluster.actions().iter().any(is_resume));
    cluster.request(session, Request::Interrupt(Error::interrupted()));
    assert!(cluster.actions().iter().any(is_resume));
}

#[test]
fn a_loss_aborts_no_collective_of_survivors_that_had_all_they_needed() {
    let mut cluster = Cluster::new(3, Limits::default());
    let session = cluster.open_session();
    let (make, step) = (cluster.load(session, &[2], 0), cluster.load(session, &[0, 1], 1));
    let (far, near) = (cluster.call(make, &[]).1, Handle(1000));
    let devices = DeviceList::new(vec![DeviceId(0), DeviceId(1)]).unwrap();
    let how = Regroup::Copy(Some(devices), None);
    let copy = Request::Regroup { inputs: vec![far], results: vec![near], donate: false, how };
    cluster.request_now(session, copy).unwrap();
    let (reader, _) = cluster.call(step, &[near]);
    assert!(cluster.sent().contains(&reader));
    cluster.lose(2);
    cluster.done(&[0, 1], reader);
    assert!(!cluster.actions().iter().any(is_resume));
}

#[test]
fn work_for_a_closed_session_is_cancelled() {
    let mut cluster = Cluster::new(1, Limits::default());
    let session = cluster.open_session();
    let program = cluster.load(session, &[0], 0);
    cluster.handle(Event::CloseSession(session));
    let late = cluster.run_of(program, &[]);
    let response = cluster.request_now(session, Request::Execute(late));
    assert_eq!(response.unwrap_err().code, Code::Cancelled);
    assert_eq!(cluster.sent(), []);
    assert!(cluster.controller.is_empty());
}

#[test]
fn a_group_finishes_the_launches_of_one_epoch_before_it_enters_the_next() {
    let mut cluster = Cluster::new(3, Limits::default());
    let session = cluster.open_session();
    let program = cluster.load(session, &[0, 1], 0);
    let before = cluster.launch(program);
    assert_eq!(cluster.sent(), [before]);
    cluster.lose(2);
    let after = cluster.launch(program);
    cluster.done(&[0], before);
    assert_eq!(cluster.sent(), []);
    cluster.done(&[1], before);
    assert_eq!(cluster.sent(), [after]);
}

#[test]
fn a_thread_may_queue_two_seconds_of_work_or_32_launches() {
    for (micros, expected) in [(1_000_000, 32), (10_000, 200), (5, 1024)] {
        // A full session gets no grant on any stream.
        let mut cluster = Cluster::new(1, Limits { session_ops: 2048, ..Limits::default() });
        let session = cluster.open_session();
        let program = cluster.load(session, &[0], 0);
        let first = cluster.launch(program);
        cluster.actions();
        assert_eq!(grant(&mut cluster, session, 0), launches(31));
        cluster.report(0, Report::Done { op: first, micros });
        assert_eq!(grant(&mut cluster, session, 0), launches(expected));
        let queued: Vec<_> = (0..expected).map(|_| cluster.launch(program)).collect();
        let waiting = cluster.request(session, Request::Grant(0));
        assert_eq!(cluster.response(waiting), None);
        assert_eq!(grant(&mut cluster, session, 1), launches(expected));
        for &op in &queued[..=queued.len() / 8] {
            assert_eq!(cluster.response(waiting), None);
            cluster.report(0, Report::Done { op, micros });
        }
        assert_eq!(cluster.response(waiting), launches(expected / 8 + 1));
    }
}

#[test]
fn a_grant_allows_for_the_slowest_program_and_counts_each_worker_apart() {
    let mut cluster = Cluster::new(2, Limits::default());
    let session = cluster.open_session();
    let programs = [cluster.load(session, &[0], 0), cluster.load(session, &[1], 0)];
    for (worker, micros) in [(0, 5), (1, 1_000_000)] {
        let op = cluster.launch(programs[worker as usize]);
        cluster.actions();
        cluster.report(worker, Report::Done { op, micros });
    }
    assert_eq!(grant(&mut cluster, session, 0), launches(32));
    (0..16).for_each(|_| _ = cluster.launch(programs[1]));
    (0..500).for_each(|_| _ = cluster.launch(programs[0]));
    assert_eq!(grant(&mut cluster, session, 0), launches(16));
}

fn is_resume(action: &Action) -> bool {
    matches!(action, Action::Send(_, Command::Resume { .. }))
}

fn grant(cluster: &mut Cluster, session: SessionId, stream: u64) -> Option<Result<Response>> {
    let id = cluster.request(session, Request::Grant(stream));
    cluster.response(id)
}

fn launches(count: u64) -> Option<Result<Response>> {
    Some(Ok(Response::Count(count)))
}

#[test]
fn a_deadline_does_not_wait_for_a_rare_heartbeat() {
    let mut cluster = Cluster::with(1, |config| {
        config.heartbeat_timeout = Duration::from_secs(600);
        config.launch_deadline = Some(Duration::from_secs(3));
    });
    let (session, began) = (cluster.open_session(), cluster.now);
    let program = cluster.load(session, &[0], 0);
    let stalled = cluster.launch(program);
    let cancels =
        |a: &Action| matches!(a, Action::Send(_, Command::Cancel(op, _)) if *op == stalled);
    while !cluster.actions().iter().any(cancels) {
        cluster.now = cluster.controller.next_timer();
        cluster.handle(Event::Timer);
    }
    assert_eq!(cluster.now - began, Duration::from_secs(4));
}
