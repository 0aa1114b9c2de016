//! Hashes of arrays, computed where their shards are.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use byway_array::{ArraySpec, DType};
use byway_controller::{Bodies, FeatureTask, Plan, Request, Rerun, Response as Outcome, Value};
use byway_ifrt::Response;
use byway_protocol::{Code, Error, HASH, Handle, HashTask, Result, Topology, decode, encode};
use tokio::sync::oneshot;

use crate::driver::{Caller, Core, Driver, Waiter};

/// Queues the hashing, and answers the request when it is done.
pub fn start(
    driver: &Driver,
    core: &mut Core,
    caller: Caller,
    args: Vec<Handle>,
    with_sharding: bool,
) {
    let controller = core.controller();
    let planned = controller.arrays(caller.session, &args).and_then(|arrays| {
        let (mut plan, values) = Plan::new(&arrays);
        for value in values {
            plan.task(task(value, controller.topology())?);
        }
        Ok((plan, Vec::from_iter(arrays.iter().map(|array| seed(array.spec(), with_sharding)))))
    });
    let (plan, seeds) = match planned {
        Ok(planned) => planned,
        Err(error) => return core.respond(caller, Err(error)),
    };
    let (driver, (sender, ended)) = (driver.clone(), oneshot::channel());
    core.request(caller.session, Request::RunPlan(args, Box::new(plan)), Waiter::Task(sender));
    tokio::spawn(async move {
        let hashes = ended.await.expect("every request gets a response").and_then(|outcome| {
            let Outcome::Replies(replies) = outcome else { unreachable!("a plan gives replies") };
            let sum = |(replies, seed): (Vec<bytes::Bytes>, u64)| {
                replies.iter().try_fold(seed, |sum, reply| Ok(sum.wrapping_add(decode(reply)?)))
            };
            replies.into_iter().zip(seeds).map(sum).collect()
        });
        driver.update(|core| core.respond(caller, hashes.map(Response::Hashes)));
    });
}

fn task(array: Value, topology: &Topology) -> Result<FeatureTask> {
    let spec = array.spec();
    let (mut tasks, mut seen) = (BTreeMap::new(), HashSet::new());
    for (shard, &device) in spec.devices().iter().enumerate() {
        let region = spec.region(shard).filter(|_| spec.dtype() != DType::String);
        let region = region.ok_or_else(|| {
            let message = "byway cannot hash strings, or shards that have no place in an array";
            Error::new(Code::Unimplemented, message)
        })?;
        if seen.insert(region.clone()) {
            let worker = topology.worker(device).expect("it has a shard");
            let new = || HashTask { shape: spec.shape().clone(), shards: Vec::new() };
            tasks.entry(worker).or_insert_with(new).shards.push((device, region));
        }
    }
    Ok(FeatureTask {
        feature: HASH.into(),
        label: HASH.into(),
        bodies: Bodies::Each(tasks.iter().map(|(&to, task)| (to, encode(task))).collect()),
        inputs: vec![array],
        outputs: Vec::new(),
        lane: None,
        rerun: Rerun::Always,
    })
}

/// The share of an array's type in its hash.
fn seed(spec: &ArraySpec, with_sharding: bool) -> u64 {
    let shards = 0..if with_sharding { spec.devices().len() } else { 0 };
    let regions: Vec<_> = shards.map(|shard| spec.region(shard)).collect();
    BuildHasherDefault::<DefaultHasher>::new().hash_one((
        spec.dtype().name(),
        spec.shape(),
        regions,
    ))
}
