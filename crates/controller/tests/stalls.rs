//! Who is blamed for a stall, what the deadline does about it, and who counts as a straggler.

mod support;

use std::time::Duration;

use byway_controller::{Action, Event, MembershipChange, RecoveryMode, Request};
use byway_protocol::{Command, LaunchTimes, OpId, Phase, Progress, Report, SessionId};
use support::Cluster;

const DEADLINE: u64 = 10;

/// What a worker says of its first launch at each second. A frozen one says nothing.
type Answer = fn(u32, u64) -> Option<(Phase, u64)>;

#[derive(Default, Debug)]
struct Outcome {
    warnings: Vec<String>,
    lost: Vec<u32>,
    failed: Vec<(OpId, String)>,
}

fn start(mode: RecoveryMode) -> (Cluster, SessionId) {
    let mut cluster = Cluster::with(3, |config| {
        config.heartbeat_timeout = Duration::from_secs(600);
        config.stall_warning = Duration::from_secs(6);
        config.launch_deadline = Some(Duration::from_secs(DEADLINE));
        config.recovery.mode = mode;
        // No snapshot is taken, which these workers could not do.
        config.limits.snapshot_interval = Duration::from_secs(3600);
    });
    let session = cluster.open_session();
    (cluster, session)
}

fn launch(cluster: &mut Cluster, session: SessionId, devices: &[u32]) -> OpId {
    let program = cluster.load(session, devices, 0);
    cluster.launch(program)
}

fn pass(cluster: &mut Cluster, seconds: u64, answer: Answer) -> Outcome {
    let mut outcome = Outcome::default();
    for second in 0..seconds {
        let mut actions = cluster.actions();
        cluster.now += Duration::from_secs(1);
        cluster.handle(Event::Timer);
        actions.extend(cluster.actions());
        for action in actions {
            match action {
                Action::Send(workers, Command::Progress(launch)) => {
                    for worker in workers.iter() {
                        let Some((phase, steps)) = answer(worker.0, second) else { continue };
                        let all = launch.map(|(op, _)| Progress { op, phase, steps });
                        cluster.report(worker.0, Report::Progress(Vec::from_iter(all)));
                    }
                }
                Action::Send(_, Command::Cancel(op, error)) if !error.is_recoverable => {
                    outcome.failed.push((op, error.to_string()))
                }
                Action::Membership(MembershipChange::Lost { worker, .. }) => {
                    outcome.lost.push(worker.0)
                }
                Action::Stalled(line) | Action::Warn(line) => outcome.warnings.push(line),
                _ => {}
            }
        }
    }
    outcome
}

const ONE_RUNS: Answer =
    |worker, _| Some((if worker == 1 { Phase::Running } else { Phase::Waiting }, 0));

#[test]
fn only_the_worker_that_has_not_arrived_is_replaced() {
    let (mut cluster, session) = start(RecoveryMode::Exact);
    launch(&mut cluster, session, &[0, 1, 2]);
    let early = pass(&mut cluster, DEADLINE, ONE_RUNS);
    let warning = format!(
        " of client {session} has waited 6 s for worker 1 (workers 0, 2 have arrived and wait)"
    );
    assert_eq!((early.warnings, early.lost), (vec![warning], vec![]));
    // The survivors are slow to abort, which must not end the recovery.
    let late = pass(&mut cluster, 5, ONE_RUNS);
    assert_eq!((late.lost, late.failed, late.warnings), (vec![1], vec![], vec![]));
    assert!(cluster.controller.recovery_status(session).lost_seconds > DEADLINE as f64);
}

#[test]
fn a_frozen_worker_is_blamed_whatever_it_said_last() {
    let (mut cluster, session) = start(RecoveryMode::Exact);
    launch(&mut cluster, session, &[0, 1, 2]);
    let answer: Answer =
        |worker, second| (worker != 2 || second < 4).then_some((Phase::Waiting, 0));
    assert_eq!(pass(&mut cluster, DEADLINE + 1, answer).lost, [2]);
}

#[test]
fn nobody_is_replaced_for_a_client_that_would_not_recover() {
    for mode in [RecoveryMode::Off, RecoveryMode::Exact] {
        let (mut cluster, session) = start(mode);
        cluster.request(session, Request::DisableRecovery);
        let op = launch(&mut cluster, session, &[0, 1, 2]);
        let Outcome { lost, failed, .. } = pass(&mut cluster, DEADLINE + 1, ONE_RUNS);
        assert!(lost.is_empty() && failed[0].0 == op && failed[0].1.contains("for worker 1 ("));
    }
}

#[test]
fn nobody_is_replaced_if_another_client_there_would_not_recover() {
    let (mut cluster, session) = start(RecoveryMode::Exact);
    let other = cluster.open_session();
    cluster.request(other, Request::DisableRecovery);
    let earlier = launch(&mut cluster, other, &[1]);
    cluster.actions();
    cluster.done(&[1], earlier);
    let op = launch(&mut cluster, session, &[0, 1, 2]);
    let Outcome { lost, failed, .. } = pass(&mut cluster, 3 * DEADLINE, ONE_RUNS);
    assert_eq!((lost, failed[0].0), (vec![], op));
}

#[test]
fn a_launch_fails_without_a_replacement_if_no_worker_stands_out() {
    let all_run: Answer = |_, _| Some((Phase::Running, 0));
    let all_exchange: Answer = |worker, second| Some((ONE_RUNS(worker, 0)?.0, second));
    for answer in [all_run, all_exchange] {
        let (mut cluster, session) = start(RecoveryMode::Exact);
        launch(&mut cluster, session, &[0, 1, 2]);
        let Outcome { lost, failed, .. } = pass(&mut cluster, DEADLINE + 1, answer);
        assert!(lost.is_empty() && failed[0].1.contains("for workers 0-2, which is past"));
    }
}

#[test]
fn a_worker_that_comes_late_from_healthy_work_gets_its_whole_time() {
    let (mut cluster, session) = start(RecoveryMode::Exact);
    let earlier = [(); 2].map(|()| launch(&mut cluster, session, &[1]));
    launch(&mut cluster, session, &[0, 1, 2]);
    for op in earlier {
        let Outcome { lost, failed, .. } = pass(&mut cluster, DEADLINE - 1, ONE_RUNS);
        assert_eq!((lost, failed), (vec![], vec![]));
        cluster.done(&[1], op);
    }
    assert_eq!(pass(&mut cluster, DEADLINE, ONE_RUNS).lost, []);
    assert_eq!(pass(&mut cluster, 1, ONE_RUNS).lost, [1]);
}

#[test]
fn the_launches_behind_a_hung_one_fail_in_their_turn() {
    let (mut cluster, session) = start(RecoveryMode::Off);
    // The last finds no room on the worker.
    let ops = [(); 4].map(|()| launch(&mut cluster, session, &[1]));
    let (last, result) = {
        let program = cluster.load(session, &[1], 0);
        cluster.call(program, &[])
    };
    let failed = pass(&mut cluster, 4 * DEADLINE, ONE_RUNS).failed;
    assert_eq!(Vec::from_iter(failed.iter().map(|failure| failure.0)), ops[..3]);
    assert!(failed[1].1.contains("for worker 1 (still running"), "{failed:?}");
    let error = cluster.request_now(session, Request::Wait(vec![result])).unwrap_err();
    assert!(error.message.ends_with("past --launch-deadline"), "{last}: {error}");
}

#[test]
fn a_worker_that_a_gone_client_has_left_hung_is_replaced() {
    let (mut cluster, session) = start(RecoveryMode::Exact);
    launch(&mut cluster, session, &[1]);
    cluster.actions();
    cluster.handle(Event::CloseSession(session));
    assert_eq!(pass(&mut cluster, DEADLINE + 1, ONE_RUNS).lost, [1]);
}

#[test]
fn only_a_worker_that_is_steadily_and_notably_slower_is_a_straggler() {
    let (mut cluster, session) = start(RecoveryMode::Exact);
    launch(&mut cluster, session, &[0, 1, 2]);
    let sent = cluster.launches().remove(0);
    cluster.done(&[0, 1, 2], sent.op);
    pass(&mut cluster, 1, ONE_RUNS);
    let mut period = |millis: [u64; 3]| {
        for (worker, millis) in (0..).zip(millis) {
            let times = LaunchTimes { program: sent.program, launches: 4, micros: 4000 * millis };
            cluster.report(worker, Report::LaunchTimes(vec![times]));
        }
        let warnings = pass(&mut cluster, 1, ONE_RUNS).warnings;
        let slots = cluster.controller.slots().iter();
        (Vec::from_iter(slots.map(|slot| slot.straggler.as_ref().map(|s| s.ratio))), warnings)
    };
    let (slow, even) = ([100, 250, 100], [100, 110, 100]);
    for millis in [slow, slow, even, slow, slow, [1, 5, 1], [1, 5, 1], [1, 5, 1], slow, slow] {
        assert_eq!(period(millis), (vec![None; 3], vec![]));
    }
    let warning =
        "worker 1 takes 2.5 times as long as its peers:  takes it 250.0 ms, and them 100.0 ms";
    assert_eq!(period(slow), (vec![None, Some(2.5), None], vec![warning.into()]));
    assert_eq!([period(even).0[1], period(even).0[1]], [Some(2.5); 2]);
    assert_eq!(period(even), (vec![None; 3], vec!["worker 1 keeps up again".into()]));
}
