//! The cluster as a client sees it.

use byway_array::{DeviceId, MemoryKind};
use byway_protocol::{Attribute, WorkerId};

use crate::proto::attribute_map::value::Value;
use crate::proto::{self, init_response};
use crate::response::attributes;

/// Orbax takes its single-controller paths only for this runtime type.
const RUNTIME_TYPE: &str = "pathways";

/// JAX reads these as attributes of its backend. `jax.export` fails without the first, and the
/// second keeps JAX's persistent cache from trying what the client cannot do.
const ABILITIES: [(&str, bool); 2] =
    [("serialize_with_sdy", true), ("supports_executable_serialization", false)];

/// The platform and its devices. A session's view of them never changes.
#[derive(Debug, Clone)]
pub struct Cluster {
    /// The real hardware, such as `cpu`: JAX picks its lowering rules by it.
    pub platform: String,
    /// The platform's version.
    pub platform_version: String,
    /// What all its devices have in common, such as `compute_capability`.
    pub attributes: Vec<(String, Attribute)>,
    /// All devices, by id.
    pub devices: Vec<Device>,
}

/// One device.
#[derive(Debug, Clone)]
pub struct Device {
    /// Its id.
    pub id: DeviceId,
    /// Its kind, such as `cpu`.
    pub kind: String,
    /// The worker that holds it.
    pub worker: WorkerId,
    /// That worker's slice.
    pub slice: u32,
}

pub fn encode(cluster: &Cluster, session_id: u64) -> proto::InitResponse {
    let ids: Vec<i32> = cluster.devices.iter().map(|device| device.id.0 as i32).collect();
    let abilities = ABILITIES.map(|(k, v)| (k.into(), Value::BoolValue(v)));
    // By this the client package names its session to the controller.
    let session = ("byway_session".into(), Value::Int64Value(session_id as i64));
    proto::InitResponse {
        platform_name: cluster.platform.clone(),
        platform_version: cluster.platform_version.clone(),
        runtime_type: RUNTIME_TYPE.into(),
        all_devices: cluster.devices.iter().map(|d| device(d, cluster)).collect(),
        memories: ids.iter().flat_map(|&id| memories(id)).collect(),
        addressable_device_ids: ids.clone(),
        primary_device_ids: ids,
        session_id,
        client_attributes: Some(attributes(abilities.into_iter().chain([session]))),
    }
}

fn device(device: &Device, cluster: &Cluster) -> init_response::Device {
    let (id, platform) = (device.id.0 as i32, cluster.platform.as_str());
    let memory_ids: Vec<i32> = memories(id).map(|memory| memory.id).collect();
    let (initial, rest) = platform.split_at_checked(1).unwrap_or_default();
    // Orbax tells workers apart by `virtual_task_index`, and the client package knows a byway
    // cluster by `byway_worker`.
    let numbers = [
        ("slice_index", device.slice),
        ("virtual_task_index", device.worker.0),
        ("byway_worker", device.worker.0),
        ("colocation_id", device.id.0),
    ];
    let numbers = numbers.map(|(name, value)| (name.into(), Value::Int64Value(value.into())));
    let hardware = cluster.attributes.iter().cloned().map(|(name, value)| match value {
        Attribute::Text(text) => (name, Value::StringValue(text.into())),
        Attribute::Number(number) => (name, Value::Int64Value(number)),
    });
    init_response::Device {
        id,
        local_hardware_id: id,
        local_device_id: id,
        device_kind: device.kind.clone(),
        // Orbax stores this one in checkpoints, so it is what native JAX prints.
        debug_string: format!("{platform}:{id}"),
        to_string: format!("{}{rest}Device(id={id})", initial.to_uppercase()),
        default_memory_id: Some(memory_ids[0]),
        memory_ids,
        attributes: Some(attributes(hardware.chain(numbers))),
        platform_name: platform.into(),
    }
}

fn memories(device: i32) -> impl Iterator<Item = init_response::Memory> {
    MemoryKind::ALL.into_iter().zip(0..).map(move |(kind, kind_id)| {
        let id = device * MemoryKind::ALL.len() as i32 + kind_id;
        init_response::Memory {
            id,
            memory_space_kind: kind.name().into(),
            device_ids: vec![device],
            debug_string: format!("Memory(id={id}, kind={}, device={device})", kind.name()),
            to_string: format!("{}_{id}", kind.name().to_uppercase()),
            kind_id,
        }
    })
}
