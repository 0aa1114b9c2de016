//! Hashes of arrays, computed where their shards are.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use byway_array::{ArraySpec, DType};
use byway_controller::{Array, Bodies, FeatureTask};
use byway_ifrt::{Handle, Response, Ticket};
use byway_link::{Code, Error, HASH, HashOrders, OpId, Result, SessionId, decode, encode};

use crate::hub::State;

impl State {
    /// Queues the hashing, and answers the request when it is done.
    pub fn hash(
        &mut self,
        id: SessionId,
        ticket: Ticket,
        handles: &[Handle],
        with_sharding: bool,
    ) -> Result<()> {
        let arrays = self.controller.arrays(id, handles)?;
        let seeds: Vec<u64> = arrays.iter().map(|a| seed(a.spec(), with_sharding)).collect();
        let tasks = arrays.into_iter().map(|array| self.hash_array(id, array));
        let tasks: Vec<OpId> = tasks.collect::<Result<_>>()?;
        self.replies.extend(tasks.iter().map(|&task| (task, Vec::new())));
        let wait = self.controller.wait_for_ops(&tasks);
        self.then(wait, move |state, done| {
            let replies: Vec<_> = tasks.iter().filter_map(|t| state.replies.remove(t)).collect();
            let sum = |(replies, seed): (&Vec<(_, bytes::Bytes)>, u64)| {
                replies.iter().try_fold(seed, |sum, reply| Ok(sum.wrapping_add(decode(&reply.1)?)))
            };
            let hashes = done.and_then(|()| replies.iter().zip(seeds).map(sum).collect());
            state.respond(id, ticket, hashes.map(Response::Hashes));
        });
        Ok(())
    }

    fn hash_array(&mut self, id: SessionId, array: Array) -> Result<OpId> {
        let spec = array.spec();
        let (mut orders, mut seen) = (BTreeMap::new(), HashSet::new());
        for (shard, &device) in spec.devices().iter().enumerate() {
            let region = spec.region(shard).filter(|_| spec.dtype() != DType::String);
            let region = region.ok_or_else(|| {
                let message = "byway cannot hash strings, or shards that have no place in an array";
                Error::new(Code::Unimplemented, message)
            })?;
            if seen.insert(region.clone()) {
                let worker = self.controller.topology().worker(device).expect("it has a shard");
                let new = || HashOrders { shape: spec.shape().clone(), shards: Vec::new() };
                orders.entry(worker).or_insert_with(new).shards.push((device, region));
            }
        }
        let task = FeatureTask {
            feature: HASH.into(),
            label: HASH.into(),
            bodies: Bodies::Each(orders.iter().map(|(&to, orders)| (to, encode(orders))).collect()),
            inputs: vec![array],
            outputs: Vec::new(),
            lane: None,
        };
        Ok(self.controller.run_feature(id, task)?.0)
    }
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
