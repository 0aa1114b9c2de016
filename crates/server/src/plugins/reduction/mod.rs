//! `byway.collectives`: reduces arrays between device groups, with one task for each pack.
//!
//! All is scheduled when the program is compiled, so a run only queues the tasks.

mod deadline;
mod parties;
mod request;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_array::{ArraySpec, DeviceList};
use byway_collectives::{FEATURE, Scheduler};
use byway_controller::{Array, Bodies, FeatureTask};
use byway_ifrt::Regroup;
use byway_link::{Error, Result, WorkerId, encode};

use self::parties::Parties;
pub use self::request::Request;
use crate::hub::Hub;
use crate::plan::{Plan, Planner};

struct Reduction {
    hub: Arc<Hub>,
    /// The client wants all arguments to have as many shards as these are devices. If the sources
    /// differ in that, this is one device, and each shard is an argument.
    devices: DeviceList,
    parties: Arc<Parties>,
    packs: Vec<Pack>,
    timeout: Option<Duration>,
}

struct Pack {
    /// Each with the number of its place.
    inputs: Vec<(Arc<ArraySpec>, usize)>,
    outputs: Vec<Arc<ArraySpec>>,
    bodies: BTreeMap<WorkerId, Bytes>,
}

pub fn compile(hub: &Arc<Hub>, request: Request) -> Result<Box<dyn Planner>> {
    let topology = hub.lock().controller.topology().clone();
    let arithmetic = request.arithmetic();
    let mut scheduler = Scheduler::new(&topology, &arithmetic);
    let (mut packs, mut specs) = (Vec::new(), Default::default());
    for pack in &request.packs {
        let leaves = pack.iter().map(|leaf| request.leaf(leaf, &arithmetic, &mut specs));
        let leaves = leaves.collect::<Result<Vec<_>>>()?;
        let orders = scheduler.pack(&leaves)?;
        let places = pack.iter().flat_map(|leaf| leaf.sources.clone());
        packs.push(Pack {
            inputs: leaves.iter().flat_map(|leaf| leaf.sources.clone()).zip(places).collect(),
            outputs: leaves.into_iter().flat_map(|leaf| leaf.targets).collect(),
            bodies: orders.iter().map(|(&worker, orders)| (worker, encode(orders))).collect(),
        });
    }
    let mut lists = packs.iter().flat_map(|pack| &pack.inputs).map(|(spec, _)| spec.devices());
    let first = lists.next().ok_or_else(|| Error::invalid("no arrays to reduce"))?;
    let devices = match lists.all(|list| list.len() == first.len()) {
        true => first.clone(),
        false => DeviceList::single(first[0]),
    };
    let (parties, timeout) = (Arc::new(request.parties(&topology)?), request.timeout());
    Ok(Box::new(Reduction { hub: hub.clone(), devices, parties, packs, timeout }))
}

impl Planner for Reduction {
    fn name(&self) -> String {
        self.parties.call.to_string()
    }

    fn devices(&self) -> DeviceList {
        self.devices.clone()
    }

    fn plan(&self, plan: &mut Plan<'_>, args: Vec<Array>) -> Result<Vec<Array>> {
        let inputs = self.inputs(plan, args)?;
        let watch = self.timeout.map(|timeout| {
            let places = self.packs.iter().flat_map(|pack| &pack.inputs).map(|input| input.1);
            let inputs = places.zip(inputs.iter().flatten());
            deadline::Watch::new(plan.state, timeout, self.parties.clone(), inputs)
        });
        let (mut ops, mut results) = (Vec::new(), Vec::new());
        for (pack, inputs) in self.packs.iter().zip(inputs) {
            let (op, outputs) = plan.state.controller.run_feature(
                plan.session,
                FeatureTask {
                    feature: FEATURE.into(),
                    label: self.parties.call.clone(),
                    bodies: Bodies::Each(pack.bodies.clone()),
                    inputs,
                    outputs: pack.outputs.clone(),
                    lane: None,
                },
            )?;
            let parties = self.parties.clone();
            plan.state.controller.explain(op, Box::new(move |error| parties.explain(error)));
            ops.push(op);
            results.extend(outputs);
        }
        if let Some(watch) = watch {
            watch.start(self.hub.clone(), plan.state, ops);
        }
        Ok(results)
    }
}

impl Reduction {
    /// The inputs of each pack.
    fn inputs(&self, plan: &mut Plan<'_>, args: Vec<Array>) -> Result<Vec<Vec<Array>>> {
        let misfit = || Error::invalid(format!("the arguments are not those of {}", self.name()));
        let mut args = args.into_iter();
        let mut take = |wanted: &ArraySpec| {
            let count = wanted.devices().len();
            let array = if count == self.devices.len() {
                args.next()
            } else {
                let shards: Vec<_> = args.by_ref().take(count).collect();
                let whole = Regroup::Assemble(wanted.shape().clone(), wanted.sharding().clone());
                plan.state.controller.regroup(plan.session, &shards, whole)?.pop()
            };
            array.filter(|array| fits(array.spec(), wanted)).ok_or_else(misfit)
        };
        let inputs = self.packs.iter().map(|pack| pack.inputs.iter().map(|i| take(&i.0)).collect());
        let inputs = inputs.collect::<Result<_>>()?;
        args.next().map_or(Ok(inputs), |_| Err(misfit()))
    }
}

/// Only shards are compared: JAX may see another array in them than the one that was made here.
fn fits(have: &ArraySpec, wanted: &ArraySpec) -> bool {
    let shard = |spec: &ArraySpec| spec.shard_spec().ok().map(|shard| shard.shape);
    have == wanted
        || (have.dtype() == wanted.dtype()
            && have.devices().iter().all(|device| wanted.devices().contains(device))
            && shard(have) == shard(wanted))
}
