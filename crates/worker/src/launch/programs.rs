//! The programs that the controller has sent, each loaded when an engine first runs it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use byway_array::DeviceId;
use byway_protocol::{Compiled, LaunchTimes, Program, ProgramId, Result, ShardLayout, XlaSource};
use byway_spans::Track;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::code::Arrival;
use crate::buffers::budget::MemoryBudget;
use crate::buffers::buffer::Resident;
use crate::{Engine, EngineObject};

/// A program that was compiled here is usually launched next, so the newest few stay loaded.
const RECENT: usize = 16;

#[derive(Default)]
pub struct Programs {
    known: Mutex<FxHashMap<ProgramId, Arc<LoadedProgram>>>,
    recent: Mutex<VecDeque<([u8; 32], Resident)>>,
}

pub struct LoadedProgram {
    /// It lacks its code if that is sent apart from it.
    pub program: Arc<Program>,
    pub code: Arrival,
    /// Its devices on this worker.
    pub devices: Arc<[DeviceId]>,
    pub results: Vec<Arc<ShardLayout>>,
    /// What a launch adds to the worker's memory if all donations succeed.
    pub growth: u64,
    loaded: Mutex<Option<Resident>>,
    /// Its launches since they were last reported, and their time.
    launches: Mutex<(u64, Duration)>,
}

impl LoadedProgram {
    pub fn count_launch(&self, time: Duration) {
        let mut launches = self.launches.lock();
        *launches = (launches.0 + 1, launches.1 + time);
    }
}

impl Programs {
    pub fn add(
        &self,
        id: ProgramId,
        program: Arc<Program>,
        code: Arrival,
        devices: Arc<[DeviceId]>,
        budget: &MemoryBudget,
    ) {
        let signature = &program.signature;
        let size = |port: &ShardLayout| budget.cost(&port.spec);
        let made =
            signature.results.iter().map(size).fold(signature.scratch_bytes, u64::saturating_add);
        let donated =
            signature.donated.iter().filter_map(|&n| signature.parameters.get(n as usize));
        let growth =
            made.saturating_sub(donated.map(size).sum()).saturating_mul(devices.len() as u64);
        let results = signature.results.iter().cloned().map(Arc::new).collect();
        let (loaded, launches) = Default::default();
        let known = LoadedProgram { program, code, devices, results, growth, loaded, launches };
        self.known.lock().insert(id, Arc::new(known));
    }

    pub fn remove(&self, id: ProgramId) {
        self.known.lock().remove(&id).inspect(|known| known.code.abandon());
    }

    pub fn find(&self, id: ProgramId) -> Option<Arc<LoadedProgram>> {
        self.known.lock().get(&id).cloned()
    }

    /// The launches that have succeeded since the last call.
    pub fn take_times(&self) -> Vec<LaunchTimes> {
        let take = |(&program, known): (&ProgramId, &Arc<LoadedProgram>)| {
            let (launches, time) = std::mem::take(&mut *known.launches.lock());
            let micros = time.as_micros() as u64;
            (launches > 0).then_some(LaunchTimes { program, launches, micros })
        };
        self.known.lock().iter().filter_map(take).collect()
    }

    /// Blocks.
    pub fn compile(&self, engine: Arc<dyn Engine>, source: &XlaSource) -> Result<Compiled> {
        let span = byway_spans::scope(Track::Compile, || "compile".into());
        let (compiled, array) = engine.compile(source)?;
        span.rename(|| format!("compile {}", compiled.signature.name));
        let mut recent = self.recent.lock();
        recent.push_front((source.digest, Resident { engine, array }));
        recent.truncate(RECENT);
        Ok(compiled)
    }

    /// The program as this engine runs it. Blocks.
    pub fn load(
        &self,
        engine: &Arc<dyn Engine>,
        known: &LoadedProgram,
        whole: &Program,
    ) -> Result<EngineObject> {
        let loaded = known.loaded.lock().clone().filter(|held| Arc::ptr_eq(&held.engine, engine));
        if let Some(loaded) = loaded {
            return Ok(loaded.array);
        }
        let handle = self.load_anew(engine, whole)?;
        *known.loaded.lock() = Some(Resident { engine: engine.clone(), array: handle.clone() });
        Ok(handle)
    }

    /// Blocks.
    pub fn load_anew(&self, engine: &Arc<dyn Engine>, program: &Program) -> Result<EngineObject> {
        let _span =
            byway_spans::scope(Track::Compile, || format!("load {}", program.signature.name));
        let fits = |(digest, held): &&([u8; 32], Resident)| {
            *digest == program.source.digest && Arc::ptr_eq(&held.engine, engine)
        };
        let recent = self.recent.lock().iter().find(fits).map(|(_, held)| held.array.clone());
        recent.filter(|_| program.callbacks.is_none()).map_or_else(|| engine.load(program), Ok)
    }

    /// Lets go of the engines that have loaded anything.
    pub fn evacuate(&self) {
        self.recent.lock().clear();
        self.known.lock().values().for_each(|known| *known.loaded.lock() = None);
    }
}
