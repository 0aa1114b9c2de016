//! What the controller leaves unsent, so that its work does not outgrow the cluster.

mod support;

use std::time::Duration;

use byway_array::{ArraySpec, DType, DeviceId, DeviceList, MemoryKind, Shape, Sharding, Tiling};
use byway_controller::{Action, Event, Limits, Request};
use byway_protocol::{
    Command, Handle, HostPart, OpId, Report, Upload, Work, WorkerId, WorkerState,
};
use support::Cluster;

/// Lets a beat pass in which the leader reports for worker 1. Gives whether that was sent a heartbeat.
fn beat(cluster: &mut Cluster) -> bool {
    cluster.report(0, Report::Gathered { op: OpId(0), members: 0b10, micros: 0 });
    cluster.now += Duration::from_secs(1);
    cluster.handle(Event::Timer);
    cluster.actions().iter().any(
        |action| matches!(action, Action::Send(to, Command::Request(..)) if to.contains(&WorkerId(1))),
    )
}

#[test]
fn a_member_that_its_leader_reports_for_gets_one_heartbeat_in_ten() {
    let mut cluster = Cluster::with(2, |config| config.team_size = Some(2));
    let mut asked = Vec::new();
    for second in 1..=30 {
        if beat(&mut cluster) {
            asked.push(second);
            cluster.report(1, Report::Alive(0));
        }
    }
    assert_eq!(asked, [10, 20, 30]);
}

#[test]
fn a_member_that_only_its_leader_reaches_is_lost_within_two_timeouts() {
    let mut cluster = Cluster::with(2, |config| config.team_size = Some(2));
    (0..20).for_each(|_| _ = beat(&mut cluster));
    assert_eq!(cluster.controller.slots()[1].state, WorkerState::Lost);
}

#[test]
fn each_worker_is_told_only_of_its_own_parts_of_an_upload() {
    let mut cluster = Cluster::new(3, Limits::default());
    let (session, shape) = (cluster.open_session(), Shape::new(vec![3]).unwrap());
    let devices = DeviceList::new([2, 0, 1].map(DeviceId).into()).unwrap();
    let part = |&device: &DeviceId| HostPart {
        host_buffer: Handle(device.0.into()),
        devices: vec![device],
        strides: None,
    };
    let parts = devices.iter().map(part).collect();
    let tiling = Tiling::grid(shape.clone(), &[0, 1, 2]).unwrap();
    let sharding = Sharding { devices, memory: MemoryKind::Device, tiling };
    let spec = ArraySpec::new(DType::F32, shape, sharding).unwrap();
    cluster.request(session, Request::Upload(vec![Upload { result: Handle(9), spec, parts }]));
    let mut told = Vec::new();
    for action in cluster.actions() {
        if let Action::Send(to, Command::Task(task)) = action
            && let Work::Upload { parts } = &task.work
        {
            assert_eq!(task.outputs[0].devices[..], [DeviceId(to[0].0)]);
            told.push((to[0].0, Vec::from_iter(parts.iter().map(|part| part.number))));
        }
    }
    assert_eq!(told, [(0, vec![1]), (1, vec![2]), (2, vec![0])]);
}
