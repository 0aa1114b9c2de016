//! A session's random requests, with the values that each must yield.

use std::collections::BTreeMap;
use std::sync::Arc;

use byway_array::{ArraySpec, DType, DeviceId, DeviceList, MemoryKind, Shape, Sharding, Tiling};
use byway_controller::{Bodies, Effect, FeatureTask, Plan, Request, Rerun, Response};
use byway_protocol::{Handle, HostPart, Regroup, ShardRef, Upload, encode};

use crate::client::{Held, Turn};
use crate::fabric::{self, NOISE, Value};
use crate::server::Waiter;
use crate::tasks::{RingTask, predecessor, span};

/// Assembling stops at shards of this length, or arrays would grow without end.
const LONGEST: usize = 12;

const MOST_ARRAYS: usize = 24;

impl Turn<'_> {
    pub fn request(&mut self) {
        let held = self.held();
        let Some(one) = self.fabric.rng.choice(&held) else {
            let mesh = self.mesh();
            return self.upload(mesh);
        };
        // Errors spread fast, and would soon leave the workers nothing to do.
        if self.server.model.has_failed(&one.shards[0]) && self.fabric.rng.u8(..5) > 0 {
            self.delete(one.handle);
            return self.request();
        }
        // A replay is checked against what the script has seen, so that must be enough.
        if self.fabric.recovers && self.fabric.rng.u8(..8) == 0 {
            let shard = self.fabric.rng.usize(..one.shards.len());
            return self.download(one, shard);
        }
        if self.fabric.rng.f64() < self.fabric.rates.effect / 8. {
            let reruns = [Rerun::WhileStored, Rerun::UnlessFinished, Rerun::Never];
            let rerun = reruns[self.fabric.rng.usize(..3)];
            return self.feature(&held, rerun);
        }
        // A long run would otherwise come to hold more than any script.
        if held.len() > MOST_ARRAYS && self.fabric.recovers {
            return self.delete(one.handle);
        }
        match self.fabric.rng.u8(..100) {
            0..12 => {
                let mesh = self.mesh();
                self.upload(mesh)
            }
            12..50 => {
                let is_collective = self.fabric.rng.u8(..3) > 0;
                self.launch(one, &held, is_collective)
            }
            50..60 => self.reshard(one),
            60..66 => self.feature(&held, Rerun::Always),
            66..71 => self.disassemble(one),
            71..75 => self.assemble(one, &held),
            75..79 => self.remap(one, &held),
            79..83 => self.download(one, 0),
            83..86 => self.wait(&held),
            86..98 => self.delete(one.handle),
            _ => {
                if let Some((unused, _)) = self.client.programs.pop() {
                    self.ask(Request::Unload(unused));
                }
            }
        }
    }

    /// Reads every shard that it holds, and runs a collective on the whole cluster.
    pub fn audit(&mut self) {
        for held in self.held() {
            (0..held.shards.len()).for_each(|shard| self.download(&held, shard));
        }
        let all = (0..self.fabric.topology.device_count()).map(DeviceId).collect();
        self.upload(DeviceList::new(all).unwrap());
        self.launch(&self.held().pop().unwrap(), &[], true);
    }

    fn upload(&mut self, devices: DeviceList) {
        let spec = self.random_spec(devices, LONGEST);
        let whole: Value = (0..LONGEST).map(|_| self.fabric.rng.u64(..) & !NOISE).collect();
        let values = cut(&whole, &spec);
        let mut parts = BTreeMap::<&Value, Vec<DeviceId>>::new();
        for (value, &device) in values.iter().zip(spec.devices().iter()) {
            parts.entry(value).or_default().push(device);
        }
        let mut host_parts = Vec::new();
        for (value, devices) in parts {
            let host_buffer = self.client.new_handles(1)[0];
            let content = (self.fabric.homes(&devices), value.clone());
            self.server.host_buffers.insert((self.client.session, host_buffer), content);
            host_parts.push(HostPart { host_buffer, devices, strides: None });
        }
        let (result, workers) = (self.client.new_handles(1)[0], self.fabric.homes(spec.devices()));
        self.ask(Request::Upload(vec![Upload { result, spec, parts: host_parts }]));
        let op = self.server.controller.newest_op();
        self.expect(op, workers, Vec::new(), vec![(result, values)]);
    }

    fn reshard(&mut self, from: &Held) {
        let old = from.array.spec();
        let mut whole = vec![0; old.shape()[0]];
        for (n, shard) in from.shards.iter().enumerate() {
            whole[span(&old.region(n).unwrap())].copy_from_slice(self.server.model.value(shard));
        }
        let mesh = self.mesh();
        let how = match mesh.len() == from.shards.len() && self.fabric.rng.bool() {
            true => Regroup::Copy(Some(mesh.clone()), None),
            false => Regroup::Reshard(vec![self.random_spec(mesh.clone(), whole.len())]),
        };
        let newest = self.server.controller.newest_op();
        let handle = self.regroup(vec![from.handle], how, 1)[0];
        let op = self.server.controller.newest_op();
        if op == newest {
            return self.client.arrays.push((handle, from.shards.clone()));
        }
        let workers = self.fabric.homes(&[&old.devices()[..], &mesh].concat());
        let values = vec![(handle, cut(&whole, self.array(handle).spec()))];
        let record = self.record(Some(op), workers, from.shards.clone(), values);
        let wait = Request::Wait(vec![handle]);
        self.server.request(self.client.session, wait, Waiter::Record(record));
    }

    /// A task that reads storage has no inputs, and one that writes it has no outputs.
    fn feature(&mut self, held: &[Held], rerun: Rerun) {
        let (mesh, rng) = (self.mesh(), &mut self.fabric.rng.fork());
        let inputs = if rerun == Rerun::WhileStored { 0 } else { rng.usize(..3) };
        let outputs = if rerun == Rerun::UnlessFinished { 0 } else { rng.usize(..3) };
        let inputs: Vec<_> = (0..inputs).filter_map(|_| rng.choice(held)).collect();
        let body: RingTask = (rng.u64(..), self.fabric.homes(&mesh));
        let bodies = match rng.bool() {
            true => Bodies::Shared(mesh.clone(), encode(&body)),
            false => Bodies::Each(body.1.iter().map(|&w| (w, encode(&body))).collect()),
        };
        let output = Arc::new(spec(mesh.clone(), [2 * mesh.len(), self.fabric.width], mesh.len()));
        let arrays: Vec<_> = inputs.iter().map(|input| input.array.clone()).collect();
        let (mut plan, args) = Plan::new(&arrays);
        plan.results = plan.task(FeatureTask {
            rerun,
            feature: "ring".into(),
            label: "ring".into(),
            bodies,
            inputs: args,
            outputs: vec![output; outputs],
            lane: rng.bool().then(|| rng.u64(..2)),
        });
        plan.effect = match rerun {
            Rerun::UnlessFinished => Some(Effect::Save),
            Rerun::Never => Some(Effect::Colocated),
            Rerun::Always | Rerun::WhileStored => None,
        };
        let run = self.run_of(self.client.plugin, &inputs, plan.results.len());
        let (handles, id) = (run.results.clone(), self.server.next_id());
        let started = self.ask(Request::ExecutePlan(run, Ok((Box::new(plan), id))));
        let Response::Started { op: Some(op), .. } = started else { panic!("a task has no op") };
        let inputs: Vec<_> = inputs.iter().flat_map(|input| input.shards.clone()).collect();
        let (salt, ring) = body;
        let value = |index, device| {
            let sender = predecessor(&ring, self.fabric.home(device));
            let seen = inputs.iter().filter(|shard| self.fabric.home(shard.device) == sender);
            let digest = fabric::digest(salt, seen.map(|shard| self.server.model.value(shard)));
            fabric::result(digest, index, Some(device), 2)
        };
        let result = |(index, handle)| (handle, mesh.iter().map(|&d| value(index, d)).collect());
        let results = handles.into_iter().enumerate().map(result).collect();
        let record = self.record(Some(op), ring, inputs, results);
        self.server.model.records[record].traits.rerun = Some(rerun);
        self.server.waiters.insert(id, Waiter::Plan(record));
    }

    fn disassemble(&mut self, whole: &Held) {
        for (handle, &shard) in self.singles(whole).into_iter().zip(&whole.shards) {
            if self.fabric.rng.u8(..3) > 0 {
                self.client.arrays.push((handle, vec![shard]));
            } else {
                self.ask(Request::Destruct(vec![handle]));
            }
        }
        if self.fabric.rng.bool() {
            self.delete(whole.handle);
        }
    }

    fn assemble(&mut self, like: &Held, held: &[Held]) {
        let Some((spec, picks)) = self.mix(like, held) else { return };
        let singles: Vec<_> = picks.iter().map(|pick| self.singles(&held[pick.0])).collect();
        let inputs = singles.iter().zip(&picks).map(|(singles, pick)| singles[pick.1]).collect();
        let how = Regroup::Assemble(spec.shape().clone(), spec.sharding().clone());
        let handle = self.regroup(inputs, how, 1)[0];
        self.ask(Request::Destruct(singles.concat()));
        let shards = picks.iter().map(|&(input, n)| held[input].shards[n]).collect();
        self.client.arrays.push((handle, shards));
    }

    fn remap(&mut self, like: &Held, held: &[Held]) {
        let Some((spec, picks)) = self.mix(like, held) else { return };
        let how = Regroup::Remap(vec![(spec, picks.iter().map(|pick| pick.0).collect())]);
        let handle = self.regroup(held.iter().map(|held| held.handle).collect(), how, 1)[0];
        let shards = picks.iter().map(|&(input, n)| held[input].shards[n]).collect();
        self.client.arrays.push((handle, shards));
    }

    /// An array on a mesh, made of shards of any arrays: its type, and each shard's array and index.
    fn mix(&mut self, like: &Held, held: &[Held]) -> Option<(ArraySpec, Vec<(usize, usize)>)> {
        let (mesh, model) = (self.mesh(), &self.server.model);
        let len = Some(model.value(&like.shards[0]).len()).filter(|&len| len <= LONGEST)?;
        let (mut devices, mut picks) = (Vec::new(), Vec::new());
        for &device in mesh.iter() {
            let fits = |shard: &ShardRef| shard.device == device && model.value(shard).len() == len;
            let find =
                |(input, held): (usize, &Held)| Some((input, held.shards.iter().position(fits)?));
            let found: Vec<_> = held.iter().enumerate().filter_map(find).collect();
            if let Some(pick) = self.fabric.rng.choice(found) {
                devices.push(device);
                picks.push(pick);
            }
        }
        let shape = [len * picks.len(), self.fabric.width];
        Some((spec(DeviceList::new(devices).ok()?, shape, picks.len()), picks))
    }

    fn download(&mut self, whole: &Held, shard: usize) {
        let singles = self.singles(whole);
        let download = Request::Download { array: singles[shard], shard: None, strides: None };
        let Response::Downloading { op, .. } = self.ask(download) else { panic!("no download") };
        let shard = whole.shards[shard];
        let workers = vec![self.fabric.home(shard.device)];
        let record = self.record(Some(op), workers, vec![shard], Vec::new());
        self.server.request(self.client.session, Request::WaitForOp(op), Waiter::Download(record));
        self.ask(Request::Destruct(singles));
    }

    fn wait(&mut self, held: &[Held]) {
        let some: Vec<_> = held.iter().filter(|_| self.fabric.rng.u8(..4) == 0).collect();
        let inputs = some.iter().flat_map(|held| held.shards.clone()).collect();
        let record = self.record(None, Vec::new(), inputs, Vec::new());
        let wait = Request::Wait(some.iter().map(|held| held.handle).collect());
        self.server.request(self.client.session, wait, Waiter::Record(record));
        self.client.waits_for = Some(record);
    }

    fn delete(&mut self, handle: Handle) {
        self.client.arrays.retain(|array| array.0 != handle);
        self.client.deleted.push(handle);
        if self.fabric.rng.bool() {
            self.ask(Request::Delete(vec![handle]));
            assert_eq!(self.ask(Request::IsDeleted(handle)), Response::Deleted(true));
        } else {
            let deleted = std::mem::take(&mut self.client.deleted);
            self.ask(Request::Destruct(deleted));
            let unknown = self.server.request_now(self.client.session, Request::IsDeleted(handle));
            assert!(unknown.is_err());
        }
    }

    /// A handle for each shard of an array.
    fn singles(&mut self, whole: &Held) -> Vec<Handle> {
        self.regroup(vec![whole.handle], Regroup::Disassemble, whole.shards.len())
    }

    fn regroup(&mut self, inputs: Vec<Handle>, how: Regroup, results: usize) -> Vec<Handle> {
        let results = self.client.new_handles(results);
        self.ask(Request::Regroup { inputs, results: results.clone(), donate: false, how });
        results
    }

    fn mesh(&mut self) -> DeviceList {
        self.fabric.rng.choice(self.meshes).unwrap().clone()
    }

    fn random_spec(&mut self, devices: DeviceList, len: usize) -> ArraySpec {
        let divides = |tiles: &usize| len % tiles + devices.len() % tiles == 0;
        let tiles = self.fabric.rng.choice((1..=len).filter(divides).collect::<Vec<_>>()).unwrap();
        spec(devices, [len, self.fabric.width], tiles)
    }
}

pub fn spec(devices: DeviceList, shape: [usize; 2], tiles: usize) -> ArraySpec {
    let assignment: Vec<u32> = (0..devices.len() as u32).collect();
    let tiling = Tiling::grid(Shape::new(vec![tiles, 1]).unwrap(), &assignment).unwrap();
    let sharding = Sharding { devices, memory: MemoryKind::Device, tiling };
    ArraySpec::new(DType::U64, Shape::new(shape.to_vec()).unwrap(), sharding).unwrap()
}

fn cut(whole: &[u64], spec: &ArraySpec) -> Vec<Value> {
    (0..spec.devices().len()).map(|n| whole[span(&spec.region(n).unwrap())].to_vec()).collect()
}
