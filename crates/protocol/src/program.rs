//! XLA programs on their way to and from the workers.

use bytes::Bytes;
use byway_array::{DeviceList, ShardSpec};
use serde::{Deserialize, Serialize};

use crate::{CallbackQueueId, Members, ProgramId};

/// A program before compilation.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct XlaSource {
    /// A hash of everything that decides the compiled code.
    pub digest: [u8; 32],
    /// Portable StableHLO bytecode.
    pub module: Bytes,
    /// An `xla.CompileOptionsProto` without a device assignment.
    pub options: Bytes,
    /// Its devices: all partitions of the first replica, then those of the next.
    pub devices: DeviceList,
    /// The number of replicas, which divides the number of devices.
    pub replicas: u32,
}

/// One parameter or result of a compiled program.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardLayout {
    /// The type of each of its shards. A token counts as `bool[0]`, which is how JAX passes one.
    pub spec: ShardSpec,
    /// The dimensions from minor to major, unless they are in row-major order.
    pub layout: Option<Vec<u32>>,
}

/// What the controller and the workers must know to launch a program.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Signature {
    /// Its name, such as `jit_step`.
    pub name: String,
    /// What it takes.
    pub parameters: Vec<ShardLayout>,
    /// What it makes.
    pub results: Vec<ShardLayout>,
    /// The parameters whose memory it overwrites, in rising order.
    pub donated: Vec<u32>,
    /// Whether its devices wait for each other.
    pub collective: bool,
    /// Whether it has a kernel of the user's that declares a side effect, and so must not run twice.
    pub has_side_effects: bool,
    /// Whether it leaves counts on its workers, which the controller collects.
    pub counts: bool,
    /// The scratch memory that it needs on each device.
    pub scratch_bytes: u64,
}

/// What compiling a [`XlaSource`] yields.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Compiled {
    /// How to launch it.
    pub signature: Signature,
    /// The machine code, if the engine can export it.
    pub binary: Option<Bytes>,
    /// An `xla.OpSharding` for each parameter, if the program is partitioned.
    pub parameter_shardings: Option<Vec<Bytes>>,
    /// An `xla.OpSharding` for each result, if the program is partitioned.
    pub result_shardings: Option<Vec<Bytes>>,
    /// An `xla.LayoutProto` for each parameter.
    pub parameter_layouts: Vec<Bytes>,
    /// An `xla.LayoutProto` for each result.
    pub result_layouts: Vec<Bytes>,
    /// The fields of `xla.CompiledMemoryStatsProto`, by name.
    pub memory_stats: Vec<(String, i64)>,
    /// The engine's fingerprint of the code.
    pub fingerprint: Bytes,
}

/// The execution stream of the client threads that run callbacks.
pub const CALLBACK_STREAM: u64 = 0x0062_7977_6179;

/// Execution streams from this one on read ahead. Nothing waits for their calls at a script's end.
pub const FIRST_PREFETCH_STREAM: u64 = 1 << 62;

/// The Python callbacks of one executable, which run in its client.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Callbacks {
    /// The client's callback queue on the controller.
    pub queue: CallbackQueueId,
    /// The client's name for this list of callbacks.
    pub group: u64,
    /// How many there are.
    pub count: u32,
}

/// All that a worker needs to load a program.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Program {
    /// Compiled again if there is no binary, or if this worker cannot load it.
    pub source: XlaSource,
    /// The machine code.
    pub binary: Option<Bytes>,
    /// How to launch it.
    pub signature: Signature,
    /// What it calls back.
    pub callbacks: Option<Callbacks>,
}

impl Program {
    /// The size of what [`without_code`](Self::without_code) leaves out.
    pub fn code_bytes(&self) -> usize {
        let XlaSource { module, options, .. } = &self.source;
        module.len() + options.len() + self.binary.as_ref().map_or(0, Bytes::len)
    }

    /// What a worker needs to queue its launches.
    pub fn without_code(&self) -> Self {
        let source =
            XlaSource { module: Bytes::new(), options: Bytes::new(), ..self.source.clone() };
        Self { source, binary: None, ..self.clone() }
    }
}

/// A stretch of an encoded [`Program`] that has been announced.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CodeChunk {
    /// The program.
    pub program: ProgramId,
    /// How many bytes come before it.
    pub offset: u64,
    /// Whether none come after it.
    pub is_last: bool,
    /// Whom a leader passes it on to.
    pub relay_to: Members,
    /// The number of the shared command that announces the program to those.
    pub after: u64,
    /// They travel as the payload, so that all its copies share them.
    #[serde(skip)]
    pub bytes: Bytes,
}

/// Facts about a compiled program that users seldom ask for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Inspection {
    /// The optimised HLO.
    pub text: String,
    /// XLA's cost analysis.
    pub costs: Vec<(String, f32)>,
}
