//! Stand-ins that do nothing, against which the benchmarks measure the rest.
//!
//! `idle-server` shows what the stock client costs on its own, and `idle-workers` what the
//! controller does. Neither is part of the wheel.

use bytes::Bytes;
use byway_array::{DType, MemoryKind, Shape, ShardSpec};
use byway_protocol::{Compiled, ShardLayout, Signature};

/// The `xla.LayoutProto` of a vector.
const LAYOUT: &[u8] = b"\x0a\x01\x00";

/// Describes a program without compiling it. All its arrays are taken to be replicated `f32[4]`.
///
/// A function called `idle_3_to_5` takes three and makes five, and `idle_3_to_5_in_100` also has 100
/// bytes of machine code. Any other takes one and makes one, which is a scalar for `x.sum()`.
pub fn describe(module: &[u8], devices: usize) -> Compiled {
    let (parameters, results, code) = parse_name(module).unwrap_or((1, 1, None));
    let is_sum = memchr::memmem::find(module, b"jit__reduce_sum").is_some();
    let (dims, layout) = if is_sum { (vec![], &[][..]) } else { (vec![4], LAYOUT) };
    let replicated = |count| (devices > 1).then(|| vec![Bytes::new(); count]);
    Compiled {
        signature: Signature {
            name: "idle".into(),
            parameters: vec![port(vec![4]); parameters],
            results: vec![port(dims); results],
            collective: devices > 1,
            ..Signature::default()
        },
        binary: code.map(|bytes| vec![1; bytes].into()),
        parameter_shardings: replicated(parameters),
        result_shardings: replicated(results),
        parameter_layouts: vec![LAYOUT.into(); parameters],
        result_layouts: vec![layout.into(); results],
        ..Compiled::default()
    }
}

fn port(dims: Vec<usize>) -> ShardLayout {
    let shape = Shape::new(dims).expect("it is small");
    let spec = ShardSpec { dtype: DType::F32, shape, memory: MemoryKind::Device };
    ShardLayout { spec, layout: None }
}

fn parse_name(module: &[u8]) -> Option<(usize, usize, Option<usize>)> {
    const MARK: &[u8] = b"jit_idle_";
    let rest = &module[memchr::memmem::find(module, MARK)? + MARK.len()..];
    let name = str::from_utf8(rest.split(|&byte| byte == 0).next()?).ok()?;
    let (parameters, rest) = name.split_once("_to_")?;
    let (results, code) = rest.split_once("_in_").unwrap_or((rest, ""));
    Some((parameters.parse().ok()?, results.parse().ok()?, code.parse().ok()))
}
