//! A worker with two devices on the fake engine, for which the test plays the controller.
//!
//! One number names a launch: it is its op, its position and the buffer of its one result.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_array::{DType, DeviceId, DeviceList, MemoryKind, Region, Shape, ShardSpec};
use byway_protocol::{
    BufferId, Build, Command, Epoch, Error, Launch, NewBuffer, OpId, Origin, Program, ProgramId,
    Report, Result, SessionId, ShardLayout, Shards, Signature, Task, Topology, Welcome, Work,
    WorkerId, XlaSource,
};
use byway_transport::{FrameReader, Outbox};
use tokio::io::DuplexStream;
use tokio::runtime::Runtime;

use super::fake::{FakePlatform, Kind, Run, SHARD_BYTES};
use crate::buffers::buffer::Buffer;
use crate::dispatch::Worker;
use crate::launch::{Launcher, launch_id};
use crate::{Features, Input, Options, Uplink};

/// Only a test that fails waits this long.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The launch thread, and the one that watches its collectives.
pub const FIRST_THREADS: usize = 2;

pub const DEVICES: [DeviceId; 2] = [DeviceId(0), DeviceId(1)];

/// The size of an array on both devices.
pub const ARRAY_BYTES: u64 = 2 * SHARD_BYTES as u64;

pub struct Harness {
    pub platform: Arc<FakePlatform>,
    worker: Arc<Worker>,
    runs: mpsc::Receiver<Arc<Run>>,
    reports: FrameReader<DuplexStream>,
    runtime: Runtime,
    programs: u64,
}

impl Harness {
    pub fn new() -> Self {
        Self::start(u64::MAX, Kind::Cpu)
    }

    pub fn with_memory(memory: u64) -> Self {
        Self::start(memory, Kind::Cpu)
    }

    pub fn that_keeps_its_engine() -> Self {
        Self::start(u64::MAX, Kind::Kept)
    }

    pub fn that_queues(memory: u64) -> Self {
        Self::start(memory, Kind::Gpu)
    }

    pub fn launcher(&self) -> &Launcher {
        &self.worker.launcher
    }

    /// Sends a batch of one command.
    pub fn send(&self, command: Command) {
        self.worker.handle_command(command);
        self.launcher().flush();
    }

    /// Sends commands over a link like the controller's, and returns when all are taken.
    pub fn send_over_link(&self, send: impl FnOnce(&Outbox)) {
        within_timeout(&self.runtime, async {
            let (near, far) = tokio::io::duplex(1 << 16);
            send(&Outbox::with_urgent_lane(near, 1 << 10));
            let inbox = FrameReader::new(Box::new(far) as _, u64::MAX);
            let node = self.worker.clone().into();
            crate::read_commands(inbox, &self.worker.uplink, &node).await.expect_err("it closes");
        });
    }

    pub fn load(&mut self, signature: Signature) -> ProgramId {
        self.load_on(&DEVICES, signature)
    }

    pub fn load_on(&mut self, devices: &[DeviceId], signature: Signature) -> ProgramId {
        let devices = DeviceList::new(devices.to_vec()).unwrap();
        let (digest, module, options) = Default::default();
        let source = XlaSource { digest, module, options, devices, replicas: 1 };
        let program = Program { source, binary: None, signature, callbacks: None };
        self.programs += 1;
        self.send(Command::Load(ProgramId(self.programs), Arc::new(program)));
        ProgramId(self.programs)
    }

    pub fn launch(&self, number: u64, program: ProgramId, args: &[u64]) {
        self.send(Command::Launch(launch(number, program, args)));
    }

    /// Launches a program that is the last to use its arguments.
    pub fn launch_and_free(&self, number: u64, program: ProgramId, args: &[u64]) {
        let free = args.iter().copied().map(BufferId).collect();
        self.send(Command::Launch(Launch { free, ..launch(number, program, args) }));
    }

    /// Has each device of a new buffer take the shard that the other has of `source`.
    pub fn swap(&self, number: u64, source: u64, memory: MemoryKind) {
        let spec = ShardSpec { memory, ..layout().spec };
        let build = |(to, device)| Build {
            devices: vec![to],
            pieces: vec![(Origin::Local { device, region: None }, Region::whole(&spec.shape))],
        };
        let builds = DEVICES.into_iter().zip(DEVICES.into_iter().rev()).map(build).collect();
        let devices = DeviceList::new(DEVICES.to_vec()).unwrap();
        let task = Task {
            attempt: 0,
            op: OpId(number),
            session: SessionId(0),
            inputs: vec![Shards::Whole(BufferId(source))],
            first_output: BufferId(number),
            outputs: vec![Arc::new(NewBuffer { devices, spec })],
            work: Work::Transfer { sends: Vec::new(), builds },
        };
        let _runtime = self.runtime.enter();
        self.send(Command::Task(Box::new(task)));
    }

    pub fn resume(&self, through: u64, epoch: u64) {
        self.send(Command::Resume { through, epoch: Epoch(epoch) });
    }

    /// Makes a buffer by a launch, and gives the values of its shards.
    pub fn compute(&mut self, number: u64) -> Vec<u8> {
        let program = self.load(local(0));
        self.launch(number, program, &[]);
        self.succeed(number);
        self.read(number).unwrap()
    }

    /// Adds a buffer whose upload has not arrived.
    pub fn pending(&self, buffer: u64) -> Arc<Buffer> {
        self.launcher().table.create(BufferId(buffer), DEVICES.into(), Arc::new(layout()))
    }

    pub fn upload(&self, buffer: u64, values: [u8; 2]) {
        self.pending(buffer).fill_exclusive(shards(values));
    }

    /// Takes hold of a buffer, as a task does.
    pub fn input(&self, buffer: u64) -> Input {
        self.launcher().table.input(&Shards::Whole(BufferId(buffer))).unwrap()
    }

    /// Asks for copies of a buffer's shards on the host, as a snapshot or a save does.
    pub fn host_copy(&self, buffer: u64) -> Input {
        self.worker.host_copies.of(&self.input(buffer), |_| true)
    }

    /// Waits for the values of a buffer's shards, or for its error.
    pub fn read(&self, buffer: u64) -> Result<Vec<u8>> {
        self.values(&self.input(buffer))
    }

    pub fn values(&self, input: &Input) -> Result<Vec<u8>> {
        within_timeout(&self.runtime, input.ready())?;
        input.devices().into_iter().map(|device| Ok(input.read_blocking(device)?[0])).collect()
    }

    /// Waits for the next launch to reach the engine, which must be this one.
    #[track_caller]
    pub fn run(&self, number: u64) -> Arc<Run> {
        let run = self.runs.recv_timeout(TIMEOUT).expect("no launch reached the engine");
        assert_eq!(run.launch_id, launch_id(number), "launch {number} was to be next");
        run
    }

    /// Takes the next launch from its start to its report.
    #[track_caller]
    pub fn succeed(&mut self, number: u64) -> Arc<Run> {
        let run = self.run(number);
        run.end(Ok(()));
        self.report(number).unwrap();
        run
    }

    /// Waits for the next report, which must be of this launch.
    #[track_caller]
    pub fn report(&mut self, number: u64) -> Result<()> {
        match self.next_report() {
            Report::Done { op, .. } if op == OpId(number) => Ok(()),
            Report::Failed(op, error) if op == OpId(number) => Err(error),
            other => panic!("expected the report of launch {number}, and got {other:?}"),
        }
    }

    /// The error of the next report, which the launch's result must hold too.
    #[track_caller]
    pub fn failure(&mut self, number: u64) -> Error {
        let error = self.report(number).unwrap_err();
        assert_eq!(self.read(number), Err(error.clone()));
        error
    }

    /// Lets the worker's threads run until all wait, and asserts that they have neither started
    /// nor reported a launch.
    #[track_caller]
    pub fn assert_waits(&mut self) {
        until(|| self.platform.is_blocked());
        assert_eq!(self.runs.try_recv().ok().map(|run| run.launch_id), None, "a launch started");
        self.send(Command::Probe(0));
        let report = self.next_report();
        assert!(matches!(report, Report::Alive(0)), "unexpected {report:?}");
    }

    fn start(memory: u64, kind: Kind) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let ((sender, runs), (writer, reader)) = (mpsc::channel(), tokio::io::duplex(1 << 16));
        let platform = Arc::new(FakePlatform::new(kind, sender));
        let (worker, ip, topology) = (WorkerId(0), Ipv4Addr::LOCALHOST.into(), Topology::new([2]));
        let welcome = Welcome {
            worker,
            topology,
            epoch: Epoch(0),
            ip,
            silence_timeout: TIMEOUT,
            first_gpu: None,
            predecessor: None,
        };
        let options = Options {
            snapshot_memory: u64::MAX,
            failure_domain: None,
            controller: SocketAddr::new(ip, 0).into(),
            credentials: None,
            advertise: None,
            slot: None,
            former_slot: None,
            is_spare: false,
            takes_any_gpus: false,
            supervisor: None,
            memory,
            join_timeout: TIMEOUT,
            on_join: drop,
            notice: tokio::sync::watch::channel(false).1,
        };
        let start = async {
            let uplink = Uplink::new(worker, TIMEOUT, Outbox::new(writer), None);
            Worker::start(welcome, &options, uplink, platform.clone(), Features::default()).await
        };
        let (worker, _) = runtime.block_on(start).unwrap();
        until(|| platform.threads() == FIRST_THREADS);
        let reports = FrameReader::new(reader, u64::MAX);
        Self { platform, worker, runs, reports, runtime, programs: 0 }
    }

    #[track_caller]
    fn next_report(&mut self) -> Report {
        within_timeout(&self.runtime, self.reports.next()).unwrap().message
    }
}

/// A program with so many parameters and one result.
pub fn local(parameters: usize) -> Signature {
    let (parameters, results) = (vec![layout(); parameters], vec![layout()]);
    Signature { name: "step".into(), parameters, results, ..Signature::default() }
}

pub fn collective(parameters: usize) -> Signature {
    Signature { collective: true, ..local(parameters) }
}

/// A program that overwrites its first parameter.
pub fn donating(parameters: usize) -> Signature {
    Signature { donated: vec![0], ..local(parameters) }
}

pub fn launch(number: u64, program: ProgramId, args: &[u64]) -> Launch {
    Launch {
        op: OpId(number),
        position: number,
        program,
        epoch: Epoch(0),
        args: args.iter().map(|&buffer| Shards::Whole(BufferId(buffer))).collect(),
        first_output: BufferId(number),
        free: Vec::new(),
    }
}

pub fn shards(values: [u8; 2]) -> Vec<Bytes> {
    values.map(|value| vec![value; SHARD_BYTES].into()).into()
}

/// Yields to the worker's threads until they have made the condition true.
#[track_caller]
pub fn until(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < TIMEOUT, "the condition did not come true");
        std::thread::yield_now();
    }
}

fn layout() -> ShardLayout {
    let shape = Shape::new(vec![2, SHARD_BYTES / 2]).unwrap();
    let spec = ShardSpec { dtype: DType::U8, shape, memory: MemoryKind::Device };
    ShardLayout { spec, layout: None }
}

#[track_caller]
fn within_timeout<T>(runtime: &Runtime, future: impl Future<Output = T>) -> T {
    runtime.block_on(async { tokio::time::timeout(TIMEOUT, future).await }).expect("nothing came")
}
