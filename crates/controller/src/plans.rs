//! Plans: what one run of a plugin program does, as plain data.
//!
//! A plan is made of tasks for the workers' features and of regroupings. The controller runs it like
//! any other work, and knows no feature.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_array::{ArraySpec, DeviceList, Shape, Sharding};
use byway_protocol::{Error, HostPart, OpId, Regroup, Result, SessionId, WorkerId};
use rustc_hash::FxHashMap;

use crate::executables::RunEnd;
use crate::waits::AfterWait;
use crate::{Array, Controller, Effect, RequestId, Response, WorkerGroups};

/// The steps of one run, in their order.
#[derive(Debug, Default)]
pub struct Plan {
    /// What the run gives the client.
    pub results: Vec<Value>,
    /// What it does beside that, which a script waits for before it ends.
    pub effect: Option<Effect>,
    /// The names by which its errors call the workers.
    pub groups: Option<Arc<WorkerGroups>>,
    /// How long it may take, with each input and the number of its group. It needs `groups`.
    pub timeout: Option<(Duration, Vec<(usize, Value)>)>,
    steps: Vec<Step>,
    values: usize,
}

/// An argument of a plan, or a result of one of its steps.
#[derive(Debug, Clone)]
pub struct Value {
    index: usize,
    spec: Arc<ArraySpec>,
}

#[derive(Debug)]
enum Step {
    Task(FeatureTask),
    Regroup(Vec<Value>, Regroup),
    Upload(ArraySpec, Vec<HostPart>),
}

/// A task for one of the workers' features.
#[derive(Debug)]
pub struct FeatureTask {
    /// The feature's name.
    pub feature: String,
    /// What status calls the task.
    pub label: Arc<str>,
    /// Who runs it, and with what instructions.
    pub bodies: Bodies,
    /// What it reads. A worker sees only its own shards.
    pub inputs: Vec<Value>,
    /// What it makes. Each worker that has one of these devices must run it.
    pub outputs: Vec<Arc<ArraySpec>>,
    /// Tasks of one session that name the same lane run one after the other.
    pub lane: Option<u64>,
    /// Whether a recovery may run it again.
    pub rerun: Rerun,
}

/// When a recovery may run a task again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rerun {
    /// At any time. It only makes its results from its inputs.
    Always,
    /// At any time, but it reads storage, which may change. So its results are kept at once.
    WhileStored,
    /// Until it has finished. It writes, and can deal with what an earlier attempt has left.
    UnlessFinished,
    /// Only if it has not been sent. It runs the user's code, which may leave state on its workers,
    /// so it finishes only once its results are kept.
    Never,
}

/// The instructions of a [`FeatureTask`].
#[derive(Debug)]
pub enum Bodies {
    /// The same for the workers of all these devices.
    Shared(DeviceList, Bytes),
    /// Its own for each of these workers.
    Each(BTreeMap<WorkerId, Bytes>),
}

/// The plans that have been started and not finished, by the id that their replies go to.
#[derive(Default)]
pub struct Runs {
    tasks: FxHashMap<RequestId, Vec<OpId>>,
    replies: FxHashMap<OpId, Vec<Bytes>>,
    ends: FxHashMap<RequestId, RunEnd>,
}

impl Value {
    /// Its type.
    pub fn spec(&self) -> &Arc<ArraySpec> {
        &self.spec
    }
}

impl Plan {
    /// A plan without steps, and its arguments.
    pub fn new(args: &[Array]) -> (Self, Vec<Value>) {
        let mut plan = Self::default();
        let args = args.iter().map(|arg| plan.value(arg.spec.clone())).collect();
        (plan, args)
    }

    /// Adds a task for the workers, and gives its outputs.
    pub fn task(&mut self, task: FeatureTask) -> Vec<Value> {
        let outputs = task.outputs.iter().map(|spec| self.value(spec.clone())).collect();
        self.steps.push(Step::Task(task));
        outputs
    }

    /// The same value under another sharding, moved from worker to worker.
    pub fn reshard(&mut self, value: Value, to: ArraySpec) -> Value {
        self.steps.push(Step::Regroup(vec![value], Regroup::Reshard(vec![to.clone()])));
        self.value(Arc::new(to))
    }

    /// An array from host buffers.
    pub fn upload(&mut self, spec: ArraySpec, parts: Vec<HostPart>) -> Value {
        self.steps.push(Step::Upload(spec.clone(), parts));
        self.value(Arc::new(spec))
    }

    /// One array from single shards.
    pub fn assemble(&mut self, shards: Vec<Value>, shape: &Shape, on: &Sharding) -> Result<Value> {
        let first = shards.first().ok_or_else(|| Error::invalid("no shards to assemble"))?;
        let spec = ArraySpec::new(first.spec.dtype(), shape.clone(), on.clone())?;
        self.steps.push(Step::Regroup(shards, Regroup::Assemble(shape.clone(), on.clone())));
        Ok(self.value(Arc::new(spec)))
    }

    fn value(&mut self, spec: Arc<ArraySpec>) -> Value {
        self.values += 1;
        Value { index: self.values - 1, spec }
    }
}

impl Runs {
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty() && self.replies.is_empty() && self.ends.is_empty()
    }

    pub fn end_when_finished(&mut self, id: RequestId, end: RunEnd) {
        self.ends.insert(id, end);
    }

    pub fn forget_replies(&mut self, task: OpId) {
        self.replies.get_mut(&task).into_iter().for_each(Vec::clear);
    }

    pub fn note_reply(&mut self, task: OpId, reply: Bytes) {
        self.replies.get_mut(&task).into_iter().for_each(|replies| replies.push(reply.clone()));
    }
}

impl Controller {
    /// Queues a plan's steps, and gives its last task and its results. Unless it fails, `id` is
    /// answered when all its tasks and results are done or one has failed.
    pub(crate) fn run_plan(
        &mut self,
        session: SessionId,
        id: RequestId,
        plan: Plan,
        mut arrays: Vec<Array>,
    ) -> Result<(Option<OpId>, Vec<Array>)> {
        let Plan { results, groups, timeout, steps, .. } = plan;
        let mut tasks = Vec::new();
        for step in steps {
            let made = match step {
                Step::Regroup(inputs, how) => self.regroup(session, &select(&arrays, &inputs), how),
                Step::Upload(spec, parts) => self.upload_parts(session, spec, parts),
                Step::Task(task) => {
                    let inputs = select(&arrays, &task.inputs);
                    self.run_feature(session, task, inputs).map(|(op, outputs)| {
                        groups.iter().for_each(|groups| self.explain(op, groups.clone()));
                        tasks.push(op);
                        outputs
                    })
                }
            };
            let abandon = |error: &Error| tasks.iter().for_each(|&op| self.fail(op, error.clone()));
            arrays.extend(made.inspect_err(abandon)?);
        }
        if let (Some(groups), Some((limit, inputs))) = (groups, timeout) {
            let inputs = inputs.iter().map(|(group, value)| (*group, &arrays[value.index]));
            self.set_deadline(session, id, limit, groups, tasks.clone(), inputs);
        }
        let (results, last) = (select(&arrays, &results), tasks.last().copied());
        self.runs.replies.extend(tasks.iter().map(|&task| (task, Vec::new())));
        self.runs.tasks.insert(id, tasks.clone());
        self.wait(session, tasks, &results, AfterWait::Plan(id));
        Ok((last, results))
    }

    pub(crate) fn plan_ended(&mut self, id: RequestId, outcome: Result<()>) {
        let tasks = self.runs.tasks.remove(&id).expect("a plan ends once");
        let replies = tasks.iter().filter_map(|task| self.runs.replies.remove(task)).collect();
        // After a failure, the other tasks may still be under way.
        if outcome.is_ok() {
            self.clear_deadline(id);
        }
        self.respond(id, outcome.map(|()| Response::Replies(replies)));
    }

    pub(crate) fn plan_finished(&mut self, id: RequestId, result: Result<()>) {
        if let Some(end) = self.runs.ends.remove(&id) {
            self.end_run(end, result);
        }
    }
}

fn select(arrays: &[Array], values: &[Value]) -> Vec<Array> {
    values.iter().map(|value| arrays[value.index].clone()).collect()
}
