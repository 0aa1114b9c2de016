//! The launch thread, which starts programs in the controller's order.
//!
//! A launch may take the results of earlier ones that are still running, so an engine that queues
//! its work has the next launch before the last has ended.

mod arguments;
pub mod code;
mod collectives;
mod completion;
mod copies;
pub mod programs;
mod progress;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byway_protocol::{Code, Epoch, Error, OpId, Result, launch_id};
use parking_lot::{Condvar, Mutex};

use self::collectives::Collective;
use self::completion::{Completion, InFlight, Lane};
use self::copies::DeviceCopy;
use crate::buffers::buffer::{Ending, Resident};
use crate::buffers::table::{Input, Table};
use crate::engine::epochs::Epochs;
use crate::engine::lanes::spawn;
use crate::launch::programs::{LoadedProgram, Programs};
use crate::reporter::Reporter;
use crate::{Engine, EngineObject, Uplink};

/// Up to so many results of a launch are looked up at once, while that costs a tenth of what it
/// would later. Their readers then need no other thread.
const FEW_RESULTS: usize = 4;

/// Less memory than this is not worth waking the thread for, and is freed by the next check.
const GARBAGE_BYTES: u64 = 1 << 20;

pub struct Launcher {
    pub epochs: Epochs,
    pub table: Table,
    pub programs: Programs,
    uplink: Uplink,
    /// Whether the engine [queues](Engine::queues) its work.
    queues: bool,
    completion: Completion,
    state: Mutex<State>,
    wake: Condvar,
}

pub struct Job {
    pub reporter: Arc<Reporter>,
    pub position: u64,
    pub epoch: Epoch,
    pub program: Arc<LoadedProgram>,
    pub args: Vec<Input>,
}

enum Queued {
    Launch(Job),
    Copy(DeviceCopy),
}

#[derive(Default)]
struct State {
    queue: VecDeque<Queued>,
    /// The position of the last launch that has been queued.
    newest: u64,
    /// The job that the thread has taken and not started.
    preparing: Option<Arc<Reporter>>,
    /// Oldest first.
    collectives: Vec<Collective>,
    /// Rises when the thread is abandoned.
    generation: u64,
    /// Abandoned threads that have not come back.
    abandoned: u32,
    /// The position of the last collective launch that failed here.
    failed: u64,
    /// The position through which the controller has recovered from failures.
    resumed: u64,
    least_epoch: Epoch,
    has_garbage: bool,
}

impl Launcher {
    pub fn start(epochs: Epochs, table: Table, uplink: Uplink) -> Arc<Self> {
        let (queues, completion) =
            (epochs.engine().queues(), Completion::new(epochs.platform.clone()));
        let (programs, state, wake) = (Programs::default(), Mutex::default(), Condvar::new());
        let launcher =
            Arc::new(Self { epochs, table, programs, uplink, queues, completion, state, wake });
        launcher.spawn("launch", |launcher| launcher.work(0));
        launcher.spawn("watch", Self::watch);
        launcher
    }

    /// Queues a job. It may not start before [`flush`](Self::flush).
    pub fn push(&self, job: Job) {
        let mut state = self.state.lock();
        state.newest = job.position;
        state.queue.push_back(Queued::Launch(job));
    }

    /// Has the engine free what was dropped, once the queue is empty.
    pub fn collect_garbage(&self) {
        self.state.lock().has_garbage = true;
    }

    pub fn flush(&self) {
        let state = self.state.lock();
        let is_cluttered = || self.table.budget.take_released(GARBAGE_BYTES);
        if !state.queue.is_empty() || (state.has_garbage && is_cluttered()) {
            drop(state);
            self.wake.notify_all();
        }
    }

    /// Fails a launch that has not started. One that has is left to end, or to be aborted.
    pub fn cancel(&self, op: OpId, error: &Error) {
        let state = self.state.lock();
        let mut reporters = state.preparing.iter().chain(state.queue.iter().map(Queued::reporter));
        if let Some(reporter) = reporters.find(|reporter| reporter.op == op) {
            reporter.fail(error.clone());
        }
    }

    pub fn abandoned(&self) -> u32 {
        self.state.lock().abandoned
    }

    fn spawn(self: &Arc<Self>, name: &str, body: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let launcher = self.clone();
        spawn(&self.epochs.platform, name, move || body(&launcher));
    }

    fn work(self: &Arc<Self>, generation: u64) {
        while let Some(next) = self.next(generation) {
            let reporter = next.reporter().clone();
            let started = match next {
                Queued::Launch(job) if job.program.program.signature.collective => {
                    self.run_collective(job);
                    continue;
                }
                Queued::Launch(job) => self.run_local(job),
                Queued::Copy(copy) => self.run_copy(copy),
            };
            started.unwrap_or_else(|error| reporter.fail(error));
        }
        self.epochs.platform.collect_garbage();
    }

    /// Blocks. Gives nothing to a thread that has been abandoned.
    fn next(&self, generation: u64) -> Option<Queued> {
        let mut state = self.state.lock();
        if state.generation != generation {
            state.abandoned -= 1;
            return None;
        }
        state.preparing = None;
        loop {
            if !state.is_paused()
                && let Some(next) = state.queue.pop_front()
            {
                state.preparing = Some(next.reporter().clone());
                return Some(next);
            }
            if std::mem::take(&mut state.has_garbage) {
                parking_lot::MutexGuard::unlocked(&mut state, || {
                    self.epochs.platform.collect_garbage()
                });
            } else {
                self.wake.wait(&mut state);
            }
        }
    }

    fn run_local(&self, mut job: Job) -> Result<()> {
        let mut inputs = wait_for_inputs(&job.reporter, &job.args, false)?;
        if !self.queues {
            // Only the results of collectives can fail without the engine's knowledge.
            inputs.clear();
        }
        let engine = self.epochs.engine();
        let (program, args) = self.prepare(&engine, &job)?;
        let began = Instant::now();
        let running = self.launch(&engine, &mut job, &program, args);
        if inputs.is_empty() && !matches!(running, Ok(Some(_))) {
            job.finish(running.map(|_| began.elapsed()));
        } else {
            let work = self.in_flight(&job, engine, running, inputs, began);
            self.completion.watch(work, move |outcome| job.finish(outcome));
        }
        Ok(())
    }

    fn prepare(
        &self,
        engine: &Arc<dyn Engine>,
        job: &Job,
    ) -> Result<(EngineObject, Vec<EngineObject>)> {
        let drain = || {
            self.completion.drain();
            self.epochs.platform.collect_garbage();
        };
        let prepare = || {
            // A worker that waits for its leader is not to blame for a stall.
            job.reporter.awaits_inputs.store(true, Relaxed);
            let code = job.program.code.wait();
            job.reporter.awaits_inputs.store(false, Relaxed);
            let program = self.programs.load(engine, &job.program, code.map_err(Error::clone)?)?;
            let args =
                arguments::gather(engine, &job.program, &job.args, &self.table.budget, &drain)?;
            Ok((program, args))
        };
        prepare().map_err(|error| self.blame(&job.program, error))
    }

    fn launch(
        &self,
        engine: &Arc<dyn Engine>,
        job: &mut Job,
        program: &EngineObject,
        args: Vec<EngineObject>,
    ) -> Result<Option<EngineObject>> {
        byway_spans::enter(
            job.reporter.op.0,
            byway_spans::Track::Launch,
            &job.program.program.signature.name,
        );
        let started = engine.launch(program, &args, launch_id(job.position));
        // Before the results are charged, or the budget would count a donated argument twice.
        job.args.clear();
        let started = started.map_err(|error| self.blame(&job.program, error))?;
        // A collective launch may yet be failed by another worker, which its readers must learn.
        // So may the inputs of any launch on an engine that queues.
        let is_final = started.running.is_none()
            && !self.queues
            && started.results.len() <= FEW_RESULTS
            && !job.program.program.signature.collective;
        for (buffer, array) in job.reporter.outputs.iter().zip(started.results) {
            let resident = Resident { engine: engine.clone(), array };
            match buffer.upgrade() {
                Some(buffer) if is_final => buffer.finish(resident),
                Some(buffer) => buffer.start(resident, job.reporter.ending.clone()),
                None => {}
            }
        }
        Ok(started.running)
    }

    fn in_flight(
        &self,
        job: &Job,
        engine: Arc<dyn Engine>,
        running: Result<Option<EngineObject>>,
        inputs: Vec<Ending>,
        began: Instant,
    ) -> InFlight {
        let (uplink, program) = (self.uplink.clone(), job.program.clone());
        let wait = Box::new(move || {
            let ended = running?.map_or(Ok(()), |running| engine.wait(&running));
            ended.map_err(|error| uplink.blame(&program.program.signature.name, error))
        });
        InFlight { lane: Lane::Launches(job.program.devices[0]), began, inputs, wait }
    }

    fn blame(&self, program: &LoadedProgram, error: Error) -> Error {
        self.uplink.blame(&program.program.signature.name, error)
    }
}

impl Job {
    /// Answers for a launch that has waited for no other worker.
    fn finish(&self, outcome: Result<Duration>) {
        outcome.iter().for_each(|&time| self.program.count_launch(time));
        self.reporter.finish(outcome);
    }
}

impl Queued {
    fn reporter(&self) -> &Arc<Reporter> {
        match self {
            Self::Launch(job) => &job.reporter,
            Self::Copy(copy) => &copy.reporter,
        }
    }
}

/// Blocks until an op can take its inputs, or with `finished` until they can be read. Returns the
/// ends of the ops that are still making them.
fn wait_for_inputs(op: &Reporter, inputs: &[Input], finished: bool) -> Result<Vec<Ending>> {
    let mut endings = Vec::new();
    op.awaits_inputs.store(true, Relaxed);
    for (buffer, _) in inputs.iter().flat_map(Input::shards) {
        if op.is_answered() {
            break;
        }
        if let Some(ending) = buffer.wait(finished)?
            && !endings.last().is_some_and(|last| Arc::ptr_eq(last, &ending))
        {
            endings.push(ending);
        }
    }
    op.awaits_inputs.store(false, Relaxed);
    if op.is_answered() { Err(cancelled()) } else { Ok(endings) }
}

fn cancelled() -> Error {
    Error::new(Code::Cancelled, "the launch was cancelled")
}
