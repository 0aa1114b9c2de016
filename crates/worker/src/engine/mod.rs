//! What a worker needs from XLA. Every method may block, and none is called on the network thread.

pub mod epochs;
pub mod gloo;
pub mod lanes;
pub mod rendezvous;

use std::any::Any;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use byway_array::{DeviceId, Region, ShardSpec};
use byway_protocol::{
    Compiled, DeviceInfo, Inspection, Program, Result, ShardLayout, Topology, WorkerId, XlaSource,
};

use crate::{Uplink, blocking};

/// An array, program or running launch, which only the engine that made it can use.
pub type EngineObject = Arc<dyn Any + Send + Sync>;

/// Makes engines.
pub trait Platform: Send + Sync {
    /// What all workers of a cluster must agree on, such as `jaxlib 0.12.1 cpu`.
    fn name(&self) -> String;

    /// How many devices its engines have on this worker.
    fn device_count(&self) -> u32;

    /// The ordinal of the first of those devices, if they are GPUs.
    fn first_gpu(&self) -> Option<u32> {
        None
    }

    /// Makes its GPUs those from this ordinal on. No engine has been made yet.
    fn move_to_gpu(&self, _first: u32) -> Result<()> {
        Ok(())
    }

    /// Whether one engine lasts through all epochs. If not, each epoch has a new one.
    fn keeps_engine(&self) -> bool;

    /// A value of the rendezvous store that follows from the topology, so that no peer must run.
    fn preset(&self, key: &str, topology: &Topology) -> Option<Bytes>;

    /// Makes an engine.
    fn start(&self, setup: &Setup) -> Result<Arc<dyn Engine>>;

    /// Runs the body of a thread that will call engines often.
    fn host_thread(&self, body: Box<dyn FnOnce() + Send>);

    /// Really frees what dropped handles held.
    fn collect_garbage(&self);
}

/// Like [`blocking`], for work that calls engines often.
pub(crate) async fn on_host_thread<T: Send + 'static>(
    platform: Arc<dyn Platform>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = mpsc::channel();
    blocking(move || {
        platform.host_thread(Box::new(move || drop(sender.send(work()))));
        outcome.recv().expect("the platform runs the body")
    })
    .await
}

/// Where an engine stands in the cluster.
#[derive(Clone)]
pub struct Setup {
    /// Its worker.
    pub worker: WorkerId,
    /// All workers.
    pub topology: Topology,
    /// The address at which its peers reach this machine.
    pub ip: IpAddr,
    /// The gRPC target of its epoch's rendezvous store.
    pub store: String,
    /// The way to the controller, for Python callbacks.
    pub uplink: Uplink,
}

/// A launch that the engine has accepted.
pub struct Started {
    /// Its results, which later launches may take at once.
    pub results: Vec<EngineObject>,
    /// What to [`wait`](Engine::wait) for, unless it has succeeded already.
    pub running: Option<EngineObject>,
}

/// A shard that the engine is to [copy](Engine::copy) together.
pub struct NewShard {
    /// Where it will be.
    pub device: DeviceId,
    /// The boxes that cover it.
    pub pieces: Vec<ShardPiece>,
}

/// A box of one shard of an array, and its place in a [`NewShard`].
pub struct ShardPiece {
    /// The array, which may still be being computed.
    pub array: EngineObject,
    /// The position of the shard in it.
    pub shard: usize,
    /// The type and layout of that shard.
    pub port: Arc<ShardLayout>,
    /// The box, or `None` for the whole shard.
    pub from: Option<Region>,
    /// Its place.
    pub to: Region,
}

/// Compiles and runs programs on this worker's devices. An array is all local shards of one value.
pub trait Engine: Send + Sync {
    /// Describes the devices.
    fn info(&self) -> Result<DeviceInfo>;

    /// How many bytes its devices hold together, unless their memory is the host's. Never blocks.
    fn own_memory(&self) -> Option<u64>;

    /// Whether each device runs its work from a queue of its own, in order, so that any launch may
    /// start while others run. Such an engine is [kept](Platform::keeps_engine), has
    /// [`own_memory`](Self::own_memory), and can [`copy`](Self::copy) and
    /// [`offload`](Self::offload). Never blocks.
    fn queues(&self) -> bool;

    /// Compiles a program, which need not use any local device.
    fn compile(&self, source: &XlaSource) -> Result<(Compiled, EngineObject)>;

    /// Loads a program that any worker has compiled.
    fn load(&self, program: &Program) -> Result<EngineObject>;

    /// Describes a loaded program.
    fn inspect(&self, program: &EngineObject) -> Result<Inspection>;

    /// An array of these dense, row-major shards in the port's layout. The bytes never change.
    fn import(&self, port: &ShardLayout, shards: &[(DeviceId, Bytes)]) -> Result<EngineObject>;

    /// Like [`import`](Self::import), but in the engine's own memory, which a launch overwrites in
    /// place. If `is_unread` says that nobody else can read the shards any more, their pages may go
    /// back to the system as they are copied, and the shards are then zeros.
    fn import_writable(
        &self,
        port: &ShardLayout,
        shards: &[(DeviceId, Bytes)],
        is_unread: Option<&dyn Fn() -> bool>,
    ) -> Result<EngineObject>;

    /// Waits until an array that was imported or copied into the engine's
    /// [`own_memory`](Self::own_memory) is whole, or has been donated.
    fn wait_for_array(&self, array: &EngineObject) -> Result<()>;

    /// The dense, row-major bytes of one shard of a finished array. They outlive the engine. Unless
    /// it has [`own_memory`](Self::own_memory) they may be the shard itself, which a launch that is
    /// given the array may overwrite.
    fn export(&self, port: &ShardLayout, array: &EngineObject, shard: usize) -> Result<Bytes>;

    /// The memory of a finished array of one shard, if that is its dense value and can be had far
    /// more cheaply than by [`export`](Self::export). It keeps the engine alive, so is for short use.
    fn view(&self, _port: &ShardLayout, _array: &EngineObject) -> Option<Bytes> {
        None
    }

    /// An array that shares these shards of other arrays.
    fn assemble(&self, spec: &ShardSpec, shards: &[(EngineObject, usize)]) -> Result<EngineObject>;

    /// A copy that a launch may overwrite.
    fn duplicate(&self, array: &EngineObject) -> Result<EngineObject>;

    /// Queues the making of an array in the port's layout, from device to device.
    fn copy(&self, port: &ShardLayout, shards: &[NewShard]) -> Result<EngineObject>;

    /// Queues copies of these arrays in the host's memory, from which they can be
    /// [exported](Self::export). They may still be being computed, and may be donated at once.
    fn offload(&self, arrays: &[EngineObject]) -> Result<Vec<EngineObject>>;

    /// Starts a program. All its workers pass the same `launch_id`, and no other launch has it.
    fn launch(
        &self,
        program: &EngineObject,
        args: &[EngineObject],
        launch_id: i32,
    ) -> Result<Started>;

    /// Waits for a launch to end.
    fn wait(&self, running: &EngineObject) -> Result<()>;

    /// Without waiting, fails if a launch has failed on one device while others still
    /// wait for it. There is no handle while [`launch`](Self::launch) has not returned.
    fn check(&self, running: Option<&EngineObject>) -> Result<()>;

    /// Breaks this epoch's collectives for good, to free the threads of a launch that cannot end.
    fn abort(&self, launch_id: i32);

    /// Has an engine that is [kept](Platform::keeps_engine) connect anew for its next collectives.
    fn renew(&self) -> Result<()>;
}
