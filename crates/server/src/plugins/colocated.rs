//! `jax.experimental.colocated_python`: runs a pickled function on the workers of its devices.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use byway_array::{ArraySpec, DeviceList};
use byway_controller::{Array, Bodies, FeatureTask, WorkerSet};
use byway_ifrt::ColocatedProgram;
use byway_link::{
    COLOCATED, ColocatedCall, ColocatedQuery, Error, Query, Result, SessionId, encode,
};
use parking_lot::Mutex;

use crate::hub::{Hub, secret};
use crate::plan::{Plan, Planner};
use crate::script::Effect;

struct Function {
    name: Arc<str>,
    pickle: Bytes,
    devices: DeviceList,
    inputs: Vec<ArraySpec>,
    outputs: Vec<Arc<ArraySpec>>,
    copies: Arc<Copies>,
    runs: Runs,
}

/// A session's unfinished calls, each with the functions that must stay loaded until it ends. An
/// instance of a colocated class lives in the functions that have used it, and JAX drops one of
/// them as soon as it has queued a call of the next.
#[derive(Clone, Default)]
pub struct Runs(Arc<Mutex<Vec<Weak<Kept>>>>);

type Kept = Mutex<Vec<Arc<Copies>>>;

/// The function as the workers hold it. They drop it when its executable and all its runs are gone.
struct Copies {
    hub: Arc<Hub>,
    session: SessionId,
    id: u64,
    workers: WorkerSet,
    /// The incarnations of `workers` that are known to have it.
    holders: Mutex<Vec<u64>>,
}

pub fn compile(
    hub: &Arc<Hub>,
    session: SessionId,
    program: ColocatedProgram,
) -> Result<Box<dyn Planner>> {
    let ColocatedProgram { name, pickle, devices, inputs, outputs } = program;
    let workers = hub.lock().controller.workers_of(&devices)?;
    let copies = Arc::new(Copies {
        hub: hub.clone(),
        session,
        id: secret(),
        workers,
        holders: Mutex::default(),
    });
    let runs = hub.lock().sessions.get(&session).map(|s| s.colocated.clone()).unwrap_or_default();
    let outputs = outputs.into_iter().map(Arc::new).collect();
    Ok(Box::new(Function { name: name.into(), pickle, devices, inputs, outputs, copies, runs }))
}

impl Planner for Function {
    fn name(&self) -> String {
        self.name.to_string()
    }

    fn devices(&self) -> DeviceList {
        self.devices.clone()
    }

    fn effect(&self) -> Option<Effect> {
        Some(Effect::Colocated)
    }

    fn plan(&self, plan: &mut Plan<'_>, args: Vec<Array>) -> Result<Vec<Array>> {
        let fits = |(arg, wanted): (&Array, &ArraySpec)| {
            let have = arg.spec();
            (have.devices(), have.dtype(), have.shape())
                == (wanted.devices(), wanted.dtype(), wanted.shape())
                && have.shard_spec().map(|shard| shard.shape)
                    == wanted.shard_spec().map(|shard| shard.shape)
        };
        if args.len() != self.inputs.len() || !args.iter().zip(&self.inputs).all(fits) {
            return Err(Error::invalid(format!("the arguments are not those of {}", self.name)));
        }
        let (copies, seats) = (self.copies.clone(), &plan.state.roster.seats);
        let present: Vec<u64> =
            copies.workers.iter().map(|w| seats[w.index()].incarnation).collect();
        let pickle = (*copies.holders.lock() != present).then(|| self.pickle.clone());
        let script = &plan.state.session(plan.session).script;
        let (interrupts, logging) = (script.interrupts.count, script.logging.clone());
        let body = encode(&ColocatedCall { function: copies.id, pickle, interrupts, logging });
        let task = FeatureTask {
            feature: COLOCATED.into(),
            label: self.name.clone(),
            bodies: Bodies::Shared(self.devices.clone(), body),
            inputs: args,
            outputs: self.outputs.clone(),
            lane: Some(plan.stream),
        };
        let outputs = plan.task(task)?;
        let kept = Arc::<Kept>::default();
        let mut runs = self.runs.0.lock();
        runs.retain(|run| run.strong_count() > 0);
        runs.push(Arc::downgrade(&kept));
        plan.finish(|_, replies| async move {
            drop(kept);
            replies.map(|_| *copies.holders.lock() = present)
        });
        Ok(outputs)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        for run in self.runs.0.lock().iter().filter_map(Weak::upgrade) {
            run.lock().push(self.copies.clone());
        }
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        let (hub, workers) = (self.hub.clone(), self.workers.clone());
        let body = encode(&ColocatedQuery::Drop(self.session, self.id));
        tokio::spawn(async move {
            for &worker in workers.iter() {
                drop(hub.query(worker, Query::Feature(COLOCATED.into(), body.clone())));
            }
        });
    }
}
