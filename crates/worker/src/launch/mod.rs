//! The launch thread, which starts programs in the controller's order.
//!
//! A collective launch runs alone: earlier launches have finished before it starts, and it finishes
//! before the next. Anything looser can fill XLA's thread pool with collectives that wait for each
//! other. After one fails, the thread pauses until the controller names a new epoch. If it is stuck
//! in that launch, it is abandoned and another takes over the queue.

mod arguments;
mod completion;
pub mod programs;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_protocol::{Code, Epoch, Error, OpId, Result, launch_id};
use parking_lot::{Condvar, Mutex};

use crate::buffers::buffer::Resident;
use crate::buffers::table::{Input, Table};
use crate::engine::epochs::Epochs;
use crate::launch::programs::{LoadedProgram, Programs};
use crate::reporter::Reporter;
use crate::{Engine, EngineObject, Uplink};

pub use completion::spawn;

/// How often a collective launch is checked for a device that has failed on its own.
const CHECK_EVERY: Duration = Duration::from_millis(50);

/// Each abandoned thread holds an engine, so with this many the worker is better replaced.
const MOST_ABANDONED: u32 = 32;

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
    completion: completion::Completion,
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

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    /// The job that the thread has taken and not started.
    preparing: Option<Arc<Reporter>>,
    collective: Option<Collective>,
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

#[derive(Clone)]
struct Collective {
    reporter: Arc<Reporter>,
    position: u64,
    program: Arc<LoadedProgram>,
    engine: Arc<dyn Engine>,
    running: Option<EngineObject>,
}

impl Launcher {
    pub fn start(epochs: Epochs, table: Table, uplink: Uplink) -> Arc<Self> {
        let completion = completion::Completion::new(epochs.platform.clone(), uplink.clone());
        let (programs, state, wake) = (Programs::default(), Mutex::default(), Condvar::new());
        let launcher = Arc::new(Self { epochs, table, programs, uplink, completion, state, wake });
        launcher.spawn("launch", |launcher| launcher.work(0));
        launcher.spawn("watch", Self::watch);
        launcher
    }

    /// Queues a job. It may not start before [`flush`](Self::flush).
    pub fn push(&self, job: Job) {
        self.state.lock().queue.push_back(job);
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
        let mut reporters =
            state.preparing.iter().chain(state.queue.iter().map(|job| &job.reporter));
        if let Some(reporter) = reporters.find(|reporter| reporter.op == op) {
            reporter.fail(error.clone());
        }
    }

    pub fn resume(self: &Arc<Self>, through: u64, epoch: Epoch) {
        let mut state = self.state.lock();
        (state.resumed, state.least_epoch) = (through, epoch);
        if let Some(stuck) = state.collective.take() {
            let aborted =
                Error::new(Code::Aborted, "an earlier program on the same workers failed");
            stuck.reporter.fail(self.uplink.blame(&stuck.program.program.signature.name, aborted));
            state.failed = stuck.position;
            state.generation += 1;
            state.abandoned += 1;
            if state.abandoned >= MOST_ABANDONED {
                tracing::error!("{MOST_ABANDONED} aborted collectives are still stuck: giving up");
                std::process::abort();
            }
            let generation = state.generation;
            self.spawn("launch", move |launcher| {
                stuck.engine.abort(launch_id(stuck.position));
                drop(stuck);
                // The stuck launch may hold all the old engine's threads, so leave it now.
                if let Err(error) = launcher.reach(epoch) {
                    tracing::error!("cannot start a new engine: {error}");
                }
                launcher.work(generation);
            });
        }
        self.wake.notify_all();
    }

    pub fn abandoned(&self) -> u32 {
        self.state.lock().abandoned
    }

    fn spawn(self: &Arc<Self>, name: &str, body: impl FnOnce(&Self) + Send + 'static) {
        let launcher = self.clone();
        completion::spawn(&self.epochs.platform, name, move || body(&launcher));
    }

    fn work(&self, generation: u64) {
        loop {
            let job = self.next_job();
            let (reporter, position) = (job.reporter.clone(), job.position);
            if !job.program.program.signature.collective {
                self.run_local(job).unwrap_or_else(|error| reporter.fail(error));
                continue;
            }
            let outcome = self.run_collective(job);
            let mut state = self.state.lock();
            if state.generation != generation {
                state.abandoned -= 1;
                drop(state);
                return self.epochs.platform.collect_garbage();
            }
            let finished = state.collective.take();
            match outcome {
                Ok(busy) if reporter.succeed(busy, &[]) => {}
                outcome => {
                    outcome.err().into_iter().for_each(|error| reporter.fail(error));
                    state.failed = position;
                }
            }
            drop(state);
            drop(finished);
        }
    }

    fn next_job(&self) -> Job {
        let mut state = self.state.lock();
        state.preparing = None;
        loop {
            if state.failed <= state.resumed
                && let Some(job) = state.queue.pop_front()
            {
                state.preparing = Some(job.reporter.clone());
                return job;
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
        wait_for_arguments(&job, false)?;
        let engine = self.epochs.engine();
        let (program, args) = self.prepare(&engine, &job)?;
        let began = Instant::now();
        match self.launch(&engine, &mut job, &program, args)? {
            None => _ = job.reporter.succeed(began.elapsed(), &[]),
            Some(running) => {
                self.completion.watch(job.reporter, job.program, engine, running, began)
            }
        }
        Ok(())
    }

    /// Returns how long the launch ran.
    fn run_collective(&self, mut job: Job) -> Result<Duration> {
        self.completion.drain();
        wait_for_arguments(&job, true)?;
        let (engine, program, args) = loop {
            let least = self.state.lock().least_epoch;
            self.reach(job.epoch.max(least)).map_err(|error| self.blame(&job, error))?;
            let engine = self.epochs.engine();
            let (program, args) = self.prepare(&engine, &job)?;
            let mut state = self.state.lock();
            if job.reporter.is_answered() {
                return Err(cancelled());
            }
            if state.least_epoch == least {
                state.preparing = None;
                state.collective = Some(Collective {
                    reporter: job.reporter.clone(),
                    position: job.position,
                    program: job.program.clone(),
                    engine: engine.clone(),
                    running: None,
                });
                break (engine, program, args);
            }
        };
        let began = Instant::now();
        if let Some(running) = self.launch(&engine, &mut job, &program, args)? {
            if let Some(own) =
                self.state.lock().collective.as_mut().filter(|c| c.position == job.position)
            {
                own.running = Some(running.clone());
            }
            engine.wait(&running).map_err(|error| self.blame(&job, error))?;
        }
        Ok(began.elapsed())
    }

    fn reach(&self, epoch: Epoch) -> Result<()> {
        self.epochs.reach(epoch, &self.table, &self.programs)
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
            let program = self.programs.load(engine, &job.program)?;
            let args =
                arguments::gather(engine, &job.program, &job.args, &self.table.budget, &drain)?;
            Ok((program, args))
        };
        prepare().map_err(|error| self.blame(job, error))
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
        let started = started.map_err(|error| self.blame(job, error))?;
        // A collective launch may yet be failed by another worker, which its readers must learn.
        let is_final = started.running.is_none()
            && started.results.len() <= FEW_RESULTS
            && !job.program.program.signature.collective;
        for (buffer, array) in job.reporter.outputs.iter().zip(started.results) {
            let resident = Resident { engine: engine.clone(), array };
            match buffer.upgrade() {
                Some(buffer) if is_final => buffer.finish(resident),
                Some(buffer) => buffer.start(resident),
                None => {}
            }
        }
        Ok(started.running)
    }

    fn blame(&self, job: &Job, error: Error) -> Error {
        self.uplink.blame(&job.program.program.signature.name, error)
    }

    /// When a launch fails on one device, the others wait for it in their next collective, and so
    /// does the launch thread. Reporting the failure makes the controller abort them.
    fn watch(&self) {
        let mut seen = 0;
        loop {
            std::thread::sleep(CHECK_EVERY);
            if self.state.lock().has_garbage {
                self.wake.notify_all();
            }
            let Some(collective) = self.state.lock().collective.clone() else { continue };
            let Collective { reporter, position, program, engine, running } = collective;
            if std::mem::replace(&mut seen, position) == position
                && let Err(error) = engine.check(running.as_ref())
            {
                reporter.fail(self.uplink.blame(&program.program.signature.name, error));
            }
        }
    }
}

fn wait_for_arguments(job: &Job, finished: bool) -> Result<()> {
    for (buffer, _) in job.args.iter().flat_map(Input::shards) {
        if job.reporter.is_answered() {
            break;
        }
        buffer.wait(finished)?;
    }
    if job.reporter.is_answered() { Err(cancelled()) } else { Ok(()) }
}

fn cancelled() -> Error {
    Error::new(Code::Cancelled, "the launch was cancelled")
}
