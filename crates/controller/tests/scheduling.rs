//! Which launches the controller sends, and when.

use std::sync::Arc;

use byway_array::{ArraySpec, DType, DeviceId, DeviceList, MemoryKind, Shape, ShardSpec};
use byway_controller::{Action, Controller, Grant, Limits};
use byway_ifrt::{Handle, Regroup};
use byway_link::{
    Code, Command, Error, Launch, OpId, Port, Program, ProgramId, SessionId, Shards, Signature,
    Source, Topology, WorkerId,
};

/// Workers of one device each.
struct Cluster {
    controller: Controller,
}

impl Cluster {
    fn new(workers: usize, limits: Limits) -> Self {
        Self { controller: Controller::new(Topology::new(vec![1; workers]), limits) }
    }

    /// A program that takes so many scalars, donates them, and makes one on its first device.
    fn load(&mut self, devices: &[u32], parameters: usize) -> ProgramId {
        let spec =
            ShardSpec { dtype: DType::F32, shape: Shape::default(), memory: MemoryKind::Device };
        let port = Port { spec: spec.clone(), layout: None };
        let signature = Signature {
            parameters: vec![port.clone(); parameters],
            results: vec![port],
            donated: (0..parameters as u32).collect(),
            collective: devices.len() > 1,
            ..Signature::default()
        };
        let devices = DeviceList::new(devices.iter().copied().map(DeviceId).collect()).unwrap();
        let result = Arc::new(ArraySpec::single(spec, devices[0]));
        let (digest, module, options) = Default::default();
        let source = Source { digest, module, options, devices, replicas: 1 };
        let program = Program { source, binary: None, signature, callbacks: None };
        self.controller.load_program(Arc::new(program), Arc::new([result])).unwrap()
    }

    fn launch(&mut self, session: SessionId, program: ProgramId) -> OpId {
        self.controller.launch(session, 0, program, Vec::new()).unwrap().0
    }

    fn grant(&mut self, session: SessionId, stream: u64, programs: &[ProgramId]) -> Grant {
        self.controller.grant(session, stream, programs.iter().copied())
    }

    fn actions(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.controller.poll()).collect()
    }

    fn launches(&mut self) -> Vec<Launch> {
        let launch = |action| match action {
            Action::Send(_, Command::Launch(launch)) => Some(launch),
            _ => None,
        };
        self.actions().into_iter().filter_map(launch).collect()
    }

    fn sent(&mut self) -> Vec<OpId> {
        self.launches().iter().map(|launch| launch.op).collect()
    }

    fn done(&mut self, workers: &[u32], op: OpId) {
        workers.iter().for_each(|&worker| self.controller.done(WorkerId(worker), op, 1_000_000));
    }
}

#[test]
fn sessions_take_turns() {
    let mut cluster = Cluster::new(1, Limits::default());
    let program = cluster.load(&[0], 0);
    let (early, late) = (cluster.controller.open_session(), cluster.controller.open_session());
    let backlog: Vec<_> = (0..50).map(|_| cluster.launch(early, program)).collect();
    let mut order = cluster.sent();
    assert_eq!(order, backlog[..3]);
    let few: Vec<_> = (0..2).map(|_| cluster.launch(late, program)).collect();
    for finished in 0..5 {
        cluster.done(&[0], order[finished]);
        order.extend(cluster.sent());
    }
    assert_eq!(order[3..], [backlog[3], few[0], backlog[4], few[1], backlog[5]]);
}

#[test]
fn programs_on_disjoint_workers_run_at_the_same_time() {
    let mut cluster = Cluster::new(4, Limits::default());
    let (left, right) = (cluster.load(&[0, 1], 0), cluster.load(&[2, 3], 0));
    let session = cluster.controller.open_session();
    (0..50).for_each(|_| _ = cluster.launch(session, left));
    let other = cluster.launch(session, right);
    let sent = cluster.sent();
    assert!(sent.len() < 50 && sent.contains(&other));
}

#[test]
fn a_wide_launch_is_not_starved_by_narrow_ones() {
    let mut cluster = Cluster::new(3, Limits::default());
    let (narrow, wide) = (cluster.load(&[0, 1], 0), cluster.load(&[0, 1, 2], 0));
    let (busy, other) = (cluster.controller.open_session(), cluster.controller.open_session());
    let first = cluster.launch(busy, narrow);
    assert_eq!(cluster.sent(), [first]);
    let waiting = cluster.launch(other, wide);
    cluster.launch(busy, narrow);
    assert_eq!(cluster.sent(), []);
    cluster.done(&[0, 1], first);
    assert_eq!(cluster.sent(), [waiting]);
}

#[test]
fn a_full_session_is_told_of_room_once() {
    let mut cluster = Cluster::new(1, Limits { session_ops: 8, ..Limits::default() });
    let program = cluster.load(&[0], 0);
    let (session, other) = (cluster.controller.open_session(), cluster.controller.open_session());
    let ops: Vec<_> = (0..8).map(|_| cluster.launch(session, program)).collect();
    cluster.actions();
    assert!(cluster.controller.is_full(session) && !cluster.controller.is_full(other));
    let mut is_told = |op| {
        cluster.done(&[0], op);
        cluster.actions().iter().any(|action| matches!(action, Action::Room(s) if *s == session))
    };
    let told: Vec<_> = ops.into_iter().map(&mut is_told).collect();
    assert_eq!(told, [false, true, false, false, false, false, false, false]);
    assert!(!cluster.controller.is_full(session));
}

#[test]
fn only_the_last_reader_of_a_deleted_array_may_overwrite_it() {
    let mut cluster = Cluster::new(1, Limits::default());
    let (make, step) = (cluster.load(&[0], 0), cluster.load(&[0], 1));
    let controller = &mut cluster.controller;
    let session = controller.open_session();
    let (_, made) = controller.launch(session, 0, make, Vec::new()).unwrap();
    let &Shards::Whole(buffer) = made[0].shards() else { panic!("a result is a buffer") };
    controller.bind(session, &[Handle(1)], Ok(made.clone())).unwrap();
    controller.launch(session, 0, step, made.clone()).unwrap();
    controller.launch(session, 0, step, made).unwrap();
    controller.delete(session, [Handle(1)]);
    let freed: Vec<_> = cluster.launches().into_iter().map(|launch| launch.free).collect();
    assert_eq!(freed, [vec![], vec![], vec![buffer]]);
}

#[test]
fn a_collective_that_is_failed_from_outside_is_aborted_without_a_word_from_its_workers() {
    let mut cluster = Cluster::new(2, Limits::default());
    let (program, session) = (cluster.load(&[0, 1], 0), cluster.controller.open_session());
    let stuck = cluster.launch(session, program);
    cluster.actions();
    cluster.controller.fail(stuck, Error::new(Code::Aborted, "it took too long"));
    assert!(cluster.actions().iter().any(is_resume));
}

#[test]
fn a_loss_aborts_no_collective_of_survivors_that_had_all_they_needed() {
    let mut cluster = Cluster::new(3, Limits::default());
    let (make, step) = (cluster.load(&[2], 0), cluster.load(&[0, 1], 1));
    let controller = &mut cluster.controller;
    let session = controller.open_session();
    let (_, far) = controller.launch(session, 0, make, Vec::new()).unwrap();
    let devices = DeviceList::new(vec![DeviceId(0), DeviceId(1)]).unwrap();
    let near = controller.regroup(session, &far, Regroup::Copy(Some(devices), None)).unwrap();
    let (reader, _) = controller.launch(session, 0, step, near).unwrap();
    assert!(cluster.sent().contains(&reader));
    cluster.controller.worker_lost(WorkerId(2), Error::new(Code::DataLoss, "it was killed"));
    cluster.done(&[0, 1], reader);
    assert!(!cluster.actions().iter().any(is_resume));
}

#[test]
fn work_for_a_closed_session_is_cancelled() {
    let mut cluster = Cluster::new(1, Limits::default());
    let (program, session) = (cluster.load(&[0], 0), cluster.controller.open_session());
    cluster.controller.close_session(session);
    let late = cluster.launch(session, program);
    cluster.controller.wait_for_ops(&[late]);
    let is_cancelled =
        |a: &Action| matches!(a, Action::Resolve(_, Err(e)) if e.code == Code::Cancelled);
    assert!(cluster.actions().iter().any(is_cancelled));
    cluster.controller.release_program(program);
    assert!(cluster.controller.is_empty());
}

fn is_resume(action: &Action) -> bool {
    matches!(action, Action::Send(_, Command::Resume { .. }))
}

#[test]
fn a_group_finishes_the_launches_of_one_epoch_before_it_enters_the_next() {
    let mut cluster = Cluster::new(3, Limits::default());
    let (program, session) = (cluster.load(&[0, 1], 0), cluster.controller.open_session());
    let before = cluster.launch(session, program);
    assert_eq!(cluster.sent(), [before]);
    cluster.controller.worker_lost(WorkerId(2), Error::new(Code::DataLoss, "lost"));
    let after = cluster.launch(session, program);
    cluster.done(&[0], before);
    assert_eq!(cluster.sent(), []);
    cluster.done(&[1], before);
    assert_eq!(cluster.sent(), [after]);
}

#[test]
fn a_thread_may_queue_two_seconds_of_work_or_32_launches() {
    for (micros, expected) in [(1_000_000, 32), (10_000, 200), (5, 1024)] {
        let mut cluster = Cluster::new(1, Limits::default());
        let (program, session) = (cluster.load(&[0], 0), cluster.controller.open_session());
        let first = cluster.launch(session, program);
        cluster.actions();
        assert_eq!(cluster.grant(session, 0, &[program]), Grant::Launches(31));
        cluster.controller.done(WorkerId(0), first, micros);
        assert_eq!(cluster.grant(session, 0, &[program]), Grant::Launches(expected));
        let queued: Vec<_> = (0..expected).map(|_| cluster.launch(session, program)).collect();
        let Grant::After(wait) = cluster.grant(session, 0, &[program]) else { panic!("granted") };
        assert_eq!(cluster.grant(session, 1, &[program]), Grant::Launches(expected));
        let is_resolved = |action: &Action| matches!(action, Action::Resolve(w, _) if *w == wait);
        for &op in &queued[..=queued.len() / 8] {
            assert!(!cluster.actions().iter().any(is_resolved));
            cluster.controller.done(WorkerId(0), op, micros);
        }
        assert!(cluster.actions().iter().any(is_resolved));
        assert_eq!(cluster.grant(session, 0, &[program]), Grant::Launches(expected / 8 + 1));
    }
}

#[test]
fn a_grant_allows_for_the_slowest_program_and_counts_each_worker_apart() {
    let mut cluster = Cluster::new(2, Limits::default());
    let programs = [cluster.load(&[0], 0), cluster.load(&[1], 0)];
    let session = cluster.controller.open_session();
    for (worker, micros) in [(0, 5), (1, 1_000_000)] {
        let op = cluster.launch(session, programs[worker as usize]);
        cluster.actions();
        cluster.controller.done(WorkerId(worker), op, micros);
    }
    assert_eq!(cluster.grant(session, 0, &programs), Grant::Launches(32));
    (0..16).for_each(|_| _ = cluster.launch(session, programs[1]));
    (0..500).for_each(|_| _ = cluster.launch(session, programs[0]));
    assert_eq!(cluster.grant(session, 0, &programs), Grant::Launches(16));
}
