//! Collective launches, and what follows when one fails.
//!
//! On an engine that does not [queue](Engine::queues) its work, a collective launch runs alone:
//! earlier launches have finished before it starts, and it finishes before the next. Anything looser
//! can fill the thread pool of XLA's CPU client with collectives that wait for each other.
//!
//! After a collective launch fails, the launch thread pauses until the controller names a new epoch.
//! Peers may still wait in that launch, and NCCL would pair the next with it. For the same reason
//! the collectives that were already queued behind it on its devices fail too. A new epoch aborts
//! all that have not ended. If the thread is stuck in one, another takes over the queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_protocol::{Code, Epoch, Error, Result};

use super::programs::LoadedProgram;
use super::{Job, Launcher, State, cancelled, launch_id, wait_for_inputs};
use crate::buffers::buffer::Ending;
use crate::gloo::waits::Waits;
use crate::reporter::Reporter;
use crate::{Engine, EngineObject};

/// How often a collective launch is checked for a device that has failed on its own.
const CHECK_EVERY: Duration = Duration::from_millis(50);

/// Each abandoned thread holds an engine, so with this many the worker is better replaced.
const MOST_ABANDONED: u32 = 32;

/// A collective launch that has begun, and has neither ended nor been aborted.
#[derive(Clone)]
pub struct Collective {
    reporter: Arc<Reporter>,
    pub position: u64,
    pub program: Arc<LoadedProgram>,
    engine: Arc<dyn Engine>,
    running: Option<EngineObject>,
    /// Whether the launch thread is in the engine for it.
    holds_thread: bool,
}

/// What the engine is given for a launch, and the ends of the collectives before it on its devices.
type Begun = (Arc<dyn Engine>, EngineObject, Vec<EngineObject>, Vec<Ending>);

impl Launcher {
    pub fn resume(self: &Arc<Self>, through: u64, epoch: Epoch) {
        let mut state = self.state.lock();
        (state.resumed, state.least_epoch) = (through, epoch);
        let stuck = std::mem::take(&mut state.collectives);
        for collective in &stuck {
            collective.reporter.fail(self.blame(&collective.program, aborted()));
            state.pause_at(collective.position);
        }
        let holds_thread = stuck.iter().any(|collective| collective.holds_thread);
        if holds_thread {
            state.generation += 1;
            state.abandoned += 1;
            if state.abandoned >= MOST_ABANDONED {
                tracing::error!("{MOST_ABANDONED} aborted collectives are still stuck: giving up");
                std::process::abort();
            }
        }
        if !stuck.is_empty() {
            let generation = state.generation;
            self.spawn(if holds_thread { "launch" } else { "abort" }, move |launcher| {
                stuck.into_iter().for_each(|stuck| stuck.engine.abort(launch_id(stuck.position)));
                // A stuck launch may hold all the old engine's threads or devices, so leave it now.
                if let Err(error) = launcher.reach(epoch) {
                    tracing::error!("cannot start a new engine: {error}");
                }
                if holds_thread {
                    launcher.work(generation);
                }
            });
        }
        self.wake.notify_all();
    }

    /// Returns once the launch has ended, or on an engine that queues once it has been queued.
    pub(super) fn run_collective(self: &Arc<Self>, mut job: Job) {
        let (reporter, position) = (job.reporter.clone(), job.position);
        if !self.queues {
            self.completion.drain();
        }
        let begun = wait_for_inputs(&reporter, &job.args, !self.queues)
            .and_then(|inputs| Ok((inputs, self.begin(&job)?)));
        let (inputs, (engine, program, args, earlier)) = match begun {
            Ok(begun) => begun,
            Err(error) => {
                reporter.fail(error);
                return self.state.lock().pause_at(position);
            }
        };
        let began = Instant::now();
        let running = self.launch(&engine, &mut job, &program, args);
        let mut state = self.state.lock();
        if let Some(own) = state.collectives.iter_mut().find(|own| own.position == position) {
            (own.running, own.holds_thread) = (running.clone().ok().flatten(), !self.queues);
            if running.is_err() {
                state.pause_at(position);
            }
        }
        drop(state);
        let work = self.in_flight(&job, engine, running, inputs, began);
        if !self.queues {
            return self.end(position, (work.wait)().map(|()| began.elapsed()));
        }
        let launcher = self.clone();
        self.completion.watch(work, move |outcome| {
            let is_paired = earlier.iter().all(|earlier| earlier.wait().is_ok());
            let unpaired = || launcher.blame(&job.program, aborted());
            launcher
                .end(position, outcome.and_then(|t| is_paired.then_some(t).ok_or_else(unpaired)));
        });
    }

    /// When a launch fails on one device, the others wait for it in their next collective.
    /// Reporting the failure makes the controller abort them.
    pub(super) fn watch(self: &Arc<Self>) {
        let mut seen = 0;
        loop {
            std::thread::sleep(CHECK_EVERY);
            if self.state.lock().has_garbage {
                self.wake.notify_all();
            }
            let collectives = self.state.lock().collectives.clone();
            let newest = collectives.last().map_or(seen, |newest| newest.position);
            let slow = collectives.into_iter().take_while(|launch| launch.position <= seen);
            for Collective { reporter, position, program, engine, running, .. } in slow {
                if !reporter.is_answered()
                    && let Err(error) = engine.check(running.as_ref())
                {
                    let mut state = self.state.lock();
                    if state.collectives.iter().any(|launch| launch.position == position) {
                        reporter.fail(self.blame(&program, error));
                        state.pause_at(position);
                    }
                }
            }
            seen = newest;
        }
    }

    /// Prepares a launch in the newest epoch, and notes that it is under way.
    fn begin(&self, job: &Job) -> Result<Begun> {
        loop {
            let least = self.state.lock().least_epoch;
            self.reach(job.epoch.max(least)).map_err(|error| self.blame(&job.program, error))?;
            let engine = self.epochs.engine();
            let (program, args) = self.prepare(&engine, job)?;
            let mut state = self.state.lock();
            // A launch that the engine had queued may have failed meanwhile.
            self.wake.wait_while(&mut state, |state| state.is_paused());
            if job.reporter.is_answered() {
                return Err(cancelled());
            }
            if state.least_epoch == least {
                let shares_a_device = |earlier: &&Collective| {
                    earlier
                        .program
                        .devices
                        .iter()
                        .any(|device| job.program.devices.contains(device))
                };
                let earlier = state.collectives.iter().filter(shares_a_device);
                let earlier = earlier.map(|earlier| earlier.reporter.ending.clone()).collect();
                state.preparing = None;
                Waits::begin_launch();
                state.collectives.push(Collective {
                    reporter: job.reporter.clone(),
                    position: job.position,
                    program: job.program.clone(),
                    engine: engine.clone(),
                    running: None,
                    holds_thread: true,
                });
                return Ok((engine, program, args, earlier));
            }
        }
    }

    /// Answers for a launch that has ended, unless it was aborted.
    fn end(&self, position: u64, outcome: Result<Duration>) {
        let mut state = self.state.lock();
        let index = state.collectives.iter().position(|launch| launch.position == position);
        let Some(ended) = index.map(|index| state.collectives.remove(index)) else { return };
        // A device that has a queue does not say how long it has waited for its peers.
        if let (Ok(time), false) = (&outcome, self.queues) {
            let waited = Waits::current().time / ended.program.devices.len().max(1) as u32;
            ended.program.count_launch(time.saturating_sub(waited));
        }
        if !ended.reporter.finish(outcome) {
            state.pause_at(position);
        }
        // Dropping the launch may call the engine.
        drop(state);
    }

    fn reach(&self, epoch: Epoch) -> Result<()> {
        self.epochs.reach(epoch, &self.table, &self.programs)
    }
}

impl State {
    pub(super) fn is_paused(&self) -> bool {
        self.failed > self.resumed
    }

    fn pause_at(&mut self, position: u64) {
        self.failed = self.failed.max(position);
    }
}

fn aborted() -> Error {
    Error::new(Code::Aborted, "an earlier program on the same workers failed")
}
