//! A simulated worker's table of shards, and what it does with each command.
//!
//! It follows `crates/worker`. Where that would answer a bad command with an error, this one panics.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use bytes::Bytes;
use byway_array::DeviceId;
use byway_protocol::{
    BufferId, CodeChunk, Command, ControllerRequest, Epoch, Error, OpId, Program, ProgramId,
    Report, Result, ShardRef, Shards, Task, Work, WorkerId,
};

use crate::fabric::{Fabric, Value};
use crate::launcher::Launcher;
use crate::shares::Shares;
use crate::tasks::Tasks;

pub struct Worker {
    pub table: Table,
    pub launcher: Launcher,
    pub tasks: Tasks,
    pub shares: Shares,
    programs: BTreeMap<ProgramId, Arc<Program>>,
}

pub struct Table {
    pub worker: WorkerId,
    pub uplink: Rc<Uplink>,
    pub buffers: BTreeMap<BufferId, Input>,
}

/// A worker's end of its connection to the controller.
#[derive(Default)]
pub struct Uplink {
    /// The reports that its process has yet to send, with their payloads.
    pub reports: RefCell<VecDeque<(Report, Bytes)>>,
    responses: RefCell<BTreeMap<u64, Result<Bytes>>>,
    last_request: Cell<u64>,
}

/// A worker's shards of one array. An op holds them from the arrival of its command.
pub type Input = Vec<Rc<Shard>>;

pub struct Shard {
    pub name: ShardRef,
    pub len: usize,
    pub memory: Memory,
}

/// A share may hold it too, and outlive the shard.
pub type Memory = Rc<RefCell<State>>;

pub enum State {
    Pending,
    /// Its launch has started, and will end like this. Only a local launch may take it.
    Running(Result<Value>),
    Settled(Result<Value>),
}

/// The duty to answer an op exactly once.
pub struct Reporter {
    pub op: OpId,
    pub outputs: Vec<Vec<Output>>,
    pub uplink: Rc<Uplink>,
    answered: Cell<bool>,
}

pub struct Output {
    pub name: ShardRef,
    pub len: usize,
    pub shard: Weak<Shard>,
}

impl Worker {
    pub fn new(worker: WorkerId, epoch: Epoch) -> Self {
        Self {
            table: Table { worker, uplink: Rc::default(), buffers: BTreeMap::new() },
            launcher: Launcher::new(worker, epoch),
            tasks: Tasks::new(worker),
            shares: Shares::new(worker),
            programs: BTreeMap::new(),
        }
    }

    pub fn handle_command(&mut self, fabric: &mut Fabric, command: Command, payload: Value) {
        let table = &mut self.table;
        match command {
            Command::Load(id, program) => assert!(self.programs.insert(id, program).is_none()),
            Command::Announce(id, program) => {
                assert!(self.programs.insert(id, program).is_none());
                self.launcher.announced.insert(id, 0);
            }
            Command::Code(CodeChunk { program, offset, is_last, .. }) => {
                let announced = &mut self.launcher.announced;
                match announced.get_mut(&program).filter(|received| **received == offset) {
                    Some(_) if is_last => {
                        announced.remove(&program);
                        table.uplink.report(Report::HasCode(program), Bytes::new());
                    }
                    Some(received) => *received += 1,
                    None => {}
                }
            }
            Command::Unload(id) => {
                self.programs.remove(&id);
                self.launcher.announced.remove(&id);
            }
            Command::Launch(launch) => {
                let program = self.programs.get(&launch.program).expect("an unknown program");
                self.launcher.push(fabric, table, program.clone(), launch);
            }
            Command::Task(task) => self.start_task(fabric, *task),
            Command::Forget(ids) => self.shares.forget(&ids),
            Command::Response(number, response) => {
                let earlier = table.uplink.responses.borrow_mut().insert(number, response);
                assert!(earlier.is_none(), "a worker's request was answered twice");
            }
            Command::Free(ids) => table.free(&ids),
            Command::Trim(id, gone) => {
                fabric.counters.count("shards trimmed");
                if let Some(shards) = table.buffers.get_mut(&id) {
                    shards.retain(|shard| !gone.contains(&shard.name.device));
                }
                table.buffers.retain(|_, shards| !shards.is_empty());
            }
            Command::Cancel(op, error) => {
                self.tasks.cancel(fabric, op, &error);
                self.shares.cancel(op, &error);
                self.launcher.cancel(op, &error);
            }
            Command::Resume { through, epoch } => self.launcher.resume(fabric, through, epoch),
            Command::Probe(number) => {
                fabric.counters.count("probe answered");
                table.uplink.report(Report::Alive(number), Bytes::new());
            }
            Command::Chunk { op, part, .. } => self.tasks.feed(op, part, payload),
            Command::Progress(first) => {
                let launch = first.map(|(op, position)| self.launcher.progress(op, position));
                let all = self.tasks.progress().chain(launch).collect();
                table.uplink.report(Report::Progress(all), Bytes::new());
            }
            Command::PeerLost(_) | Command::EndSession(_) | Command::LaunchTimes => {}
            other => panic!("the controller itself never sends {other:?}"),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.launcher.is_idle() && self.tasks.is_idle() && self.shares.is_idle()
    }

    pub fn is_empty(&self) -> bool {
        self.table.buffers.is_empty()
            && self.programs.is_empty()
            && self.shares.is_empty()
            && self.launcher.counts.is_empty()
    }

    fn start_task(&mut self, fabric: &Fabric, task: Task) {
        let (table, Task { op, session, inputs, first_output, outputs, work, .. }) =
            (&mut self.table, task);
        let outputs = outputs.iter().map(|o| (table.local(fabric, &o.devices), o.spec.shape[0]));
        let outputs = outputs.collect();
        let reporter = table.open(op, first_output, outputs);
        let inputs = inputs.iter().map(|input| table.input(fabric, input)).collect();
        match work {
            Work::Snapshot(work) => self.shares.push(reporter, session, inputs, work),
            work => self.tasks.push(reporter, session, inputs, work),
        }
    }
}

impl Uplink {
    pub fn report(&self, report: Report, payload: Bytes) {
        self.reports.borrow_mut().push_back((report, payload));
    }

    /// Gives the number of the request.
    pub fn ask(&self, request: ControllerRequest) -> u64 {
        self.last_request.update(|last| last + 1);
        self.report(Report::Request(self.last_request.get(), request), Bytes::new());
        self.last_request.get()
    }

    pub fn take_response(&self, number: u64) -> Option<Result<Bytes>> {
        self.responses.borrow_mut().remove(&number)
    }
}

impl Table {
    pub fn local(&self, fabric: &Fabric, devices: &[DeviceId]) -> Vec<DeviceId> {
        devices.iter().copied().filter(|&device| fabric.home(device) == self.worker).collect()
    }

    pub fn input(&self, fabric: &Fabric, shards: &Shards) -> Input {
        let find = |pick: &ShardRef| {
            let mut shards = self.buffers.get(&pick.buffer).into_iter().flatten();
            shards.find(|shard| shard.name == *pick).expect("a shard was freed too early").clone()
        };
        match shards {
            Shards::Whole(id) => self.buffers.get(id).cloned().unwrap_or_default(),
            Shards::Picked(picks) => {
                picks.iter().filter(|p| fabric.home(p.device) == self.worker).map(find).collect()
            }
        }
    }

    pub fn free(&mut self, ids: &[BufferId]) {
        ids.iter().for_each(|id| drop(self.buffers.remove(id)));
    }

    /// Makes pending shards for an op's outputs, from the local devices and shard length of each.
    pub fn open(
        &mut self,
        op: OpId,
        first: BufferId,
        outputs: Vec<(Vec<DeviceId>, usize)>,
    ) -> Rc<Reporter> {
        let create = |(n, (devices, len)): (usize, (Vec<DeviceId>, usize))| {
            let buffer = first.nth(n);
            let output = |device| {
                let name = ShardRef { buffer, device };
                let shard = Rc::new(Shard { name, len, memory: Rc::new(State::Pending.into()) });
                self.buffers.entry(buffer).or_default().push(shard.clone());
                Output { name, len, shard: Rc::downgrade(&shard) }
            };
            devices.into_iter().map(output).collect()
        };
        let outputs = outputs.into_iter().enumerate().map(create).collect();
        Rc::new(Reporter { op, outputs, answered: false.into(), uplink: self.uplink.clone() })
    }
}

impl Shard {
    /// Its value or its error, unless a reader must still wait.
    pub fn read(&self, while_running: bool) -> Option<Result<Value>> {
        self.memory.borrow().read(while_running)
    }
}

impl State {
    pub fn read(&self, while_running: bool) -> Option<Result<Value>> {
        match self {
            State::Settled(outcome) => Some(outcome.clone()),
            State::Running(outcome) if while_running => Some(outcome.clone()),
            State::Running(_) | State::Pending => None,
        }
    }
}

impl Reporter {
    pub fn is_answered(&self) -> bool {
        self.answered.get()
    }

    pub fn fail(&self, error: Error) {
        if !self.answered.replace(true) {
            self.uplink.report(Report::Failed(self.op, error.clone()), Bytes::new());
            self.set(&Err(error), State::Settled);
        }
    }

    /// Ends the op with one value for each shard of `outputs`, in their order.
    pub fn succeed(&self, fabric: &mut Fabric, values: Vec<Value>) {
        self.reply(fabric, values, Bytes::new());
    }

    /// Like [`succeed`](Self::succeed), with a reply for the controller.
    pub fn reply(&self, fabric: &mut Fabric, values: Vec<Value>, reply: Bytes) {
        assert!(!self.answered.replace(true));
        let micros = [5, 500, 50_000][fabric.rng.usize(..3)];
        self.uplink.report(Report::Done { op: self.op, micros }, reply);
        let names = self.outputs.iter().flatten().map(|output| output.name);
        fabric.made.extend(names.zip(values.iter().cloned()));
        self.set(&Ok(values), State::Settled);
    }

    pub fn set(&self, values: &Result<Vec<Value>>, state: fn(Result<Value>) -> State) {
        for (n, output) in self.outputs.iter().flatten().enumerate() {
            if let Some(shard) = output.shard.upgrade() {
                shard
                    .memory
                    .replace(state(values.as_ref().map(|v| v[n].clone()).map_err(Error::clone)));
            }
        }
    }
}

/// Waits for the inputs one after the other, as the real worker does, and stops at the first error.
pub fn read_all(inputs: &[Input], while_running: bool) -> Option<Result<Vec<Vec<Value>>>> {
    let read = |input: &Input| {
        let shards = input.iter().map(|shard| shard.read(while_running).ok_or(None)?.map_err(Some));
        shards.collect::<Result<Vec<_>, Option<Error>>>()
    };
    match inputs.iter().map(read).collect() {
        Ok(values) => Some(Ok(values)),
        Err(error) => error.map(Err),
    }
}
