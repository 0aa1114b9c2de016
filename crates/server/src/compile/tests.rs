//! The cache's key, in a cluster whose workers have different processors.

use std::net::Ipv4Addr;
use std::time::Duration;

use bytes::Bytes;
use byway_array::DeviceId;
use byway_controller::{Config, Event, Incarnation, Limits};
use byway_protocol::{Admission, Command, DeviceInfo, Registration, Report};
use byway_transport::{FrameReader, Outbox};
use tokio::io::DuplexStream;
use tokio::sync::oneshot;

use super::*;
use crate::driver::Waiter;
use crate::options::Options;
use crate::state::links::Link;

/// The target of a worker that is lost when it is asked to compile.
const CRASHES: &str = "crashes";

#[tokio::test]
async fn code_is_reused_only_by_a_worker_with_the_target_that_it_was_made_for() {
    let cluster = Cluster::of(["avx2", "avx512"]).await;
    assert_eq!(cluster.code_for(&[1]).await, "avx512");
    cluster.replace(1, "sse4").await;
    assert_eq!(cluster.code_for(&[1]).await, "sse4");
    cluster.replace(1, "avx512").await;
    assert_eq!(cluster.code_for(&[1]).await, "avx512");
    assert_eq!(cluster.compiler.counts().compiled, 2);
}

#[tokio::test]
async fn the_target_of_a_worker_that_does_not_compile_is_not_in_the_key() {
    let cluster = Cluster::of(["avx2", "avx512"]).await;
    cluster.code_for(&[1]).await;
    cluster.replace(0, "sse4").await;
    assert_eq!(cluster.code_for(&[1]).await, "avx512");
    assert_eq!(cluster.compiler.counts().compiled, 1);
}

#[tokio::test]
async fn a_second_attempt_is_cached_under_the_target_of_the_worker_that_made_it() {
    let cluster = Cluster::of([CRASHES, "avx512"]).await;
    assert_eq!(cluster.code_for(&[0, 1]).await, "avx512");
    cluster.replace(0, "avx512").await;
    assert_eq!(cluster.code_for(&[0, 1]).await, "avx512");
    let counts = cluster.compiler.counts();
    assert_eq!((counts.requested, counts.compiled), (3, 1));
}

/// Two workers with one device each. The code that a worker makes is the name of its target.
struct Cluster {
    driver: Driver,
    compiler: Compiler,
}

impl Cluster {
    async fn of(targets: [&'static str; 2]) -> Self {
        let hour = Duration::from_secs(3600);
        let cluster = Config {
            recovery: Default::default(),
            workers: 2,
            slices: None,
            team_size: None,
            heartbeat_timeout: hour,
            stall_warning: hour,
            launch_deadline: None,
            client_timeout: hour,
            limits: Limits::default(),
            nonce: 0,
        };
        let listen = std::net::SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into();
        let options =
            Options { listen, credentials: None, cluster, imports: Vec::new(), cache_dir: None };
        let driver = Driver::start(options);
        tokio::join!(join(&driver, 0, targets[0]), join(&driver, 1, targets[1]));
        Self { compiler: Compiler::new(driver.clone()), driver }
    }

    async fn replace(&self, slot: u32, target: &'static str) {
        let cause = "it was replaced".into();
        self.driver.handle(Event::ProcessEnded { worker: WorkerId(slot), pid: slot, cause });
        join(&self.driver, slot, target).await;
    }

    /// Compiles one and the same module for these devices.
    async fn code_for(&self, devices: &[u32]) -> Bytes {
        let devices = DeviceList::new(devices.iter().copied().map(DeviceId).collect()).unwrap();
        let (module, options) = (Bytes::from("module"), Bytes::new());
        let source = XlaSource { digest: [0; 32], module, options, devices, replicas: 1 };
        let (_, program, _) = self.compiler.compile(source, None).await.unwrap();
        program.binary.clone().unwrap()
    }
}

/// Returns once the worker is up.
async fn join(driver: &Driver, slot: u32, target: &'static str) {
    let ip = Ipv4Addr::LOCALHOST.into();
    let registration = Box::new(Registration {
        failure_domain: String::new(),
        slot: Some(WorkerId(slot)),
        former_slot: None,
        is_spare: false,
        supervisor: None,
        devices: 1,
        host: "host".into(),
        pid: slot,
        ip,
        is_advertised: false,
        engine: "engine".into(),
        machine: Default::default(),
    });
    let ((writer, reader), (sender, joined)) = (tokio::io::duplex(1 << 16), oneshot::channel());
    let link = Box::new(Link::new(Outbox::new(writer), slot, true, oneshot::channel().0));
    driver.update(|core| {
        let id = core.expect(Waiter::Join(link, sender));
        core.handle(Event::Join { id, registration, local_ip: ip });
    });
    let (worker, mut inbox) = (joined.await.unwrap(), FrameReader::new(reader, u64::MAX));
    inbox.next::<Result<Admission>>().await.unwrap().message.unwrap();
    let info = DeviceInfo { target: target.into(), ..DeviceInfo::default() };
    driver.update(|core| core.take_report(worker, Report::Ready(Ok(info)), Bytes::new()));
    tokio::spawn(serve(driver.clone(), worker, target, inbox));
}

async fn serve(
    driver: Driver,
    worker: Incarnation,
    target: &'static str,
    mut inbox: FrameReader<DuplexStream>,
) {
    while let Ok(frame) = inbox.next().await {
        let Command::Request(number, WorkerRequest::Compile(_)) = frame.message else { continue };
        if target == CRASHES {
            return driver.handle(Event::Disconnected(worker, "it crashed".into()));
        }
        let compiled = Compiled { binary: Some(target.into()), ..Compiled::default() };
        let response = Report::Response(number, Ok(encode(&compiled)));
        driver.update(|core| core.take_report(worker, response, Bytes::new()));
    }
}
