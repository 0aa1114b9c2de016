//! A session that makes random requests, and tells the model what each must yield.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use byway_array::{ArraySpec, DType, DeviceId, DeviceList, MemoryKind, Shape, Sharding, Tiling};
use byway_controller::{Array, Bodies, Controller, FeatureTask, WaitId};
use byway_ifrt::{Handle, Regroup};
use byway_link::{
    OpId, Part, Port, Program, ProgramId, SessionId, ShardRef, Shards, Signature, Source, WorkerId,
    encode,
};
use rustc_hash::FxHashMap;

use crate::fabric::{self, Fabric, Value};
use crate::launcher::salt;
use crate::model::Model;
use crate::tasks::{Script, predecessor, span};

/// Assembling stops at shards of this length, or arrays would grow without end.
const LONGEST: usize = 12;

pub struct Client {
    pub session: SessionId,
    /// The requests that it has yet to make.
    pub budget: usize,
    pub is_open: bool,
    pub waits_for_room: bool,
    /// The record whose end it waits for before it goes on.
    pub waits_for: Option<usize>,
    /// Its arrays, with the shards that each must name.
    pub arrays: Vec<(Handle, Vec<ShardRef>)>,
    deleted: Vec<Handle>,
    programs: Vec<(ProgramId, Arc<Program>)>,
    last_handle: u64,
    /// The controller's mark of its last interrupt.
    mark: OpId,
}

/// What the server keeps around the controller.
pub struct Server {
    pub controller: Controller,
    pub model: Model,
    /// The record that each wait ends.
    pub waits: FxHashMap<WaitId, usize>,
    /// The parts of each upload that have not been sent, with their numbers and workers.
    pub uploads: BTreeMap<OpId, Vec<(u32, Vec<WorkerId>, Value)>>,
}

/// One request in the making.
pub struct Turn<'a> {
    pub client: &'a mut Client,
    pub server: &'a mut Server,
    pub fabric: &'a mut Fabric,
    /// The device lists that the sessions like to use, so that their launches meet.
    pub meshes: &'a [DeviceList],
}

#[derive(Clone)]
struct Held {
    handle: Handle,
    array: Array,
    shards: Vec<ShardRef>,
}

impl Client {
    pub fn new(session: SessionId, budget: usize) -> Self {
        Self {
            session,
            budget,
            is_open: true,
            waits_for_room: false,
            waits_for: None,
            arrays: Vec::new(),
            deleted: Vec::new(),
            programs: Vec::new(),
            last_handle: 0,
            mark: OpId(0),
        }
    }
}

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
            60..66 => self.feature(&held),
            66..71 => self.disassemble(one),
            71..75 => self.assemble(one, &held),
            75..79 => self.remap(one, &held),
            79..83 => self.download(one, 0),
            83..86 => self.wait(&held),
            86..98 => self.delete(one.handle),
            _ => {
                let unused = self.client.programs.pop();
                unused.into_iter().for_each(|(id, _)| self.server.controller.release_program(id));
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

    /// Ctrl-C. What the workers have been sent is spared, unless it has outlived one already.
    pub fn interrupt(&mut self) {
        let Server { controller, model, .. } = self.server;
        let Client { session, mark, .. } = *self.client;
        for record in model.records.iter_mut().filter(|r| r.session == session) {
            let is_spared = record.is_sent && record.op.is_some_and(|op| op > mark);
            record.is_interrupted |= record.outcome.is_none() && !is_spared;
        }
        controller.interrupt(session, mark, &fabric::interrupted());
        self.client.mark = controller.mark();
    }

    pub fn close(&mut self) {
        let Server { controller, model, .. } = self.server;
        let session = self.client.session;
        let unfinished = model.records.iter_mut().filter(|record| record.outcome.is_none());
        unfinished.filter(|r| r.session == session).for_each(|record| record.is_orphan = true);
        controller.close_session(session);
        self.client.programs.drain(..).for_each(|(id, _)| controller.release_program(id));
        self.client.arrays.clear();
        self.client.is_open = false;
    }

    fn upload(&mut self, devices: DeviceList) {
        let spec = self.random_spec(devices, LONGEST);
        let whole: Value = (0..LONGEST).map(|_| self.fabric.rng.u64(..)).collect();
        let values = cut(&whole, &spec);
        let mut parts = BTreeMap::<&Value, Vec<DeviceId>>::new();
        for (value, &device) in values.iter().zip(spec.devices().iter()) {
            parts.entry(value).or_default().push(device);
        }
        let feed = |((value, devices), n): ((&&Value, &Vec<_>), u32)| {
            (n, self.fabric.homes(devices), value.to_vec())
        };
        let feeds = parts.iter().zip(0..).map(feed).collect();
        let parts = parts.into_values().map(|devices| Part { devices, strides: None }).collect();
        let (op, array) = self.server.controller.upload(self.client.session, spec, parts).unwrap();
        self.server.uploads.insert(op, feeds);
        let workers = self.fabric.homes(array.spec().devices());
        self.expect(Some(op), workers, Vec::new(), vec![(array, values)]);
    }

    fn launch(&mut self, first: &Held, held: &[Held], is_collective: bool) {
        let devices = first.array.spec().devices();
        let beside: Vec<_> = held.iter().filter(|h| h.array.spec().devices() == devices).collect();
        let mut args = vec![first];
        for _ in 0..self.fabric.rng.usize(..3) {
            args.extend(self.fabric.rng.choice(&beside));
        }
        let (id, program) = self.program(&args, is_collective && devices.len() > 1);
        let arrays = args.iter().map(|arg| arg.array.clone()).collect();
        let (op, arrays) =
            self.server.controller.launch(self.client.session, 0, id, arrays).unwrap();
        let model = &self.server.model;
        let digest = |n: usize| {
            fabric::digest(salt(&program), args.iter().map(|a| model.value(&a.shards[n])))
        };
        let mut digests: Vec<u64> = (0..devices.len()).map(digest).collect();
        let signature = &program.signature;
        if signature.collective {
            digests = vec![digests.iter().copied().fold(0, u64::wrapping_add); devices.len()];
        }
        let result = |(index, array): (usize, Array)| {
            let len = signature.results[index].spec.shape[0];
            let value = |(&digest, &device)| {
                let device = (index > 0 || !signature.collective).then_some(device);
                fabric::result(digest, index, device, len)
            };
            (array, digests.iter().zip(devices.iter()).map(value).collect())
        };
        let results = arrays.into_iter().enumerate().map(result).collect();
        let inputs = args.iter().flat_map(|arg| arg.shards.clone()).collect();
        self.expect(Some(op), self.fabric.homes(devices), inputs, results);
        for &donated in &signature.donated {
            if self.fabric.rng.u8(..4) > 0 {
                self.delete(args[donated as usize].handle);
            }
        }
    }

    /// A program that takes these arguments, and often one that has run before.
    fn program(&mut self, args: &[&Held], collective: bool) -> (ProgramId, Arc<Program>) {
        let devices = args[0].array.spec().devices().clone();
        let port = |spec: &ArraySpec| Port { spec: spec.shard_spec().unwrap(), layout: None };
        let parameters: Vec<_> = args.iter().map(|arg| port(arg.array.spec())).collect();
        let known = self.client.programs.iter().find(|(_, known)| {
            let Signature { parameters: theirs, collective: waits, .. } = &known.signature;
            known.source.devices == devices && *theirs == parameters && *waits == collective
        });
        if let Some(known) = known {
            return known.clone();
        }
        let rng = &mut self.fabric.rng;
        let result = |index| {
            let tiles = if collective && index == 0 { 1 } else { devices.len() };
            Arc::new(spec(devices.clone(), 2 * tiles, tiles))
        };
        let results: Vec<_> = (0..rng.usize(..=2)).map(result).collect();
        let signature = Signature {
            name: rng.u64(..).to_string(),
            results: results.iter().map(|spec| port(spec)).collect(),
            donated: (0..args.len() as u32).filter(|_| rng.u8(..3) == 0).collect(),
            parameters,
            collective,
            scratch_bytes: 0,
        };
        let (module, options) = (Bytes::new(), Bytes::new());
        let source = Source { digest: [0; 32], module, options, devices, replicas: 1 };
        let program = Arc::new(Program { source, binary: None, signature, callbacks: None });
        let id = self.server.controller.load_program(program.clone(), results.into()).unwrap();
        self.client.programs.push((id, program.clone()));
        (id, program)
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
        let array = self.regroup(&[from], how).remove(0);
        match array.shards() {
            Shards::Whole(buffer) if !self.server.model.knows(*buffer) => {
                let workers = self.fabric.homes(&[&old.devices()[..], &mesh].concat());
                let values = cut(&whole, array.spec());
                self.expect(None, workers, from.shards.clone(), vec![(array, values)]);
            }
            _ => self.bind(array, from.shards.clone()),
        }
    }

    fn feature(&mut self, held: &[Held]) {
        let (mesh, rng) = (self.mesh(), &mut self.fabric.rng.fork());
        let inputs: Vec<_> = (0..rng.usize(..3)).filter_map(|_| rng.choice(held)).collect();
        let script: Script = (rng.u64(..), self.fabric.homes(&mesh));
        let bodies = match rng.bool() {
            true => Bodies::Shared(mesh.clone(), encode(&script)),
            false => Bodies::Each(script.1.iter().map(|&w| (w, encode(&script))).collect()),
        };
        let output = Arc::new(spec(mesh.clone(), 2 * mesh.len(), mesh.len()));
        let task = FeatureTask {
            feature: "ring".into(),
            label: "ring".into(),
            bodies,
            inputs: inputs.iter().map(|input| input.array.clone()).collect(),
            outputs: vec![output; rng.usize(..3)],
            lane: rng.bool().then(|| rng.u64(..2)),
        };
        let (op, arrays) = self.server.controller.run_feature(self.client.session, task).unwrap();
        let inputs: Vec<_> = inputs.iter().flat_map(|input| input.shards.clone()).collect();
        let (salt, ring) = script;
        let value = |index, device| {
            let sender = predecessor(&ring, self.fabric.home(device));
            let seen = inputs.iter().filter(|shard| self.fabric.home(shard.device) == sender);
            let digest = fabric::digest(salt, seen.map(|shard| self.server.model.value(shard)));
            fabric::result(digest, index, Some(device), 2)
        };
        let result = |(index, array)| (array, mesh.iter().map(|&d| value(index, d)).collect());
        let results = arrays.into_iter().enumerate().map(result).collect();
        self.expect(Some(op), ring, inputs, results);
    }

    fn disassemble(&mut self, whole: &Held) {
        for (array, shard) in self.regroup(&[whole], Regroup::Disassemble).iter().zip(&whole.shards)
        {
            if self.fabric.rng.u8(..3) > 0 {
                self.bind(array.clone(), vec![*shard]);
            }
        }
        if self.fabric.rng.bool() {
            self.delete(whole.handle);
        }
    }

    fn assemble(&mut self, like: &Held, held: &[Held]) {
        let Some((spec, picks)) = self.mix(like, held) else { return };
        let mut single = |&(input, shard): &(usize, usize)| {
            self.regroup(&[&held[input]], Regroup::Disassemble).remove(shard)
        };
        let singles: Vec<_> = picks.iter().map(&mut single).collect();
        let how = Regroup::Assemble(spec.shape().clone(), spec.sharding().clone());
        let mut arrays =
            self.server.controller.regroup(self.client.session, &singles, how).unwrap();
        self.bind(
            arrays.remove(0),
            picks.iter().map(|&(input, n)| held[input].shards[n]).collect(),
        );
    }

    fn remap(&mut self, like: &Held, held: &[Held]) {
        let Some((spec, picks)) = self.mix(like, held) else { return };
        let how = Regroup::Remap(vec![(spec, picks.iter().map(|pick| pick.0).collect())]);
        let array = self.regroup(&held.iter().collect::<Vec<_>>(), how).remove(0);
        self.bind(array, picks.iter().map(|&(input, n)| held[input].shards[n]).collect());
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
        Some((spec(DeviceList::new(devices).ok()?, len * picks.len(), picks.len()), picks))
    }

    fn download(&mut self, whole: &Held, shard: usize) {
        let single = self.regroup(&[whole], Regroup::Disassemble).remove(shard);
        let op = self.server.controller.download(self.client.session, &single, None).unwrap();
        let shard = whole.shards[shard];
        self.expect(Some(op), vec![self.fabric.home(shard.device)], vec![shard], Vec::new());
    }

    fn wait(&mut self, held: &[Held]) {
        let some: Vec<_> = held.iter().filter(|_| self.fabric.rng.u8(..4) == 0).collect();
        let arrays: Vec<_> = some.iter().map(|held| held.array.clone()).collect();
        let inputs = some.iter().flat_map(|held| held.shards.clone()).collect();
        let Server { controller, model, waits, .. } = self.server;
        let record = model.expect((self.client.session, None), Vec::new(), inputs, Vec::new());
        waits.insert(controller.wait_for_arrays(&arrays), record);
        self.client.waits_for = Some(record);
    }

    fn delete(&mut self, handle: Handle) {
        let (controller, session) = (&mut self.server.controller, self.client.session);
        if self.client.arrays.extract_if(.., |array| array.0 == handle).next().is_none() {
            return;
        }
        self.client.deleted.push(handle);
        if self.fabric.rng.bool() {
            controller.delete(session, [handle]);
            assert_eq!(controller.is_deleted(session, handle), Ok(true));
        } else {
            controller.destruct(session, &std::mem::take(&mut self.client.deleted));
            assert!(controller.is_deleted(session, handle).is_err());
        }
    }

    /// Records an op that has been submitted, waits for it, and binds its results.
    fn expect(
        &mut self,
        op: Option<OpId>,
        workers: Vec<WorkerId>,
        inputs: Vec<ShardRef>,
        results: Vec<(Array, Vec<Value>)>,
    ) {
        let wait = match op {
            Some(op) => self.server.controller.wait_for_ops(&[op]),
            None => self.server.controller.wait_for_arrays(&[results[0].0.clone()]),
        };
        let mut outputs = Vec::new();
        for (array, values) in results {
            let &Shards::Whole(buffer) = array.shards() else { panic!("a result is a buffer") };
            let shard = |&device| ShardRef { buffer, device };
            let shards: Vec<_> = array.spec().devices().iter().map(shard).collect();
            outputs.extend(shards.iter().copied().zip(values));
            self.bind(array, shards);
        }
        let record = self.server.model.expect((self.client.session, op), workers, inputs, outputs);
        self.server.waits.insert(wait, record);
    }

    fn bind(&mut self, array: Array, shards: Vec<ShardRef>) {
        self.client.last_handle += 1;
        let handle = Handle(self.client.last_handle);
        self.server.controller.bind(self.client.session, &[handle], Ok(vec![array])).unwrap();
        self.client.arrays.push((handle, shards));
    }

    fn regroup(&mut self, inputs: &[&Held], how: Regroup) -> Vec<Array> {
        let inputs: Vec<_> = inputs.iter().map(|input| input.array.clone()).collect();
        self.server.controller.regroup(self.client.session, &inputs, how).unwrap()
    }

    fn held(&self) -> Vec<Held> {
        let handles: Vec<_> = self.client.arrays.iter().map(|array| array.0).collect();
        let arrays = self.server.controller.arrays(self.client.session, &handles).unwrap();
        let held = self.client.arrays.iter().cloned().zip(arrays);
        held.map(|((handle, shards), array)| Held { handle, array, shards }).collect()
    }

    fn mesh(&mut self) -> DeviceList {
        self.fabric.rng.choice(self.meshes).unwrap().clone()
    }

    fn random_spec(&mut self, devices: DeviceList, len: usize) -> ArraySpec {
        let divides = |tiles: &usize| len % tiles + devices.len() % tiles == 0;
        let tiles = self.fabric.rng.choice((1..=len).filter(divides).collect::<Vec<_>>()).unwrap();
        spec(devices, len, tiles)
    }
}

fn spec(devices: DeviceList, len: usize, tiles: usize) -> ArraySpec {
    let assignment: Vec<u32> = (0..devices.len() as u32).collect();
    let tiling = Tiling::grid(Shape::new(vec![tiles]).unwrap(), &assignment).unwrap();
    let sharding = Sharding { devices, memory: MemoryKind::Device, tiling };
    ArraySpec::new(DType::U64, Shape::new(vec![len]).unwrap(), sharding).unwrap()
}

fn cut(whole: &[u64], spec: &ArraySpec) -> Vec<Value> {
    (0..spec.devices().len()).map(|n| whole[span(&spec.region(n).unwrap())].to_vec()).collect()
}
