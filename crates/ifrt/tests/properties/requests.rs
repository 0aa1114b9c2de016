//! Requests: the two forms of a remap plan, the way back for shardings, and damaged bytes.

use std::sync::Arc;

use byway_array::{ArraySpec, DType, DeviceId, DeviceList, MemoryKind, Shape, Sharding, Tiling};
use byway_ifrt::proto::ifrt_response::Response as WireResponse;
use byway_ifrt::proto::remap_plan::{InputDevices, InputDevicesForOutput, Mapping};
use byway_ifrt::proto::{self, make_arrays};
use byway_ifrt::{Request, Responder, Response, decode_strings, encode_strings};
use byway_protocol::{Handle, Regroup};
use proptest::prelude::*;
use proptest::sample::select;
use prost::Message;

use crate::{Wire, config, damage, damaged, parse};

const RESULT: u64 = 77;

fn specs() -> impl Strategy<Value = ArraySpec> {
    let shards = (1..=3usize, 1..=2usize, 1..=2usize).prop_flat_map(|(rows, columns, replicas)| {
        let order = || Just((0..(rows * columns * replicas) as u32).collect::<Vec<_>>());
        (Just(vec![rows, columns]), order().prop_shuffle(), order().prop_shuffle())
    });
    let kinds = (select(DType::ALL), select(MemoryKind::ALL.to_vec()), 0..4);
    (shards, kinds).prop_map(|((tiles, assignment, devices), (dtype, memory, kind))| {
        let shape = |dims: Vec<usize>| Shape::new(dims).unwrap();
        let tiling = match kind {
            0 => Tiling::Opaque,
            1 => Tiling::Unplaced(vec![shape(vec![1, 2]); devices.len()].into()),
            _ => Tiling::grid(shape(tiles), &assignment).unwrap(),
        };
        let devices = DeviceList::new(devices.into_iter().map(DeviceId).collect()).unwrap();
        ArraySpec::new(dtype, shape(vec![6, 4]), Sharding { devices, memory, tiling }).unwrap()
    })
}

/// A spec as a client hears of it when an executable first runs.
fn encode(spec: &ArraySpec) -> proto::ArraySpec {
    let run = Some(Wire::LoadedExecutableExecuteRequest(Default::default()));
    let (reply_to, _) =
        byway_ifrt::parse(proto::IfrtRequest { request_metadata: None, request: run });
    let results = [(Handle(1), Arc::new(spec.clone()))];
    match Responder::default().respond(reply_to, Ok(Response::FirstRun(&results, None))).response {
        Some(WireResponse::LoadedExecutableExecuteResponse(mut response)) => {
            let proto::execute_response::Output { dtype, shape, sharding, .. } =
                response.outputs.remove(0);
            proto::ArraySpec { dtype, shape, sharding }
        }
        other => panic!("{other:?} does not answer a run"),
    }
}

fn reshard(spec: &ArraySpec) -> Wire {
    let (array_specs, result_handles) = (vec![encode(spec)], vec![RESULT]);
    Wire::ReshardArraysRequest(proto::Respec { array_specs, result_handles, ..Default::default() })
}

fn upload(spec: &ArraySpec) -> Wire {
    let (array_spec, shards) = (encode(spec), 0..spec.devices().len() as i64);
    let dims =
        spec.shard_spec().map_or(Vec::new(), |s| s.shape.iter().map(|&n| n as i64).collect());
    let buffer = |shard: i64| make_arrays::HostBuffer {
        dtype: array_spec.dtype,
        shape: Some(proto::Shape { dims: dims.clone() }),
        host_buffer_handle: shard as u64,
        byte_strides: None,
    };
    let indices = |shard| make_arrays::ShardIndices { indices: vec![shard] };
    let spec = make_arrays::Spec {
        host_buffers: shards.clone().map(buffer).collect(),
        addressable_shard_indices: shards.map(indices).collect(),
        array_spec: Some(array_spec),
    };
    let request = proto::MakeArrays { specs: vec![spec], array_handles: vec![RESULT] };
    Wire::MakeArraysFromHostBufferShardsRequest(request)
}

/// Both forms of the plan that takes shard `n` from input `n % inputs`.
fn remaps(spec: &ArraySpec, inputs: usize) -> [Wire; 2] {
    let shards = spec.devices().len();
    let mapping = |input: usize| Mapping {
        in_array: input as i32,
        to_start: vec![input as i64],
        to_end: vec![shards as i64],
        to_step: vec![inputs as i64],
        ..Default::default()
    };
    let devices = |input: usize| {
        let device_ids =
            spec.devices()[input..].iter().step_by(inputs).map(|d| d.0 as i32).collect();
        InputDevices { in_array: input as i32, device_list: Some(proto::DeviceList { device_ids }) }
    };
    let used = 0..inputs.min(shards);
    let output =
        InputDevicesForOutput { out_array: 0, input_devices: used.clone().map(devices).collect() };
    let base = proto::RemapPlan { output_specs: vec![encode(spec)], ..Default::default() };
    let plans = [
        proto::RemapPlan { mappings: used.map(mapping).collect(), ..base.clone() },
        proto::RemapPlan { input_devices_for_output: vec![output], ..base },
    ];
    plans.map(|plan| {
        let (plan, result_handles) = (Some(plan), vec![RESULT]);
        Wire::RemapArraysRequest(proto::Remap { plan, result_handles, ..Default::default() })
    })
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_spec_that_a_client_sends_back_is_the_same(spec in specs()) {
        let Request::Regroup { how: Regroup::Reshard(specs), .. } = parse(reshard(&spec)) else {
            panic!("it was refused");
        };
        prop_assert_eq!(specs, [spec]);
    }

    #[test]
    fn both_forms_of_a_remap_plan_name_the_same_sources(spec in specs(), inputs in 1..4usize) {
        let sources: Vec<_> = (0..spec.devices().len()).map(|shard| shard % inputs).collect();
        for request in remaps(&spec, inputs) {
            let Request::Regroup { how: Regroup::Remap(outputs), .. } = parse(request) else {
                panic!("it was refused");
            };
            prop_assert_eq!(outputs, [(spec.clone(), sources.clone())]);
        }
    }

    #[test]
    fn a_damaged_request_that_is_refused_still_names_its_results(spec in specs(), damage in damage()) {
        for request in [reshard(&spec), upload(&spec)].into_iter().chain(remaps(&spec, 2)) {
            let request = proto::IfrtRequest { request_metadata: None, request: Some(request) };
            let bytes = damaged(request.encode_to_vec(), &damage);
            let Ok(request) = proto::IfrtRequest::decode(&bytes[..]) else { continue };
            let promised = match request.request.clone() {
                Some(Wire::ReshardArraysRequest(reshard)) => reshard.result_handles,
                Some(Wire::RemapArraysRequest(remap)) => remap.result_handles,
                Some(Wire::MakeArraysFromHostBufferShardsRequest(make)) => make.array_handles,
                _ => continue,
            };
            let named = match byway_ifrt::parse(request).1 {
                Request::Regroup { results, .. } | Request::Fail { results, .. } => results,
                Request::Upload(uploads) => uploads.iter().map(|upload| upload.result).collect(),
                other => panic!("it became {other:?}"),
            };
            prop_assert_eq!(named, promised.into_iter().map(Handle).collect::<Vec<_>>());
        }
    }

    #[test]
    fn strings_come_back_as_they_went(strings: Vec<Vec<u8>>) {
        let strings: Vec<_> = strings.into_iter().map(Into::into).collect();
        prop_assert_eq!(decode_strings(encode_strings(strings.clone())), Ok(strings));
    }
}
