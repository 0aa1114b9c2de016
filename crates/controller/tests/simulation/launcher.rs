//! A simulated launch thread, by the rules of `crates/worker/src/launch`.
//!
//! A collective completes only if all its workers enter it in one epoch whose connections are
//! intact. Otherwise it hangs, and may or may not notice a broken connection.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use byway_protocol::{
    Epoch, Error, Launch, OpId, Phase, Program, ProgramId, Progress, Result, WorkerId, launch_id,
};

use crate::callbacks::Caller;
use crate::fabric::{self, Fabric, Value};
use crate::launches::Quirk;
use crate::scenario::Defect;
use crate::worker::{Input, Reporter, State, Table, read_all};

pub struct Launcher {
    /// Whether a launch has ended the process.
    pub is_killed: bool,
    /// The launches that have left counts here, with their ops.
    pub counts: BTreeMap<i32, OpId>,
    /// The announced programs that lack some code, with how many chunks of it have come.
    pub announced: BTreeMap<ProgramId, u64>,
    worker: WorkerId,
    queue: VecDeque<Job>,
    thread: Thread,
    /// Local launches that have started, and how each will end.
    running: VecDeque<(Rc<Reporter>, Result<Vec<Value>>)>,
    /// Until then, no launch that has started can end.
    stalled_until: Option<Instant>,
    epoch: Epoch,
    least_epoch: Epoch,
    /// The position of the last collective that failed here. The thread pauses until it is resumed.
    failed: u64,
    resumed: u64,
    last_position: u64,
    /// The last collective here, if it succeeded.
    completed: Option<OpId>,
}

struct Job {
    reporter: Rc<Reporter>,
    position: u64,
    epoch: Epoch,
    program_id: ProgramId,
    program: Arc<Program>,
    args: Vec<Input>,
    caller: Caller,
}

enum Thread {
    Idle,
    Preparing(Job),
    InCollective {
        job: Job,
        notices_breaks: bool,
    },
    /// In a collective launch that never gets to its collective.
    Hung(Job),
}

/// What a program computes depends on its name.
pub fn salt(program: &Program) -> u64 {
    program.signature.name.parse().unwrap()
}

impl Launcher {
    pub fn new(worker: WorkerId, epoch: Epoch) -> Self {
        Self {
            is_killed: false,
            counts: BTreeMap::new(),
            announced: BTreeMap::new(),
            worker,
            queue: VecDeque::new(),
            thread: Thread::Idle,
            running: VecDeque::new(),
            stalled_until: None,
            epoch,
            least_epoch: Epoch(0),
            failed: 0,
            resumed: 0,
            last_position: 0,
            completed: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.thread, Thread::Idle)
            && self.queue.is_empty()
            && self.running.is_empty()
            && self.failed <= self.resumed
    }

    /// Whether a launch waits for time to pass, or for its deadline.
    pub fn is_stalled(&self) -> bool {
        self.stalled_until.is_some() || matches!(self.thread, Thread::Hung(_))
    }

    /// For the launch that the controller takes to be first in line.
    pub fn progress(&self, op: OpId, position: u64) -> Progress {
        let is_held = self.failed > self.resumed
            || matches!(&self.thread, Thread::Preparing(job) if self.lacks_code(job) || read_all(&job.args, true).is_none());
        let is_it = |job: &Job| job.reporter.op == op;
        let phase = match &self.thread {
            Thread::InCollective { job, .. } if is_it(job) && !self.is_stalled() => Phase::Waiting,
            Thread::Preparing(job) if is_it(job) && is_held => Phase::Blocked,
            _ if position > self.last_position || (is_held && self.queue.iter().any(is_it)) => {
                Phase::Blocked
            }
            _ => Phase::Running,
        };
        Progress { op, phase, steps: 0 }
    }

    pub fn push(
        &mut self,
        fabric: &Fabric,
        table: &mut Table,
        program: Arc<Program>,
        launch: Launch,
    ) {
        let Launch { op, position, program: program_id, epoch, args, first_output, free } = launch;
        assert!(std::mem::replace(&mut self.last_position, position) < position);
        let devices = table.local(fabric, &program.source.devices);
        let args: Vec<Input> = args.iter().map(|arg| table.input(fabric, arg)).collect();
        for arg in &args {
            let found = arg.iter().map(|shard| shard.name.device);
            assert!(found.eq(devices.iter().copied()), "a shard was freed too early");
        }
        table.free(&free);
        let results = program.signature.results.iter();
        let results = results.map(|result| (devices.clone(), result.spec.shape[0])).collect();
        let reporter = table.open(op, first_output, results);
        let caller = Caller::default();
        let job = Job { reporter, position, epoch, program_id, program, args, caller };
        let may_swap =
            fabric.defect == Some(Defect::SwappedCollectives) && self.worker == WorkerId(0);
        let is_independent = job.is_collective() && read_all(&job.args, false).is_some();
        let swaps = may_swap && is_independent && self.queue.back().is_some_and(Job::is_collective);
        self.queue.insert(self.queue.len() - usize::from(swaps), job);
    }

    pub fn cancel(&self, op: OpId, error: &Error) {
        let preparing = match &self.thread {
            Thread::Preparing(job) => Some(job),
            _ => None,
        };
        if let Some(job) = self.queue.iter().chain(preparing).find(|job| job.reporter.op == op) {
            job.reporter.fail(error.clone());
        }
    }

    pub fn resume(&mut self, fabric: &mut Fabric, through: u64, epoch: Epoch) {
        (self.resumed, self.least_epoch) = (through, epoch);
        match std::mem::replace(&mut self.thread, Thread::Idle) {
            Thread::InCollective { job, .. } | Thread::Hung(job) => {
                fabric.counters.count("collective aborted");
                self.stalled_until = None;
                self.break_connections(fabric);
                self.give_up(&job, fabric::aborted());
                self.enter_epoch(fabric, epoch);
            }
            other => self.thread = other,
        }
    }

    /// Breaks its collective connections, as an abort or the end of the process does.
    pub fn break_connections(&self, fabric: &mut Fabric) {
        fabric.usable_from[self.worker.index()] = Epoch(self.epoch.0 + 1);
    }

    /// The launch in which it waits for other workers to arrive, and the epoch in which it does.
    pub fn rendezvous(&self, fabric: &Fabric) -> Option<(OpId, Epoch)> {
        let Thread::InCollective { job, .. } = &self.thread else { return None };
        let rendezvous = fabric.rendezvous.get(&(self.epoch, job.reporter.op))?;
        (!rendezvous.is_complete).then_some((job.reporter.op, self.epoch))
    }

    /// Ends a stall, or else the oldest local launch that runs.
    pub fn complete(&mut self, fabric: &mut Fabric) -> bool {
        if self.stalled_until.is_some() {
            return self.stalled_until.take_if(|until| *until <= fabric.now).is_some();
        }
        match self.running.pop_front() {
            Some((reporter, Ok(values))) => reporter.succeed(fabric, values),
            Some((reporter, Err(error))) => reporter.fail(error),
            None => return false,
        }
        true
    }

    /// Takes the thread one step on, unless it is blocked.
    pub fn step(&mut self, fabric: &mut Fabric) -> bool {
        match std::mem::replace(&mut self.thread, Thread::Idle) {
            Thread::Idle if self.failed > self.resumed => false,
            Thread::Idle => {
                let Some(mut job) = self.queue.pop_front() else { return false };
                // A cancellation that comes later does not end the wait for the arguments.
                if job.reporter.is_answered() {
                    job.args.clear();
                }
                self.thread = Thread::Preparing(job);
                true
            }
            Thread::Preparing(job) => self.start(fabric, job),
            hung @ Thread::Hung(_) => {
                self.thread = hung;
                false
            }
            Thread::InCollective { job, notices_breaks } => {
                match self.outcome(fabric, &job, notices_breaks) {
                    Some(Ok(values)) => {
                        fabric.counters.count("collective completed");
                        job.reporter.succeed(fabric, values);
                        self.completed = Some(job.reporter.op);
                    }
                    Some(Err(error)) => self.give_up(&job, error),
                    None => {
                        self.thread = Thread::InCollective { job, notices_breaks };
                        return false;
                    }
                }
                true
            }
        }
    }

    fn lacks_code(&self, job: &Job) -> bool {
        self.announced.contains_key(&job.program_id)
    }

    fn start(&mut self, fabric: &mut Fabric, mut job: Job) -> bool {
        let (is_collective, has_callbacks) = (job.is_collective(), job.program.callbacks.is_some());
        let may_start = !(is_collective || has_callbacks) || self.running.is_empty();
        let may_start = may_start && !self.lacks_code(&job);
        let Some(args) = may_start.then(|| read_all(&job.args, true)).flatten() else {
            self.thread = Thread::Preparing(job);
            return false;
        };
        let request = job.caller.request;
        let called = match &args {
            Ok(args) if request.is_some() || !job.reporter.is_answered() => {
                job.call_back(self.worker, args)
            }
            _ => Some(Ok(())),
        };
        let Some(called) = called else {
            let has_moved = job.caller.request != request;
            self.thread = Thread::Preparing(job);
            return has_moved;
        };
        let args =
            called.and(args).and_then(|args| fabric.draw_fault(job.reporter.op).map(|()| args));
        if args.is_ok() && job.program.signature.counts && !job.reporter.is_answered() {
            self.counts.insert(launch_id(job.position), job.reporter.op);
        }
        match args {
            _ if job.reporter.is_answered() => self.give_up(&job, fabric::aborted()),
            Err(error) if is_collective || self.running.is_empty() => self.give_up(&job, error),
            Ok(_) if Quirk::of(&job.program).kills(self.worker) => self.is_killed = true,
            Ok(args) if is_collective => self.enter(fabric, job, &args),
            args => {
                job.overwrite(fabric);
                let values = args.map(|args| {
                    let digests = job.digests(fabric, &args);
                    job.results(|shard| digests[shard])
                });
                job.reporter.set(&values, State::Running);
                self.running.push_back((job.reporter, values));
                self.stalled_until = self.stalled_until.max(fabric.draw_stall());
            }
        }
        true
    }

    fn enter(&mut self, fabric: &mut Fabric, job: Job, args: &[Vec<Value>]) {
        let op = job.reporter.op;
        self.enter_epoch(fabric, job.epoch.max(self.least_epoch));
        fabric.successions.extend(self.completed.map(|before| (op, before)));
        job.overwrite(fabric);
        if fabric.draw_hang("launch hung") {
            self.thread = Thread::Hung(job);
            return;
        }
        self.stalled_until = fabric.draw_stall();
        if let Err(error) = fabric.draw_fault(op) {
            // One of its devices has failed, and the thread is stuck with the others.
            job.reporter.fail(error);
        } else {
            let workers = fabric.homes(&job.program.source.devices);
            let is_intact = workers.iter().all(|w| fabric.usable_from[w.index()] <= self.epoch);
            let own = job.digests(fabric, args).into_iter().fold(0, fabric::sum);
            let rendezvous = fabric.rendezvous.entry((self.epoch, op)).or_default();
            rendezvous.digests.insert(self.worker, own);
            rendezvous.is_complete = is_intact && rendezvous.digests.len() == workers.len();
        }
        self.thread = Thread::InCollective { job, notices_breaks: fabric.rng.bool() };
    }

    fn outcome(&self, fabric: &mut Fabric, job: &Job, notices: bool) -> Option<Result<Vec<Value>>> {
        if job.reporter.is_answered() || self.stalled_until.is_some() {
            return None;
        }
        let rendezvous = &fabric.rendezvous[&(self.epoch, job.reporter.op)];
        // Even a complete rendezvous breaks, since this worker may still be reading from the other.
        let is_gone = |worker: &WorkerId| fabric.usable_from[worker.index()] > self.epoch;
        if notices && fabric.homes(&job.program.source.devices).iter().any(is_gone) {
            return Some(Err(fabric::broken_connection()));
        }
        let total = rendezvous.digests.values().copied().fold(0, fabric::sum);
        let outcome = rendezvous.is_complete.then(|| fabric.draw_fault(job.reporter.op))?;
        fabric.split.extend(outcome.is_err().then_some(job.reporter.op));
        Some(outcome.map(|()| job.results(|_| total)))
    }

    fn give_up(&mut self, job: &Job, error: Error) {
        job.reporter.fail(error);
        if job.is_collective() {
            (self.failed, self.completed) = (job.position, None);
        }
    }

    fn enter_epoch(&mut self, fabric: &mut Fabric, epoch: Epoch) {
        if epoch > self.epoch {
            self.epoch = epoch;
            fabric.usable_from[self.worker.index()] = epoch;
        }
    }
}

impl Job {
    fn is_collective(&self) -> bool {
        self.program.signature.collective
    }

    /// Gives the outcome of its callbacks, once they have all been answered or one has failed.
    fn call_back(&mut self, worker: WorkerId, args: &[Vec<Value>]) -> Option<Result<()>> {
        let Some(callbacks) = &self.program.callbacks else { return Some(Ok(())) };
        let argument = fabric::digest(0, args.iter().flatten());
        self.caller.advance(callbacks, &self.reporter, (worker, self.position), argument)
    }

    /// For each local device, a digest of its arguments. A program has at least one.
    fn digests(&self, fabric: &mut Fabric, args: &[Vec<Value>]) -> Vec<u64> {
        let is_noisy = Quirk::of(&self.program) == Quirk::Noisy;
        let noise = if is_noisy { fabric.draw_noise(self.reporter.op) } else { 0 };
        let digest = |shard| {
            let inputs = args.iter().map(|arg: &Vec<Value>| &arg[shard]);
            fabric::digest(salt(&self.program), inputs.chain([&self.caller.answers])) | noise
        };
        (0..args[0].len()).map(digest).collect()
    }

    /// The first result of a collective is replicated, and all others differ from device to device.
    fn results(&self, digest: impl Fn(usize) -> u64) -> Vec<Value> {
        let mut values = Vec::new();
        for (index, outputs) in self.reporter.outputs.iter().enumerate() {
            for (shard, output) in outputs.iter().enumerate() {
                let device = (index > 0 || !self.is_collective()).then_some(output.name.device);
                values.push(fabric::result(digest(shard), index, device, output.len));
            }
        }
        values
    }

    /// Ruins the donated shards that nothing else on this worker holds. Others would be copied.
    fn overwrite(&self, fabric: &mut Fabric) {
        let donated = self.program.signature.donated.iter().map(|&n| &self.args[n as usize]);
        for shard in donated.flatten().filter(|shard| Rc::strong_count(shard) == 1) {
            let is_pinned = Rc::strong_count(&shard.memory) > 1;
            if is_pinned && fabric.defect != Some(Defect::OverwrittenSnapshot) {
                fabric.counters.count("recovery: pinned argument copied");
                continue;
            }
            fabric.counters.count("argument overwritten");
            shard.memory.replace(State::Settled(Ok(vec![0; shard.len])));
        }
    }
}
