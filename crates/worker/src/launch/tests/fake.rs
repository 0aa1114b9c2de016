//! An engine whose launches go only as far as a test lets them.
//!
//! Nothing here panics on a wrong call, since a panic on the launch thread ends the process.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, mpsc};

use bytes::Bytes;
use byway_array::{DeviceId, ShardSpec};
use byway_protocol::{
    Compiled, DeviceInfo, Error, Inspection, Program, Result, ShardLayout, Topology, XlaSource,
};
use parking_lot::{Mutex, RwLock};

use crate::{Engine, EngineObject, NewShard, Platform, Setup, Started};

/// The size of every shard. All its bytes are equal, and are called its value.
pub const SHARD_BYTES: usize = 4;

/// The name of a program that no engine can load.
pub const UNLOADABLE: &str = "unloadable";

/// What a platform's engines are like.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Cpu,
    /// As on the CPU, but one lasts through all epochs.
    Kept,
    /// It is kept, has memory of its own, and queues its work.
    Gpu,
}

pub struct FakePlatform {
    kind: Kind,
    /// No import or copy ends while this is locked for writing.
    pub link: Arc<RwLock<()>>,
    engines: AtomicU32,
    runs: mpsc::Sender<Arc<Run>>,
    calls: Arc<Mutex<Vec<Call>>>,
    /// The folder in `/proc` of each thread that it has hosted.
    threads: Mutex<Vec<PathBuf>>,
}

/// Engines are numbered from 0 in the order of their starts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Call {
    Load { engine: u32 },
    Abort { engine: u32, launch_id: i32 },
    Renew,
    Import,
    Export,
    Copy,
    Offload,
    CollectGarbage,
}

/// A call of [`Engine::launch`], which does not return until the test has said how.
/// Each shard of its result has the launch id as its value.
pub struct Run {
    pub engine: u32,
    pub launch_id: i32,
    /// Where each argument came from, and the values of its shards.
    pub args: Vec<(Origin, Vec<u8>)>,
    /// Whether it runs on after the call.
    accepted: OnceLock<Result<bool>>,
    ended: OnceLock<Result<()>>,
    device_failure: OnceLock<Error>,
}

/// The method of the engine that made an array.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    Import,
    ImportWritable { is_unread: bool },
    Assemble,
    Duplicate,
    Copy,
    Launch,
}

struct FakeEngine {
    number: u32,
    kind: Kind,
    link: Arc<RwLock<()>>,
    runs: mpsc::Sender<Arc<Run>>,
    calls: Arc<Mutex<Vec<Call>>>,
}

struct Array {
    origin: Origin,
    values: Vec<u8>,
}

impl FakePlatform {
    pub fn new(kind: Kind, runs: mpsc::Sender<Arc<Run>>) -> Self {
        let (link, engines, calls, threads) = Default::default();
        Self { kind, link, engines, runs, calls, threads }
    }

    pub fn count(&self, call: Call) -> usize {
        self.calls.lock().iter().filter(|&&made| made == call).count()
    }

    /// How many threads it has hosted. One that has been spawned counts only once it runs.
    pub fn threads(&self) -> usize {
        self.threads.lock().len()
    }

    /// Whether the kernel has each of its threads as asleep or gone. One that was woken is neither.
    pub fn is_blocked(&self) -> bool {
        let threads = self.threads.lock().clone();
        let stat = |thread: &PathBuf| std::fs::read_to_string(thread.join("stat")).ok();
        threads.iter().filter_map(stat).all(|stat| stat.contains(") S "))
    }
}

impl Run {
    /// Lets the call return while the program runs on.
    pub fn accept(self: Arc<Self>) -> Arc<Self> {
        self.accepted.set(Ok(true)).unwrap();
        self
    }

    /// Ends the program, within the call unless it was accepted.
    pub fn end(&self, outcome: Result<()>) {
        self.accepted.get_or_init(|| outcome.clone().map(|()| false));
        self.ended.set(outcome).unwrap();
    }

    /// Fails one device of an accepted program, and leaves the others waiting.
    pub fn fail_one_device(&self, error: Error) {
        self.device_failure.set(error).unwrap();
    }
}

impl Platform for FakePlatform {
    fn name(&self) -> String {
        "fake".into()
    }

    fn device_count(&self) -> u32 {
        2
    }

    fn keeps_engine(&self) -> bool {
        self.kind != Kind::Cpu
    }

    fn preset(&self, _: &str, _: &Topology) -> Option<Bytes> {
        None
    }

    fn start(&self, _: &Setup) -> Result<Arc<dyn Engine>> {
        let number = self.engines.fetch_add(1, SeqCst);
        Ok(Arc::new(FakeEngine {
            number,
            kind: self.kind,
            link: self.link.clone(),
            runs: self.runs.clone(),
            calls: self.calls.clone(),
        }))
    }

    fn host_thread(&self, body: Box<dyn FnOnce() + Send>) {
        let own = std::fs::canonicalize("/proc/thread-self").expect("Linux has it");
        self.threads.lock().push(own);
        body();
    }

    fn collect_garbage(&self) {
        self.calls.lock().push(Call::CollectGarbage);
    }
}

impl Engine for FakeEngine {
    fn info(&self) -> Result<DeviceInfo> {
        Ok(DeviceInfo::default())
    }

    fn own_memory(&self) -> Option<u64> {
        self.queues().then_some(u64::MAX)
    }

    fn queues(&self) -> bool {
        self.kind == Kind::Gpu
    }

    fn compile(&self, _: &XlaSource) -> Result<(Compiled, EngineObject)> {
        Err(Error::invalid("the fake engine does not compile"))
    }

    fn load(&self, program: &Program) -> Result<EngineObject> {
        self.calls.lock().push(Call::Load { engine: self.number });
        match program.signature.name == UNLOADABLE {
            true => Err(Error::invalid("bad code")),
            false => Ok(self.wrap(program.source.devices.len())),
        }
    }

    fn inspect(&self, _: &EngineObject) -> Result<Inspection> {
        Err(Error::invalid("the fake engine does not inspect"))
    }

    fn import(&self, _: &ShardLayout, shards: &[(DeviceId, Bytes)]) -> Result<EngineObject> {
        self.calls.lock().push(Call::Import);
        Ok(self.array(Origin::Import, shards.iter().map(|shard| shard.1[0]).collect()))
    }

    fn import_writable(
        &self,
        _: &ShardLayout,
        shards: &[(DeviceId, Bytes)],
        is_unread: Option<&dyn Fn() -> bool>,
    ) -> Result<EngineObject> {
        let origin = Origin::ImportWritable { is_unread: is_unread.is_some_and(|ask| ask()) };
        Ok(self.array(origin, shards.iter().map(|shard| shard.1[0]).collect()))
    }

    fn wait_for_array(&self, _: &EngineObject) -> Result<()> {
        drop(self.link.read());
        Ok(())
    }

    fn export(&self, _: &ShardLayout, array: &EngineObject, shard: usize) -> Result<Bytes> {
        self.calls.lock().push(Call::Export);
        Ok(vec![self.open::<Array>(array)?.values[shard]; SHARD_BYTES].into())
    }

    fn assemble(&self, _: &ShardSpec, shards: &[(EngineObject, usize)]) -> Result<EngineObject> {
        let values = shards.iter().map(|(array, n)| Ok(self.open::<Array>(array)?.values[*n]));
        Ok(self.array(Origin::Assemble, values.collect::<Result<_>>()?))
    }

    fn duplicate(&self, array: &EngineObject) -> Result<EngineObject> {
        Ok(self.array(Origin::Duplicate, self.open::<Array>(array)?.values.clone()))
    }

    fn copy(&self, _: &ShardLayout, shards: &[NewShard]) -> Result<EngineObject> {
        self.calls.lock().push(Call::Copy);
        let pieces = shards.iter().map(|shard| &shard.pieces[0]);
        let values = pieces.map(|piece| Ok(self.open::<Array>(&piece.array)?.values[piece.shard]));
        Ok(self.array(Origin::Copy, values.collect::<Result<_>>()?))
    }

    fn offload(&self, arrays: &[EngineObject]) -> Result<Vec<EngineObject>> {
        self.calls.lock().push(Call::Offload);
        arrays.iter().map(|array| self.duplicate(array)).collect()
    }

    fn launch(
        &self,
        program: &EngineObject,
        args: &[EngineObject],
        launch_id: i32,
    ) -> Result<Started> {
        let devices = *self.open::<usize>(program)?;
        let describe = |arg| self.open::<Array>(arg).map(|arg| (arg.origin, arg.values.clone()));
        let args = args.iter().map(describe).collect::<Result<_>>()?;
        let (engine, (accepted, ended, device_failure)) = (self.number, Default::default());
        let run = Arc::new(Run { engine, launch_id, args, accepted, ended, device_failure });
        let _ = self.runs.send(run.clone());
        let running = run.accepted.wait().clone()?.then(|| self.wrap(run));
        let result = self.array(Origin::Launch, vec![launch_id as u8; devices]);
        Ok(Started { results: vec![result], running })
    }

    fn wait(&self, running: &EngineObject) -> Result<()> {
        self.open::<Arc<Run>>(running)?.ended.wait().clone()
    }

    fn check(&self, running: Option<&EngineObject>) -> Result<()> {
        let Some(running) = running else { return Ok(()) };
        self.open::<Arc<Run>>(running)?.device_failure.get().cloned().map_or(Ok(()), Err)
    }

    fn abort(&self, launch_id: i32) {
        self.calls.lock().push(Call::Abort { engine: self.number, launch_id });
    }

    fn renew(&self) -> Result<()> {
        self.calls.lock().push(Call::Renew);
        Ok(())
    }
}

impl FakeEngine {
    fn array(&self, origin: Origin, values: Vec<u8>) -> EngineObject {
        self.wrap(Array { origin, values })
    }

    fn wrap<T: Send + Sync + 'static>(&self, value: T) -> EngineObject {
        Arc::new((self.number, value))
    }

    fn open<'a, T: 'static>(&self, object: &'a EngineObject) -> Result<&'a T> {
        let own = object.downcast_ref::<(u32, T)>().filter(|(maker, _)| *maker == self.number);
        own.map(|(_, value)| value).ok_or_else(|| Error::invalid("another engine made the object"))
    }
}
