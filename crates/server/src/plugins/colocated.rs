//! `jax.experimental.colocated_python`: runs a pickled function on the workers of its devices.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use byway_array::{ArraySpec, DeviceList};
use byway_controller::{
    Bodies, Effect, FeatureTask, Plan, RecoveryMode, Rerun, Slot, Value, WorkerSet,
};
use byway_ifrt::ColocatedProgram;
use byway_protocol::{
    COLOCATED, ColocatedCall, ColocatedRequest, Error, FIRST_PREFETCH_STREAM, Result, SessionId,
    encode,
};
use parking_lot::Mutex;

use super::{Context, FinalStep, Planner};
use crate::driver::Driver;
use crate::state::secret;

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
    driver: Driver,
    session: SessionId,
    id: u64,
    workers: WorkerSet,
    /// The incarnations of `workers` that are known to have it.
    holders: Mutex<Vec<u64>>,
}

/// One call under way.
pub struct Call {
    copies: Arc<Copies>,
    /// The incarnations that it was sent to.
    receivers: Vec<u64>,
    _kept: Arc<Kept>,
}

impl Call {
    /// Notes that its workers have the function.
    pub fn succeed(self) {
        *self.copies.holders.lock() = self.receivers;
    }
}

pub fn compile(
    driver: &Driver,
    session: SessionId,
    program: ColocatedProgram,
    runs: Runs,
) -> Result<Box<dyn Planner>> {
    let ColocatedProgram { name, pickle, devices, inputs, outputs } = program;
    // JAX adds such endings to a function's name, and knows none for the method of a class.
    let name = match name
        .trim_end_matches("_output_specs_and_push_result")
        .trim_end_matches("_pop_result")
    {
        "unknown" => "a colocated call",
        name => name,
    };
    let workers = driver.update(|core| core.workers_of(&devices))?;
    let (driver, holders) = (driver.clone(), Mutex::default());
    let copies = Arc::new(Copies { driver, session, id: secret(), workers, holders });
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

    fn plan(&self, context: Context<'_>, plan: &mut Plan, args: Vec<Value>) -> Result<FinalStep> {
        let fits = |(arg, wanted): (&Value, &ArraySpec)| {
            let have = arg.spec();
            (have.devices(), have.dtype(), have.shape())
                == (wanted.devices(), wanted.dtype(), wanted.shape())
                && have.shard_spec().map(|shard| shard.shape)
                    == wanted.shard_spec().map(|shard| shard.shape)
        };
        if args.len() != self.inputs.len() || !args.iter().zip(&self.inputs).all(fits) {
            return Err(Error::invalid(format!("the arguments are not those of {}", self.name)));
        }
        let (copies, slots) = (self.copies.clone(), context.core.controller().slots());
        // The call of a worker that is lost goes to the next one.
        let receiver = |slot: &Slot| slot.incarnation + u64::from(!slot.is_taken());
        let receivers = Vec::from_iter(copies.workers.iter().map(|w| receiver(&slots[w.index()])));
        // A loose recovery may give the call to a replacement.
        let may_move = copies.driver.options().cluster.recovery.mode == RecoveryMode::Loose;
        let pickle = (may_move || *copies.holders.lock() != receivers).then(|| self.pickle.clone());
        let session = context.core.sessions.find(context.session)?;
        let (interrupts, logging) = (session.interrupts, session.logging.clone());
        let body = encode(&ColocatedCall { function: copies.id, pickle, interrupts, logging });
        let task = FeatureTask {
            feature: COLOCATED.into(),
            label: if context.stream >= FIRST_PREFETCH_STREAM {
                "a loader".into()
            } else {
                self.name.clone()
            },
            bodies: Bodies::Shared(self.devices.clone(), body),
            inputs: args,
            outputs: self.outputs.clone(),
            lane: Some(context.stream),
            rerun: Rerun::Never,
        };
        (plan.results, plan.effect) = (plan.task(task), Some(Effect::Colocated));
        let _kept = Arc::<Kept>::default();
        let mut runs = self.runs.0.lock();
        runs.retain(|run| run.strong_count() > 0);
        runs.push(Arc::downgrade(&_kept));
        Ok(FinalStep::Colocated(Call { copies, receivers, _kept }))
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
        let (driver, workers) = (self.driver.clone(), self.workers.clone());
        let body = encode(&ColocatedRequest::Drop(self.session, self.id));
        tokio::spawn(async move {
            for &worker in workers.iter() {
                drop(driver.ask_feature(worker, COLOCATED, body.clone()));
            }
        });
    }
}
