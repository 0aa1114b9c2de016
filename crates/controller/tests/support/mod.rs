//! A controller whose workers have all joined, and do only what a test says.

#![allow(dead_code, reason = "each test file uses a part")]

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_array::{ArraySpec, DType, DeviceId, DeviceList, MemoryKind, Shape, ShardSpec};
use byway_controller::{
    Action, Config, Controller, Event, Executable, Incarnation, Limits, Request, RequestId,
    Response,
};
use byway_protocol::{
    Command, Execute, Handle, Launch, OpId, Program, Registration, Report, Result, SessionId,
    ShardLayout, Signature, WorkerId, XlaSource,
};

/// Workers of one device each.
pub struct Cluster {
    pub controller: Controller,
    pub now: Instant,
    /// The actions that came before a response that a test has taken.
    earlier: Vec<Action>,
    last_id: u64,
}

/// A loaded program.
#[derive(Clone, Copy)]
pub struct Loaded {
    pub session: SessionId,
    pub handle: Handle,
}

impl Cluster {
    pub fn new(workers: u32, limits: Limits) -> Self {
        Self::with(workers, |config| config.limits = limits)
    }

    pub fn with(workers: u32, change: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config {
            recovery: Default::default(),
            workers,
            slices: None,
            team_size: None,
            heartbeat_timeout: Duration::from_secs(10),
            stall_warning: Duration::from_secs(60),
            launch_deadline: None,
            client_timeout: Duration::from_secs(60),
            limits: Limits::default(),
            nonce: 0,
        };
        change(&mut config);
        let now = Instant::now();
        let controller = Controller::new(config, now);
        let mut cluster = Self { controller, now, earlier: Vec::new(), last_id: 0 };
        (0..workers).for_each(|worker| cluster.join(worker));
        (0..workers).for_each(|w| cluster.report(w, Report::Ready(Ok(Default::default()))));
        cluster.actions();
        cluster
    }

    pub fn handle(&mut self, event: Event) {
        self.controller.handle(self.now, event);
    }

    pub fn open_session(&mut self) -> SessionId {
        let session = SessionId(self.next_id());
        self.handle(Event::OpenSession(session));
        session
    }

    /// Hands over a request, whose response will be among the [`actions`](Self::actions).
    pub fn request(&mut self, session: SessionId, request: Request) -> RequestId {
        let id = RequestId(self.next_id());
        self.handle(Event::Request { session, id, request });
        id
    }

    /// For a request that is answered at once. No op is sent meanwhile.
    pub fn request_now(&mut self, session: SessionId, request: Request) -> Result<Response> {
        let id = self.request(session, request);
        loop {
            match self.controller.poll().expect("the response is immediate") {
                Action::Respond(to, response) if to == id => return response,
                action => self.earlier.push(action),
            }
        }
    }

    /// A program that takes so many scalars, donates them, and makes one on its first device.
    pub fn load(&mut self, session: SessionId, devices: &[u32], parameters: usize) -> Loaded {
        let spec =
            ShardSpec { dtype: DType::F32, shape: Shape::default(), memory: MemoryKind::Device };
        let layout = ShardLayout { spec: spec.clone(), layout: None };
        let signature = Signature {
            parameters: vec![layout.clone(); parameters],
            results: vec![layout],
            donated: (0..parameters as u32).collect(),
            collective: devices.len() > 1,
            ..Signature::default()
        };
        let devices = DeviceList::new(devices.iter().copied().map(DeviceId).collect()).unwrap();
        let result = Arc::new(ArraySpec::single(spec, devices[0]));
        let (digest, module, options) = Default::default();
        let source = XlaSource { digest, module, options, devices, replicas: 1 };
        let program = Program { source, binary: None, signature, callbacks: None };
        self.load_executable(session, Executable::Xla(Arc::new(program), Arc::new([result])))
    }

    pub fn load_executable(&mut self, session: SessionId, executable: Executable) -> Loaded {
        match self.request_now(session, Request::Load(executable)) {
            Ok(Response::Loaded(handle)) => Loaded { session, handle },
            other => panic!("the program was not loaded: {other:?}"),
        }
    }

    /// A run with a fresh handle for its result.
    pub fn run_of(&mut self, program: Loaded, args: &[Handle]) -> Execute {
        Execute {
            ticket: Default::default(),
            executable: program.handle,
            args: args.to_vec(),
            keep: Vec::new(),
            results: vec![Handle(self.next_id())],
            wants_status: false,
            status: None,
            stream: 0,
        }
    }

    /// Gives the run's op and its result.
    pub fn execute(&mut self, session: SessionId, run: Execute) -> (OpId, Handle) {
        let result = run.results[0];
        match self.request_now(session, Request::Execute(run)) {
            Ok(Response::Started { op: Some(op), .. }) => (op, result),
            other => panic!("the run was not queued: {other:?}"),
        }
    }

    pub fn call(&mut self, program: Loaded, args: &[Handle]) -> (OpId, Handle) {
        let run = self.run_of(program, args);
        self.execute(program.session, run)
    }

    pub fn launch(&mut self, program: Loaded) -> OpId {
        self.call(program, &[]).0
    }

    pub fn actions(&mut self) -> Vec<Action> {
        self.earlier.drain(..).chain(std::iter::from_fn(|| self.controller.poll())).collect()
    }

    /// Takes all actions, and gives the response to this request if it is among them.
    pub fn response(&mut self, id: RequestId) -> Option<Result<Response>> {
        self.actions().into_iter().find_map(|action| match action {
            Action::Respond(to, response) if to == id => Some(response),
            _ => None,
        })
    }

    pub fn launches(&mut self) -> Vec<Launch> {
        let launch = |action| match action {
            Action::Send(_, Command::Launch(launch)) => Some(launch),
            _ => None,
        };
        self.actions().into_iter().filter_map(launch).collect()
    }

    pub fn sent(&mut self) -> Vec<OpId> {
        self.launches().iter().map(|launch| launch.op).collect()
    }

    pub fn report(&mut self, worker: u32, report: Report) {
        self.handle(Event::Report { from: first_in(worker), report, payload: Default::default() });
    }

    pub fn done(&mut self, workers: &[u32], op: OpId) {
        workers.iter().for_each(|&w| self.report(w, Report::Done { op, micros: 1_000_000 }));
    }

    pub fn lose(&mut self, worker: u32) {
        self.handle(Event::Disconnected(first_in(worker), "it was killed".into()));
    }

    fn join(&mut self, worker: u32) {
        let (id, local_ip) = (RequestId(self.next_id()), Ipv4Addr::LOCALHOST.into());
        let registration = Box::new(Registration {
            failure_domain: String::new(),
            slot: Some(WorkerId(worker)),
            former_slot: None,
            is_spare: false,
            supervisor: None,
            devices: 1,
            host: "host".into(),
            pid: worker,
            ip: local_ip,
            is_advertised: false,
            engine: "none".into(),
            machine: Default::default(),
        });
        self.handle(Event::Join { id, registration, local_ip });
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

fn first_in(slot: u32) -> Incarnation {
    Incarnation { worker: WorkerId(slot), number: 1 }
}
