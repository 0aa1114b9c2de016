//! `byway.collectives`: reduces arrays between device groups, with one task for each pack.
//!
//! All is scheduled when the program is compiled, so a run only queues the tasks.

mod request;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_array::{ArraySpec, DeviceList};
use byway_collectives::{FEATURE, Scheduler};
use byway_controller::{Bodies, FeatureTask, Plan, Rerun, Value, WorkerGroups};
use byway_protocol::{Error, Result, WorkerId, encode};

pub use self::request::Request;
use super::{Context, FinalStep, Planner};
use crate::driver::Driver;

struct Reduction {
    /// The client wants all arguments to have as many shards as these are devices. If the sources
    /// differ in that, this is one device, and each shard is an argument.
    devices: DeviceList,
    groups: Arc<WorkerGroups>,
    packs: Vec<Pack>,
    timeout: Option<Duration>,
}

struct Pack {
    /// Each with the number of its place.
    inputs: Vec<(Arc<ArraySpec>, usize)>,
    outputs: Vec<Arc<ArraySpec>>,
    bodies: BTreeMap<WorkerId, Bytes>,
}

pub fn compile(driver: &Driver, request: Request) -> Result<Box<dyn Planner>> {
    let topology = driver.read(|core| core.controller().topology().clone());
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
    let (groups, timeout) = (Arc::new(request.groups(&topology)?), request.timeout());
    Ok(Box::new(Reduction { devices, groups, packs, timeout }))
}

impl Planner for Reduction {
    fn name(&self) -> String {
        self.groups.call.to_string()
    }

    fn devices(&self) -> DeviceList {
        self.devices.clone()
    }

    fn plan(&self, _: Context<'_>, plan: &mut Plan, args: Vec<Value>) -> Result<FinalStep> {
        let inputs = self.inputs(plan, args)?;
        plan.groups = Some(self.groups.clone());
        plan.timeout = self.timeout.map(|timeout| {
            let groups = self.packs.iter().flat_map(|pack| &pack.inputs).map(|input| input.1);
            (timeout, groups.zip(inputs.iter().flatten().cloned()).collect())
        });
        for (pack, inputs) in self.packs.iter().zip(inputs) {
            let outputs = plan.task(FeatureTask {
                feature: FEATURE.into(),
                label: self.groups.call.clone(),
                bodies: Bodies::Each(pack.bodies.clone()),
                inputs,
                outputs: pack.outputs.clone(),
                lane: None,
                rerun: Rerun::Always,
            });
            plan.results.extend(outputs);
        }
        Ok(FinalStep::None)
    }
}

impl Reduction {
    /// The inputs of each pack.
    fn inputs(&self, plan: &mut Plan, args: Vec<Value>) -> Result<Vec<Vec<Value>>> {
        let misfit = || Error::invalid(format!("the arguments are not those of {}", self.name()));
        let mut args = args.into_iter();
        let mut take = |wanted: &ArraySpec| {
            let count = wanted.devices().len();
            let array = if count == self.devices.len() {
                args.next()
            } else {
                let shards = args.by_ref().take(count).collect();
                Some(plan.assemble(shards, wanted.shape(), wanted.sharding())?)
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
