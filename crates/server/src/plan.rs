//! Plans: how a plugin says what one run of its program does.
//!
//! A plan is made of tasks for the workers' features, reshards, and a final step in this process.
//! The controller runs it like any other work and knows no feature.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{ArraySpec, DeviceList};
use byway_controller::{Array, FeatureTask};
use byway_ifrt::Handle;
use byway_link::{OpId, Result, SessionId, WorkerId};
use futures_util::future::{BoxFuture, try_join};

use crate::hub::{Hub, State};
use crate::script::Effect;

/// A compiled plugin program. It is dropped when the client drops it or its session ends.
pub trait Planner: Send + Sync {
    /// Its name.
    fn name(&self) -> String;

    /// The client refuses an argument that does not have as many shards as this list has devices.
    fn devices(&self) -> DeviceList;

    /// The arguments that a run consumes.
    fn donated(&self) -> Vec<u32> {
        Vec::new()
    }

    /// What a run does beside making its results, which a script waits for before it ends.
    fn effect(&self) -> Option<Effect> {
        None
    }

    /// Queues one run and gives its results, whose types must be the same in every run. It is
    /// called with the server's state locked, so it must not block or use the [`Hub`].
    fn plan(&self, plan: &mut Plan<'_>, args: Vec<Array>) -> Result<Vec<Array>>;
}

/// For each task of a plan in the order of their submission, what each of its workers replied.
pub type Replies = Vec<Vec<(WorkerId, Bytes)>>;

type Finish = Box<dyn FnOnce(Arc<Hub>, Result<Replies>) -> BoxFuture<'static, Result<()>> + Send>;

/// One run in the making.
pub struct Plan<'a> {
    pub state: &'a mut State,
    pub session: SessionId,
    /// The same for all runs from one thread of the client.
    pub stream: u64,
    tasks: Vec<OpId>,
    finish: Option<Finish>,
}

impl Plan<'_> {
    /// Queues a task for the workers, and gives its outputs.
    pub fn task(&mut self, task: FeatureTask) -> Result<Vec<Array>> {
        let (op, outputs) = self.state.controller.run_feature(self.session, task)?;
        self.tasks.push(op);
        Ok(outputs)
    }

    /// The same value under another sharding, moved from worker to worker.
    pub fn reshard(&mut self, array: &Array, to: ArraySpec) -> Result<Array> {
        self.state.controller.reshard(self.session, array, to)
    }

    /// Sets the final step. It runs once all tasks and results are done or one has failed, also if
    /// the session has ended, and what it returns is the run's status.
    pub fn finish<F>(&mut self, step: impl FnOnce(Arc<Hub>, Result<Replies>) -> F + Send + 'static)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.finish = Some(Box::new(|hub, replies| Box::pin(step(hub, replies))));
    }
}

/// Queues one run of a plugin program, and ends `status` when its final step has.
pub fn run(
    hub: &Arc<Hub>,
    state: &mut State,
    session: SessionId,
    planner: &dyn Planner,
    args: Vec<Array>,
    stream: u64,
    status: Option<Handle>,
) -> Result<Vec<Array>> {
    let mut plan = Plan { state, session, stream, tasks: Vec::new(), finish: None };
    let results = planner.plan(&mut plan, args);
    let Plan { tasks, finish, .. } = plan;
    let results = results.inspect_err(|error| {
        tasks.iter().for_each(|&task| state.controller.fail(task, error.clone()));
    })?;
    state.replies.extend(tasks.iter().map(|&task| (task, Vec::new())));
    let waits = [state.controller.wait_for_ops(&tasks), state.controller.wait_for_arrays(&results)];
    let done = try_join(state.outcome(waits[0]), state.outcome(waits[1]));
    let effect = planner.effect().map(|it| state.session(session).script.effects.start(it, stream));
    let hub = hub.clone();
    let span = byway_spans::scope(byway_spans::Track::Task, || planner.name());
    tokio::spawn(async move {
        let _span = span;
        let done = done.await;
        let replies: Replies = {
            let mut state = hub.lock();
            tasks.iter().filter_map(|task| state.replies.remove(task)).collect()
        };
        let result = match finish {
            Some(finish) => finish(hub.clone(), done.map(|_| replies)).await,
            None => done.map(drop),
        };
        let mut state = hub.lock();
        if let Some(effect) = effect {
            state.end_effect(session, effect, &result);
        }
        if let Some(status) = status {
            state.end_run(session, status, result);
        }
    });
    Ok(results)
}
