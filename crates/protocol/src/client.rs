//! The parts of a JAX client's requests that the controller takes as they are.

use byway_array::{ArraySpec, DeviceId, DeviceList, MemoryKind, Shape, Sharding};

use serde::{Deserialize, Serialize};

use crate::Handle;

/// The client's own handles stay below 2^48. The controller gives out those above this one.
pub const FIRST_SERVER_HANDLE: u64 = (1 << 48) + 2;

/// Pairs a run of a plugin program with a direct upload or download. It is that run's launch id.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ticket(pub u32);

impl Ticket {
    /// The name of one part of a direct upload. It is above all other handles.
    pub fn host_buffer(self, part: u32) -> Handle {
        Handle(1 << 63 | u64::from(self.0) << 32 | u64::from(part))
    }
}

/// One array to make from host buffers.
#[derive(Debug)]
pub struct Upload {
    /// Its handle.
    pub result: Handle,
    /// Its type.
    pub spec: ArraySpec,
    /// Where its shards come from.
    pub parts: Vec<HostPart>,
}

/// A host buffer that is the value of some shards.
#[derive(Debug)]
pub struct HostPart {
    /// The name under which the client uploads it.
    pub host_buffer: Handle,
    /// The devices of those shards.
    pub devices: Vec<DeviceId>,
    /// Its byte strides.
    pub strides: Option<Vec<usize>>,
}

/// The ways to make arrays from other arrays.
#[derive(Debug)]
pub enum Regroup {
    /// One array from single shards.
    Assemble(Shape, Sharding),
    /// Each shard of one array on its own.
    Disassemble,
    /// The first shard of one replicated array.
    FirstShard,
    /// For each result, its type and the input that each of its shards comes from. A shard stays on
    /// its device.
    Remap(Vec<(ArraySpec, Vec<usize>)>),
    /// The same shards on other devices or in another memory.
    Copy(Option<DeviceList>, Option<MemoryKind>),
    /// The same values under other shardings.
    Reshard(Vec<ArraySpec>),
    /// The same bytes under other types.
    Bitcast(Vec<ArraySpec>),
}

/// One run of an executable.
#[derive(Debug)]
pub struct Execute {
    /// What to run.
    pub executable: Handle,
    /// Its arguments.
    pub args: Vec<Handle>,
    /// The positions of arguments that must survive although the program would take them.
    pub keep: Vec<i32>,
    /// The client's names for the results. The first run of an executable brings none.
    pub results: Vec<Handle>,
    /// Whether the client will ask how the run ended.
    pub wants_status: bool,
    /// The handle under which it will ask, unless it leaves the choice to the server.
    pub status: Option<Handle>,
    /// The same for all runs from one thread of the client.
    pub stream: u64,
    /// Its launch id.
    pub ticket: Ticket,
}
