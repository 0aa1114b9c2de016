//! Dtypes, shapes and shardings on the wire.

use bytes::Bytes;
use byway_array::{
    ArraySpec, DType, DeviceId, DeviceList, MemoryKind, Region, Shape, ShardSpec, Sharding, Tiling,
};
use byway_protocol::{Error, Result};
use prost::Message;

use crate::hlo_sharding::{self, Cut};
use crate::program::unsupported;
use crate::{proto, wire};

const SINGLE: &str = "xla::ifrt::SingleDeviceSharding";
const HLO: &str = "xla::ifrt::HloSharding";
const EVEN: &str = "xla::ifrt::ConcreteEvenSharding";
const CONCRETE: &str = "xla::ifrt::ConcreteSharding";
const OPAQUE: &str = "xla::ifrt::OpaqueSharding";

/// The tiling that a serialized `xla.OpSharding` gives an array of `shape` on `shards` devices.
/// No bytes mean replicated.
pub fn tiling_from_hlo(sharding: &[u8], shape: &Shape, shards: usize) -> Result<Tiling> {
    tiling(hlo_sharding::parse(&wire::decode("HLO sharding", sharding)?, shards)?, shape, shards)
}

/// The type of a program's result, from that of its shards and its serialized `xla.OpSharding`.
pub fn result_spec(
    shard: &ShardSpec,
    sharding: Option<&Bytes>,
    devices: &DeviceList,
) -> Result<ArraySpec> {
    let cut = match sharding {
        Some(bytes) => {
            hlo_sharding::parse(&wire::decode("HLO sharding", &bytes[..])?, devices.len())?
        }
        None => Cut { tiling: Tiling::Replicated, replicas_agree: devices.len() == 1 },
    };
    let (shape, tiling) = match cut.tiling.global_shape(&shard.shape) {
        Some(shape) if cut.replicas_agree => (shape, cut.tiling),
        shape => (shape.unwrap_or(shard.shape.clone()), unplaced(&shard.shape, devices.len())),
    };
    let sharding = Sharding { devices: devices.clone(), memory: shard.memory, tiling };
    Ok(ArraySpec::new(shard.dtype, shape, sharding)?)
}

/// The bytes of a shard of strings, as they travel and as workers hold them.
pub fn encode_strings(strings: Vec<Bytes>) -> Bytes {
    proto::StringArrayContents { strings }.encode_to_vec().into()
}

/// The reverse of [`encode_strings`].
pub fn decode_strings(bytes: Bytes) -> Result<Vec<Bytes>> {
    Ok(wire::decode::<proto::StringArrayContents>("array of strings", bytes)?.strings)
}

pub fn dtype(dtype: Option<proto::DType>) -> Result<DType> {
    let kind = dtype.unwrap_or_default().kind;
    DType::from_ifrt_kind(kind).ok_or_else(|| Error::invalid(format!("unknown dtype {kind}")))
}

pub fn shape(shape: Option<proto::Shape>) -> Result<Shape> {
    Ok(Shape::from_signed(&shape.unwrap_or_default().dims)?)
}

pub fn device_ids(ids: impl IntoIterator<Item = impl Into<i64>>) -> Result<DeviceList> {
    let device = |id: i64| {
        u32::try_from(id)
            .map(DeviceId)
            .map_err(|_| Error::invalid(format!("no device has id {id}")))
    };
    Ok(DeviceList::new(ids.into_iter().map(|id| device(id.into())).collect::<Result<_>>()?)?)
}

pub fn devices(list: Option<proto::DeviceList>) -> Result<DeviceList> {
    device_ids(list.unwrap_or_default().device_ids)
}

pub fn strides(strides: Option<proto::ByteStrides>) -> Result<Option<Vec<usize>>> {
    let stride = |n| usize::try_from(n).map_err(|_| unsupported("negative strides"));
    strides.map(|list| list.strides.into_iter().map(stride).collect()).transpose()
}

pub fn spec(spec: proto::ArraySpec) -> Result<ArraySpec> {
    let shape = shape(spec.shape)?;
    let sharding = sharding(spec.sharding, &shape)?;
    Ok(ArraySpec::new(dtype(spec.dtype)?, shape, sharding)?)
}

pub fn specs(specs: Vec<proto::ArraySpec>) -> Result<Vec<ArraySpec>> {
    specs.into_iter().map(spec).collect()
}

pub fn sharding(sharding: Option<proto::Sharding>, of: &Shape) -> Result<Sharding> {
    let proto::Serialized { type_name, data } =
        sharding.and_then(|sharding| sharding.serialized_sharding).unwrap_or_default();
    let (devices, memory, tiling) = match type_name.as_str() {
        SINGLE => {
            let single: proto::SingleDeviceSharding = wire::decode(SINGLE, data)?;
            (device_ids([single.device_id])?, single.memory_kind, Tiling::Replicated)
        }
        HLO => {
            let hlo: proto::HloSharding = wire::decode(HLO, data)?;
            let devices = devices(hlo.devices)?;
            let cut = hlo_sharding::parse(&hlo.xla_op_sharding.unwrap_or_default(), devices.len())?;
            let tiling = tiling(cut, of, devices.len())?;
            (devices, hlo.memory_kind, tiling)
        }
        EVEN => {
            let even: proto::ConcreteEvenSharding = wire::decode(EVEN, data)?;
            let (devices, shard) = (devices(even.devices)?, shape(even.shard_shape)?);
            let tiling = match shard == *of && (even.is_fully_replicated || devices.len() == 1) {
                true => Tiling::Replicated,
                false => unplaced(&shard, devices.len()),
            };
            (devices, even.memory_kind, tiling)
        }
        CONCRETE => {
            let concrete: proto::ConcreteSharding = wire::decode(CONCRETE, data)?;
            let tiling = if concrete.index_domains.is_empty() {
                let shapes = concrete.shard_shapes.into_iter().map(|dims| shape(Some(dims)));
                Tiling::Unplaced(shapes.collect::<Result<_>>()?)
            } else {
                Tiling::Regions(
                    concrete.index_domains.into_iter().map(region).collect::<Result<_>>()?,
                )
            };
            (devices(concrete.devices)?, concrete.memory_kind, tiling)
        }
        OPAQUE => {
            let opaque: proto::OpaqueSharding = wire::decode(OPAQUE, data)?;
            (devices(opaque.devices)?, opaque.memory_kind, Tiling::Opaque)
        }
        other => return Err(unsupported(&format!("shardings of type {other:?}"))),
    };
    Ok(Sharding { devices, memory: MemoryKind::from_name(&memory)?, tiling })
}

pub fn encode_shape(shape: &Shape) -> Option<proto::Shape> {
    Some(proto::Shape { dims: shape.iter().map(|&dim| dim as i64).collect() })
}

pub fn encode_devices(devices: &DeviceList) -> Vec<i32> {
    devices.iter().map(|device| device.0 as i32).collect()
}

pub fn encode_sharding(spec: &ArraySpec) -> proto::Sharding {
    let Sharding { devices: list, memory, tiling } = spec.sharding();
    let devices = Some(proto::DeviceList { device_ids: encode_devices(list) });
    let memory_kind = memory.name().to_owned();
    let hlo = |sharding| {
        let (devices, memory_kind) = (devices.clone(), memory_kind.clone());
        let sharding = proto::HloSharding { devices, xla_op_sharding: Some(sharding), memory_kind };
        (HLO, sharding.encode_to_vec())
    };
    let (type_name, data) = match (tiling, spec.shard_spec()) {
        (Tiling::Replicated, _) if list.len() == 1 => {
            let single = proto::SingleDeviceSharding { device_id: list[0].0 as i32, memory_kind };
            (SINGLE, single.encode_to_vec())
        }
        (Tiling::Replicated, _) => hlo(proto::OpSharding::default()),
        (Tiling::Grid { tiles, tile_of_shard }, _) => {
            hlo(hlo_sharding::encode_grid(tiles, tile_of_shard))
        }
        (_, Ok(shard)) => {
            let even = proto::ConcreteEvenSharding {
                devices,
                shape: encode_shape(spec.shape()),
                shard_shape: encode_shape(&shard.shape),
                memory_kind,
                is_fully_replicated: false,
            };
            (EVEN, even.encode_to_vec())
        }
        (_, Err(_)) => (OPAQUE, proto::OpaqueSharding { devices, memory_kind }.encode_to_vec()),
    };
    let serialized = proto::Serialized { type_name: type_name.into(), data: data.into() };
    proto::Sharding { serialized_sharding: Some(serialized) }
}

fn tiling(cut: Cut, of: &Shape, shards: usize) -> Result<Tiling> {
    let shard = match (&cut.tiling, cut.replicas_agree) {
        (_, true) => return Ok(cut.tiling),
        (Tiling::Grid { tiles, .. }, _) => {
            Shape::new(of.iter().zip(tiles.iter()).map(|(dim, n)| dim.div_ceil(*n)).collect())?
        }
        _ => of.clone(),
    };
    Ok(unplaced(&shard, shards))
}

fn unplaced(shard: &Shape, shards: usize) -> Tiling {
    Tiling::Unplaced(vec![shard.clone(); shards].into())
}

fn region(domain: proto::concrete_sharding::IndexDomain) -> Result<Region> {
    let origin = Shape::from_signed(&domain.origin.unwrap_or_default().elements)?.to_vec();
    Ok(Region { origin, shape: shape(domain.shape)? })
}
