//! Responses of the session stream.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{ArraySpec, DType, DeviceList};
use byway_protocol::{Code, Compiled, Error, Handle, Inspection, Result};

use crate::proto::attribute_map::value::Value;
use crate::proto::ifrt_response::Response as Wire;
use crate::proto::{self, metadata_response};
use crate::responder::{DELETION_FUTURE, Kind, READY_FUTURE};
use crate::{Cluster, array, init};

/// What a request is answered with.
#[derive(Debug)]
pub enum Response<'a> {
    /// It succeeded, and the client knows all that it needs.
    Done,
    /// The cluster, and the secret by which host buffers find this session.
    Init(&'a Cluster, u64),
    /// Whether an array was deleted.
    Deleted(bool),
    /// A hash of each array.
    Hashes(Vec<u64>),
    /// A new executable, or the metadata of one.
    Executable(Handle, &'a ExecutableInfo),
    /// The results of an executable's first run, and the handle of its status.
    FirstRun(&'a [(Handle, Arc<ArraySpec>)], Option<Handle>),
    /// An executable's text and costs.
    Inspection(Inspection),
    /// The first devices of the cluster as an assignment of so many replicas and partitions.
    Assignment(u32, u32),
    /// The default layout of an array of this dtype and rank.
    Layout(DType, usize),
}

/// What a client learns about an executable.
#[derive(Debug, Clone)]
pub struct ExecutableInfo {
    /// Its name.
    pub name: String,
    /// The devices of its arguments. There must be one, or the client takes a failure for success.
    pub devices: DeviceList,
    /// What XLA said about it, if it is an XLA program.
    pub compiled: Option<Arc<Compiled>>,
    /// The arguments that it consumes.
    pub donated: Vec<u32>,
}

pub fn status(error: &Error) -> proto::Status {
    proto::Status { code: error.code as i32, message: error.message.to_string() }
}

pub fn attributes(entries: impl IntoIterator<Item = (String, Value)>) -> proto::AttributeMap {
    let entry = |(name, value)| (name, proto::attribute_map::Value { value: Some(value) });
    proto::AttributeMap { attributes: entries.into_iter().map(entry).collect() }
}

pub fn encode(kind: Kind, result: Result<Response<'_>>) -> Result<Wire> {
    // The client mishandles an error of these two unless it sits inside the response.
    let response = match (kind, result) {
        (Kind::Costs, Err(error)) => {
            return Ok(costs(proto::cost_response::Result::Status(status(&error))));
        }
        (Kind::Text, Err(error)) => {
            return Ok(text(proto::text_response::Result::Status(status(&error))));
        }
        (_, result) => result?,
    };
    Ok(match (kind, response) {
        (_, Response::Done) => return done(kind),
        (_, Response::Init(cluster, secret)) => Wire::InitResponse(init::encode(cluster, secret)),
        (_, Response::Deleted(deleted)) => {
            Wire::IsArrayDeletedResponse(proto::IsDeletedResponse { deleted })
        }
        (_, Response::Hashes(hashes)) => Wire::HashValuesResponse(proto::Hashes { hashes }),
        (Kind::Compile, Response::Executable(handle, info)) => compiled(handle, info),
        (_, Response::Executable(_, info)) => {
            Wire::LoadedExecutableMetadataResponse(metadata(info))
        }
        (_, Response::FirstRun(results, status)) => first_run(results, status),
        (Kind::Costs, Response::Inspection(inspection)) => {
            let entries = inspection.costs.into_iter().map(|(k, v)| (k, Value::FloatValue(v)));
            costs(proto::cost_response::Result::Attributes(attributes(entries)))
        }
        (_, Response::Inspection(inspection)) => {
            text(proto::text_response::Result::HumanReadableProgramText(inspection.text))
        }
        (_, Response::Assignment(replicas, partitions)) => assignment(replicas, partitions),
        (_, Response::Layout(dtype, rank)) => layout(dtype, rank),
    })
}

fn done(kind: Kind) -> Result<Wire> {
    let (empty, one, many) =
        (proto::Empty {}, proto::OneArray::default(), proto::Arrays::default());
    Ok(match kind {
        Kind::CheckFuture | Kind::CheckDeletion => Wire::CheckFutureResponse(empty),
        Kind::MakeArray => Wire::MakeArrayFromHostBufferResponse(one),
        Kind::MakeArrays => Wire::MakeArraysFromHostBufferShardsResponse(many),
        Kind::MakeErrors => Wire::MakeErrorArraysResponse(many),
        Kind::Assemble => Wire::AssembleArrayFromSingleDeviceArraysResponse(one),
        Kind::Disassemble => Wire::DisassembleIntoSingleDeviceArraysResponse(many),
        Kind::ReplicatedShard => Wire::FullyReplicatedShardResponse(one),
        Kind::Remap => Wire::RemapArraysResponse(many),
        Kind::Copy => Wire::CopyArraysResponse(many),
        Kind::Reshard => Wire::ReshardArraysResponse(many),
        Kind::Bitcast => Wire::BitcastArraysResponse(many),
        Kind::CopyToHost => Wire::CopyToHostBufferResponse(empty),
        Kind::CheckValues => Wire::CheckValueReadyResponse(empty),
        Kind::Delete => Wire::DeleteArrayResponse(proto::DeleteResponse {
            deletion_future_handle: DELETION_FUTURE,
        }),
        Kind::Destruct => Wire::DestructArrayResponse(empty),
        Kind::Execute => Wire::LoadedExecutableExecuteResponse(Default::default()),
        Kind::Unload => Wire::LoadedExecutableDestructResponse(empty),
        Kind::FetchResult => Wire::LoadedExecutableFetchExecuteResultResponse(empty),
        Kind::Cancel => Wire::CancelExecutionResponse(empty),
        other => {
            return Err(Error::new(Code::Unknown, format!("no answer to a {other:?} request")));
        }
    })
}

fn costs(result: proto::cost_response::Result) -> Wire {
    Wire::LoadedExecutableCostAnalysisResponse(proto::CostResponse { result: Some(result) })
}

fn text(result: proto::text_response::Result) -> Wire {
    let response = proto::TextResponse { result: Some(result) };
    Wire::LoadedExecutableHumanReadableProgramTextResponse(response)
}

fn compiled(handle: Handle, info: &ExecutableInfo) -> Wire {
    let devices = array::encode_devices(&info.devices);
    Wire::CompileResponse(proto::CompileResponse {
        loaded_executable_handle: handle.0,
        name: info.name.clone(),
        num_devices: devices.len() as i32,
        addressable_device_ids: devices.clone(),
        fingerprint_value: info.compiled.as_ref().map(|compiled| compiled.fingerprint.clone()),
        ready_future_handle: Some(READY_FUTURE),
        device_ids: devices,
    })
}

fn metadata(info: &ExecutableInfo) -> proto::MetadataResponse {
    let donated = metadata_response::Donated { donated_input_indices: info.donated.clone() };
    let base =
        proto::MetadataResponse { donated_input_indices: Some(donated), ..Default::default() };
    let Some(compiled) = &info.compiled else { return base };
    let shardings = |list: &Option<Vec<Bytes>>| {
        list.clone().map(|shardings| metadata_response::Shardings { shardings })
    };
    let layouts = |list: &[Bytes]| Some(metadata_response::Layouts { layouts: list.to_vec() });
    let results = compiled.signature.results.iter();
    let memory_kinds = results.map(|port| port.spec.memory.name().to_owned()).collect();
    let stats = memory_stats(&compiled.memory_stats);
    proto::MetadataResponse {
        parameter_shardings: shardings(&compiled.parameter_shardings),
        output_shardings: shardings(&compiled.result_shardings),
        output_memory_kinds: Some(metadata_response::OutputMemoryKinds {
            memory_kind_lists: vec![metadata_response::MemoryKinds { memory_kinds }],
        }),
        parameter_layouts_list: layouts(&compiled.parameter_layouts),
        output_layouts_list: layouts(&compiled.result_layouts),
        size_of_generated_code_in_bytes: stats.generated_code_size_in_bytes,
        compiled_memory_stats: Some(stats),
        ..base
    }
}

fn memory_stats(named: &[(String, i64)]) -> proto::CompiledMemoryStats {
    let stat = |name: &str| named.iter().find(|entry| entry.0 == name).map_or(0, |entry| entry.1);
    macro_rules! by_name {
        ($($field:ident)+) => { proto::CompiledMemoryStats { $($field: stat(stringify!($field)),)+ } };
    }
    by_name! {
        generated_code_size_in_bytes argument_size_in_bytes output_size_in_bytes
        alias_size_in_bytes temp_size_in_bytes host_generated_code_size_in_bytes
        host_argument_size_in_bytes host_output_size_in_bytes host_alias_size_in_bytes
        host_temp_size_in_bytes peak_memory_in_bytes total_allocation_bytes
        indefinite_allocations peak_unpadded_heap_bytes
    }
}

fn first_run(results: &[(Handle, Arc<ArraySpec>)], status: Option<Handle>) -> Wire {
    let output = |(handle, spec): &(Handle, Arc<ArraySpec>)| proto::execute_response::Output {
        dtype: Some(proto::DType { kind: spec.dtype().ifrt_kind() }),
        shape: array::encode_shape(spec.shape()),
        sharding: Some(array::encode_sharding(spec)),
        array_handle: handle.0,
    };
    Wire::LoadedExecutableExecuteResponse(proto::ExecuteResponse {
        status_handle: status.map_or(0, |handle| handle.0),
        outputs: results.iter().map(output).collect(),
    })
}

fn assignment(replicas: u32, partitions: u32) -> Wire {
    let partition = |partition: u32| proto::device_assignment::ComputationDevice {
        replica_device_ids: (0..replicas).map(|r| (r * partitions + partition).into()).collect(),
    };
    Wire::GetDefaultDeviceAssignmentResponse(proto::AssignmentResponse {
        device_assignment: Some(proto::DeviceAssignment {
            replica_count: replicas as i32,
            computation_count: partitions as i32,
            computation_devices: (0..partitions).map(partition).collect(),
        }),
    })
}

fn layout(dtype: DType, rank: usize) -> Wire {
    let order: Vec<String> = (0..rank).rev().map(|axis| axis.to_string()).collect();
    let packing = if dtype.is_packed() { format!(":E({})", dtype.bits()) } else { String::new() };
    let serialized_pjrt_layout = format!("{{{}{packing}}}", order.join(",")).into();
    Wire::GetDefaultLayoutResponse(proto::LayoutResponse { serialized_pjrt_layout })
}
