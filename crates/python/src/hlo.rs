//! Reads a compiled program's signature from its `xla.HloModuleProto`.

use bytes::Bytes;
use byway_array::{DType, MemoryKind, Shape, ShardSpec};
use byway_protocol::{Code, Compiled, Error, Result, ShardLayout, Signature};
use prost::Message;

const TUPLE: i32 = 13;

/// The instructions in which a device waits for others start with one of these.
const COLLECTIVES: [&str; 6] =
    ["all-", "collective-", "ragged-all-", "reduce-scatter", "send", "recv"];

/// The kernels of Python callbacks and of calibration start with one of these. A replay knows what
/// their effects are.
const KNOWN_EFFECTS: [&str; 5] = [
    "xla_python_",
    "xla_ffi_python_",
    "xla_ffi_partitioned_python_",
    "xla_buffer_python_",
    CALIBRATION,
];

const CALIBRATION: &str = "byway_calibration";

#[derive(Message)]
struct Module {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "3")]
    computations: Vec<Computation>,
    #[prost(message, tag = "4")]
    host_program_shape: Option<ProgramShape>,
    #[prost(message, tag = "8")]
    input_output_alias: Option<Aliases>,
}

#[derive(Message)]
struct Computation {
    #[prost(message, repeated, tag = "2")]
    instructions: Vec<Instruction>,
}

#[derive(Message)]
struct Instruction {
    #[prost(string, tag = "2")]
    opcode: String,
    #[prost(string, tag = "28")]
    custom_call_target: String,
    #[prost(bool, tag = "65")]
    custom_call_has_side_effect: bool,
}

#[derive(Message)]
struct ProgramShape {
    #[prost(message, repeated, tag = "1")]
    parameters: Vec<XlaShape>,
    #[prost(message, tag = "2")]
    result: Option<XlaShape>,
}

#[derive(Message)]
struct XlaShape {
    #[prost(int32, tag = "2")]
    element_type: i32,
    #[prost(int64, repeated, tag = "3")]
    dimensions: Vec<i64>,
    #[prost(message, repeated, tag = "4")]
    tuple_shapes: Vec<XlaShape>,
    #[prost(bytes = "bytes", tag = "5")]
    layout: Bytes,
    #[prost(bool, repeated, tag = "6")]
    is_dynamic_dimension: Vec<bool>,
}

#[derive(Message)]
struct Layout {
    #[prost(uint32, repeated, tag = "1")]
    minor_to_major: Vec<u32>,
}

#[derive(Message)]
struct Aliases {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Alias>,
}

#[derive(Message)]
struct Alias {
    #[prost(uint32, repeated, tag = "1")]
    output_shape_index: Vec<u32>,
    #[prost(uint32, tag = "2")]
    parameter_number: u32,
}

/// The signature and layouts of a module on so many devices, with its results in these memories.
pub fn describe(module: &[u8], devices: usize, memories: &[String]) -> Result<Compiled> {
    let module = Module::decode(module).map_err(malformed)?;
    let ProgramShape { parameters, result } = module.host_program_shape.unwrap_or_default();
    let results = match result.unwrap_or_default() {
        XlaShape { element_type: TUPLE, tuple_shapes, .. } => tuple_shapes,
        only => vec![only],
    };
    let memory =
        |index: usize| MemoryKind::from_name(memories.get(index).map_or("", String::as_str));
    let aliases = module.input_output_alias.unwrap_or_default().entries;
    let mut donated: Vec<u32> = aliases.iter().map(|alias| alias.parameter_number).collect();
    donated.sort_unstable();
    donated.dedup();
    // A donated parameter is where its result will be.
    let parameter = |(shape, number)| match aliases.iter().find(|a| a.parameter_number == number) {
        Some(alias) => {
            port(shape, memory(*alias.output_shape_index.first().unwrap_or(&0) as usize)?)
        }
        None => port(shape, MemoryKind::Device),
    };
    let instructions =
        || module.computations.iter().flat_map(|computation| &computation.instructions);
    let has_side_effect = |instruction: &Instruction| {
        let is_known = |prefix| instruction.custom_call_target.starts_with(prefix);
        instruction.custom_call_has_side_effect && !KNOWN_EFFECTS.into_iter().any(is_known)
    };
    let waits =
        |instruction: &Instruction| COLLECTIVES.iter().any(|c| instruction.opcode.starts_with(c));
    let signature = Signature {
        name: module.name.clone(),
        parameters: parameters.iter().zip(0..).map(parameter).collect::<Result<_>>()?,
        results: results
            .iter()
            .enumerate()
            .map(|(n, shape)| port(shape, memory(n)?))
            .collect::<Result<_>>()?,
        donated,
        collective: devices > 1 && instructions().any(waits),
        has_side_effects: instructions().any(has_side_effect),
        counts: instructions().any(|i| i.custom_call_target.starts_with(CALIBRATION)),
        scratch_bytes: 0,
    };
    let layouts = |shapes: &[XlaShape]| shapes.iter().map(|shape| shape.layout.clone()).collect();
    let (parameter_layouts, result_layouts) = (layouts(&parameters), layouts(&results));
    Ok(Compiled { signature, parameter_layouts, result_layouts, ..Compiled::default() })
}

fn port(shape: &XlaShape, memory: MemoryKind) -> Result<ShardLayout> {
    let dtype = DType::from_xla_type(shape.element_type)
        .filter(|_| !shape.is_dynamic_dimension.contains(&true));
    let (dtype, dims) = match dtype {
        Some(DType::Token) => (DType::Bool, Shape::new(vec![0])?),
        Some(dtype) => (dtype, Shape::from_signed(&shape.dimensions)?),
        None => {
            let message = "byway does not support tuples or dynamic shapes as arguments or results";
            return Err(Error::new(Code::Unimplemented, message));
        }
    };
    let order = Layout::decode(&shape.layout[..]).map_err(malformed)?.minor_to_major;
    let layout = (!order.iter().rev().is_sorted()).then_some(order);
    Ok(ShardLayout { spec: ShardSpec { dtype, shape: dims, memory }, layout })
}

fn malformed(error: prost::DecodeError) -> Error {
    Error::new(Code::Unknown, format!("cannot read the compiled program: {error}"))
}
