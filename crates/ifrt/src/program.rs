//! The three kinds of program that a client compiles.

use bytes::Bytes;
use byway_array::{ArraySpec, DeviceList};
use byway_protocol::{Callbacks, Code, Error, Result};
use memchr::memmem;

use crate::{array, options, proto, wire};

const PLUGIN_PREFIX: &[u8] = b"__serialized_plugin_program ";
const COLOCATED_PYTHON: &str = "jax_colocated_python_v0.0.1";

/// Custom calls that hold addresses or keys of the client's process, with the JAX feature that
/// emits each. XLA would follow the addresses and crash the worker.
const CLIENT_ONLY_CALLS: &[(&str, &str)] = &[
    ("InspectSharding", "jax.debug.inspect_array_sharding"),
    ("CustomSPMDPartitioning", "jax.experimental.custom_partitioning"),
    ("xla_python_cpu_callback", "a callback exported by an old JAX"),
    ("xla_python_gpu_callback", "a callback exported by an old JAX"),
];

/// A program to compile.
#[derive(Debug)]
pub enum ProgramSource {
    /// StableHLO, for XLA.
    Xla {
        /// Portable bytecode.
        module: Bytes,
        /// An `xla.CompileOptionsProto` without paths or a device assignment.
        options: Bytes,
        /// All partitions of the first replica, then those of the next.
        devices: DeviceList,
        /// The number of replicas.
        replicas: u32,
        /// The Python callbacks that the client package kept back.
        callbacks: Option<Callbacks>,
    },
    /// A Python function to run beside the devices.
    Colocated(ColocatedProgram),
    /// Text for one of the server's plugins.
    Plugin(Bytes),
}

/// A function of `jax.experimental.colocated_python`.
#[derive(Debug)]
pub struct ColocatedProgram {
    /// The function's name.
    pub name: String,
    /// The function and its trees, pickled.
    pub pickle: Bytes,
    /// The devices whose workers run it.
    pub devices: DeviceList,
    /// What it takes.
    pub inputs: Vec<ArraySpec>,
    /// What it returns.
    pub outputs: Vec<ArraySpec>,
}

pub fn parse(request: proto::Compile) -> Result<ProgramSource> {
    if !request.host_callbacks.is_empty() {
        return Err(unsupported("host callbacks that use send and receive"));
    }
    let program = request.program.unwrap_or_default();
    match program.type_name.as_str() {
        "xla::ifrt::XlaProgram" => xla(program.data, request.compile_options.unwrap_or_default()),
        "xla::ifrt::CustomCallProgram" => colocated(program.data),
        "xla::ifrt::PluginProgram" if program.data.starts_with(PLUGIN_PREFIX) => {
            Ok(ProgramSource::Plugin(program.data.slice(PLUGIN_PREFIX.len()..)))
        }
        other => Err(unsupported(&format!("programs of type {other:?}"))),
    }
}

/// The error for a part of the protocol that byway lacks.
pub fn unsupported(what: &str) -> Error {
    Error::new(Code::Unimplemented, format!("byway does not support {what}"))
}

fn xla(module: Bytes, options: proto::Serialized) -> Result<ProgramSource> {
    for (target, feature) in CLIENT_ONLY_CALLS {
        // The string table of MLIR bytecode ends each entry with a zero byte.
        if memmem::find(&module, format!("\0{target}\0").as_bytes()).is_some() {
            let what = format!("{feature}: its {target} call points into the client's memory");
            return Err(unsupported(&what));
        }
    }
    let options: proto::XlaCompileOptions = wire::decode("compile options", options.data)?;
    let options::Options { filtered, devices, replicas, callbacks } =
        options::filter(&options.compile_options)?;
    Ok(ProgramSource::Xla { module, options: filtered, devices, replicas, callbacks })
}

fn colocated(data: Bytes) -> Result<ProgramSource> {
    let program: proto::CustomCallProgram = wire::decode("custom call program", data)?;
    if program.r#type != COLOCATED_PYTHON {
        return Err(unsupported(&format!("custom call programs of type {:?}", program.r#type)));
    }
    Ok(ProgramSource::Colocated(ColocatedProgram {
        name: program.name,
        pickle: program.serialized_program_text,
        devices: array::devices(program.devices)?,
        inputs: array::specs(program.input_specs)?,
        outputs: array::specs(program.output_specs)?,
    }))
}
