//! One worker compiles each XLA program, and all run the code that it made.

mod cache;
mod disk;
#[cfg(test)]
mod tests;

use std::collections::hash_map::Entry;
use std::sync::Arc;

use byway_array::{ArraySpec, DeviceList};
use byway_ifrt::{ExecutableInfo, result_spec};
use byway_protocol::{
    Callbacks, Compiled, Inspection, Program, ProgramCounts, Result, Signature, VERSION, WorkerId,
    WorkerRequest, XlaSource, decode, encode,
};
use rustc_hash::FxHashMap;

use self::cache::{Cache, Digest};
use crate::driver::Driver;

#[derive(Clone)]
pub struct Compiler {
    driver: Driver,
    cache: Arc<Cache>,
}

/// What the client is told of a program, what the workers load, and the types of its results.
type Made = (ExecutableInfo, Arc<Program>, Arc<[Arc<ArraySpec>]>);

impl Compiler {
    pub fn new(driver: Driver) -> Self {
        Self { cache: Arc::new(Cache::new(driver.options().cache_dir.clone())), driver }
    }

    pub fn counts(&self) -> ProgramCounts {
        self.cache.counts()
    }

    pub async fn compile(&self, source: XlaSource, callbacks: Option<Callbacks>) -> Result<Made> {
        let span = byway_spans::scope(byway_spans::Track::Compile, || "compile".into());
        let compile = || self.find_or_compile(source.clone());
        let (source, compiled) = self.driver.despite_losses(compile).await?;
        span.rename(|| format!("compile {}", compiled.signature.name));
        let (mut signature, devices) = (compiled.signature.clone(), source.devices.clone());
        share_shapes(&mut signature);
        let results = result_specs(&compiled, &devices)?;
        let (name, donated) = (signature.name.clone(), signature.donated.clone());
        let program = Program { source, binary: compiled.binary.clone(), signature, callbacks };
        let info = ExecutableInfo { name, devices, compiled: Some(compiled), donated };
        Ok((info, Arc::new(program), results))
    }

    pub async fn inspect(&self, program: Arc<Program>) -> Result<Inspection> {
        let ask = || async {
            let worker = self.choose(&program.source.devices)?;
            self.driver.ask(worker, WorkerRequest::Inspect(program.clone())).await
        };
        decode(&self.driver.despite_losses(ask).await?)
    }

    async fn find_or_compile(&self, mut source: XlaSource) -> Result<(XlaSource, Arc<Compiled>)> {
        let worker = self.choose(&source.devices)?;
        source.digest = self.digest(worker, &source);
        let request = || WorkerRequest::Compile(Box::new(source.clone()));
        let compile = async { self.driver.ask(worker, request()).await };
        let compiled = self.cache.find_or(source.digest, compile).await?;
        Ok((source, compiled))
    }

    /// The least busy worker of these devices. If all are down any other will do, since a probe of
    /// a lost slice must compile and fail only when it runs.
    fn choose(&self, devices: &DeviceList) -> Result<WorkerId> {
        self.driver.update(|core| {
            let own = core.workers_of(devices)?;
            let cost = |worker: &WorkerId| {
                let open = core.links.find(*worker).map(|(_, link)| link.open_requests());
                (own.binary_search(worker).is_err(), open)
            };
            Ok(core.controller().up_workers().min_by_key(cost).unwrap_or(own[0]))
        })
    }

    /// Covers the program, and all that could change the code which this worker makes of it.
    fn digest(&self, worker: WorkerId, source: &XlaSource) -> Digest {
        let setting = self.driver.read(|core| {
            let (slot, topology) =
                (&core.controller().slots()[worker.index()], core.controller().topology());
            let engine = slot.registration.as_ref().map(|registration| &registration.engine);
            encode(&(VERSION, engine, &slot.info, topology, &source.devices, source.replicas))
        });
        let mut hasher = blake3::Hasher::new();
        for part in [&setting, &source.options, &source.module] {
            hasher.update(&part.len().to_le_bytes()).update(part);
        }
        hasher.finalize().into()
    }
}

/// Has equal shapes share their memory, since each launch compares those of all its arguments.
fn share_shapes(signature: &mut Signature) {
    let mut known = FxHashMap::default();
    for port in signature.parameters.iter_mut().chain(&mut signature.results) {
        let shape = &mut port.spec.shape;
        *shape = known.entry(shape.clone()).or_insert_with(|| shape.clone()).clone();
    }
}

/// Works out each type once, since that takes time and memory for each device.
fn result_specs(compiled: &Compiled, devices: &DeviceList) -> Result<Arc<[Arc<ArraySpec>]>> {
    let (mut known, mut all) = (FxHashMap::<_, Arc<ArraySpec>>::default(), Vec::new());
    for (n, result) in compiled.signature.results.iter().enumerate() {
        let sharding = compiled.result_shardings.as_ref().and_then(|all| all.get(n));
        let spec = match known.entry((&result.spec, sharding)) {
            Entry::Occupied(old) => old.into_mut(),
            Entry::Vacant(new) => new.insert(result_spec(&result.spec, sharding, devices)?.into()),
        };
        all.push(spec.clone());
    }
    Ok(all.into())
}
