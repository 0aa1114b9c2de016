//! The launch thread, which starts programs in the controller's order.
//!
//! A collective launch runs alone: earlier launches have finished before it starts, and it finishes
//! before the next. Anything looser can fill XLA's thread pool with collectives that wait for each
//! other. After one fails, the thread pauses until the controller names a new epoch. If it is stuck
//! in that launch, it is abandoned and another takes over the queue.

mod arguments;
mod completion;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_link::{Code, Epoch, Error, OpId, Result};
use parking_lot::{Condvar, Mutex};

use crate::epochs::Epochs;
use crate::programs::{Known, Programs};
use crate::slot::Resident;
use crate::table::{Input, Table};
use crate::ticket::Ticket;
use crate::{Engine, Handle, Uplink};

pub use completion::spawn;

/// How often a collective launch is checked for a device that has failed on its own.
const CHECK_EVERY: Duration = Duration::from_millis(50);

/// Each abandoned thread holds an engine, so with this many the worker is better replaced.
const MOST_ABANDONED: u32 = 32;

/// Up to so many results of a launch are looked up at once, while that costs a tenth of what it
/// would later. Their readers then need no other thread.
const FEW_RESULTS: usize = 4;

/// Less memory than this is not worth waking the thread for, and is freed by the next check.
const TIDIED_BYTES: u64 = 1 << 20;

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
    pub ticket: Arc<Ticket>,
    pub position: u64,
    pub epoch: Epoch,
    pub program: Arc<Known>,
    pub args: Vec<Input>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    /// The job that the thread has taken and not started.
    preparing: Option<Arc<Ticket>>,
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
    needs_tidying: bool,
}

#[derive(Clone)]
struct Collective {
    ticket: Arc<Ticket>,
    position: u64,
    program: Arc<Known>,
    engine: Arc<dyn Engine>,
    running: Option<Handle>,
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
    pub fn tidy(&self) {
        self.state.lock().needs_tidying = true;
    }

    pub fn flush(&self) {
        let state = self.state.lock();
        let is_cluttered = || self.table.meter.take_released(TIDIED_BYTES);
        if !state.queue.is_empty() || (state.needs_tidying && is_cluttered()) {
            drop(state);
            self.wake.notify_all();
        }
    }

    /// Fails a launch that has not started. One that has is left to end, or to be aborted.
    pub fn cancel(&self, op: OpId, error: &Error) {
        let state = self.state.lock();
        let mut tickets = state.preparing.iter().chain(state.queue.iter().map(|job| &job.ticket));
        if let Some(ticket) = tickets.find(|ticket| ticket.op == op) {
            ticket.fail(error.clone());
        }
    }

    pub fn resume(self: &Arc<Self>, through: u64, epoch: Epoch) {
        let mut state = self.state.lock();
        (state.resumed, state.least_epoch) = (through, epoch);
        if let Some(stuck) = state.collective.take() {
            let aborted =
                Error::new(Code::Aborted, "an earlier program on the same workers failed");
            stuck.ticket.fail(self.uplink.blame(&stuck.program.program.signature.name, aborted));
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
            let (ticket, position) = (job.ticket.clone(), job.position);
            if !job.program.program.signature.collective {
                self.run_local(job).unwrap_or_else(|error| ticket.fail(error));
                continue;
            }
            let outcome = self.run_collective(job);
            let mut state = self.state.lock();
            if state.generation != generation {
                state.abandoned -= 1;
                drop(state);
                return self.epochs.platform.tidy();
            }
            let finished = state.collective.take();
            match outcome {
                Ok(busy) if ticket.succeed(busy, &[]) => {}
                outcome => {
                    outcome.err().into_iter().for_each(|error| ticket.fail(error));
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
                state.preparing = Some(job.ticket.clone());
                return job;
            }
            if std::mem::take(&mut state.needs_tidying) {
                parking_lot::MutexGuard::unlocked(&mut state, || self.epochs.platform.tidy());
            } else {
                self.wake.wait(&mut state);
            }
        }
    }

    fn run_local(&self, job: Job) -> Result<()> {
        wait_for_arguments(&job, false)?;
        let engine = self.epochs.engine();
        let (program, args) = self.prepare(&engine, &job)?;
        let began = Instant::now();
        match self.launch(&engine, &job, &program, args)? {
            None => _ = job.ticket.succeed(began.elapsed(), &[]),
            Some(running) => self.completion.watch(job.ticket, job.program, engine, running, began),
        }
        Ok(())
    }

    /// Returns how long the launch ran.
    fn run_collective(&self, job: Job) -> Result<Duration> {
        self.completion.drain();
        wait_for_arguments(&job, true)?;
        let (engine, program, args) = loop {
            let least = self.state.lock().least_epoch;
            self.reach(job.epoch.max(least)).map_err(|error| self.blame(&job, error))?;
            let engine = self.epochs.engine();
            let (program, args) = self.prepare(&engine, &job)?;
            let mut state = self.state.lock();
            if job.ticket.is_answered() {
                return Err(cancelled());
            }
            if state.least_epoch == least {
                state.preparing = None;
                state.collective = Some(Collective {
                    ticket: job.ticket.clone(),
                    position: job.position,
                    program: job.program.clone(),
                    engine: engine.clone(),
                    running: None,
                });
                break (engine, program, args);
            }
        };
        let began = Instant::now();
        if let Some(running) = self.launch(&engine, &job, &program, args)? {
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

    fn prepare(&self, engine: &Arc<dyn Engine>, job: &Job) -> Result<(Handle, Vec<Handle>)> {
        let drain = || {
            self.completion.drain();
            self.epochs.platform.tidy();
        };
        let prepare = || {
            let program = self.programs.load(engine, &job.program)?;
            let args =
                arguments::gather(engine, &job.program, &job.args, &self.table.meter, &drain)?;
            Ok((program, args))
        };
        prepare().map_err(|error| self.blame(job, error))
    }

    fn launch(
        &self,
        engine: &Arc<dyn Engine>,
        job: &Job,
        program: &Handle,
        args: Vec<Handle>,
    ) -> Result<Option<Handle>> {
        byway_spans::enter(
            job.ticket.op.0,
            byway_spans::Track::Launch,
            &job.program.program.signature.name,
        );
        let started = engine.launch(program, &args, launch_id(job.position));
        let started = started.map_err(|error| self.blame(job, error))?;
        // A collective launch may yet be failed by another worker, which its readers must learn.
        let is_final = started.running.is_none()
            && started.results.len() <= FEW_RESULTS
            && !job.program.program.signature.collective;
        for (slot, array) in job.ticket.outputs.iter().zip(started.results) {
            let resident = Resident { engine: engine.clone(), array };
            match slot.upgrade() {
                Some(slot) if is_final => slot.finish(resident),
                Some(slot) => slot.start(resident),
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
            if self.state.lock().needs_tidying {
                self.wake.notify_all();
            }
            let Some(collective) = self.state.lock().collective.clone() else { continue };
            let Collective { ticket, position, program, engine, running } = collective;
            if std::mem::replace(&mut seen, position) == position
                && let Err(error) = engine.check(running.as_ref())
            {
                ticket.fail(self.uplink.blame(&program.program.signature.name, error));
            }
        }
    }
}

fn wait_for_arguments(job: &Job, finished: bool) -> Result<()> {
    for (slot, _) in job.args.iter().flat_map(Input::shards) {
        if job.ticket.is_answered() {
            break;
        }
        slot.wait(finished)?;
    }
    if job.ticket.is_answered() { Err(cancelled()) } else { Ok(()) }
}

fn cancelled() -> Error {
    Error::new(Code::Cancelled, "the launch was cancelled")
}

/// Gloo matches messages by this id, and XLA takes 0 for "none".
fn launch_id(position: u64) -> i32 {
    (position % i32::MAX as u64) as i32 + 1
}
