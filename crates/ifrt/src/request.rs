//! Requests of the session stream, as checked types.

use byway_array::{DType, MemoryKind, Shape};
use byway_protocol::{Code, Error, Execute, Handle, HostPart, Regroup, Result, Ticket, Upload};

use crate::program::{self, unsupported};
use crate::proto::ifrt_request::Request as Wire;
use crate::responder::{Kind, READY_FUTURE, ReplyTo};
use crate::{ProgramSource, array, proto};

const DONATE_INPUT: i32 = 3;
const PHYSICAL_HASH: i32 = 1;

/// What a client asks for.
#[derive(Debug)]
pub enum Request {
    /// Describe the cluster.
    Init,
    /// Nothing but an answer: the future is always ready, or the request only a hint.
    Acknowledge,
    /// Make arrays from host buffers.
    Upload(Vec<Upload>),
    /// Copy an array into a host buffer.
    Download {
        /// A single shard, or a replicated array.
        array: Handle,
        /// The name under which the client will look the bytes up.
        host_buffer: Handle,
        /// The byte strides that it wants.
        strides: Option<Vec<usize>>,
    },
    /// Make arrays from other arrays.
    Regroup {
        /// The old arrays.
        inputs: Vec<Handle>,
        /// The new ones.
        results: Vec<Handle>,
        /// Whether the old ones count as deleted afterwards.
        donate: bool,
        /// What to make.
        how: Regroup,
    },
    /// Answer when these arrays have their values.
    Wait(Vec<Handle>),
    /// Give a hash of each array's value.
    Hash {
        /// The arrays.
        arrays: Vec<Handle>,
        /// Whether it also depends on how they are cut into shards.
        with_sharding: bool,
    },
    /// Free these arrays' data, and keep their handles.
    Delete(Vec<Handle>),
    /// Forget these handles.
    Destruct(Vec<Handle>),
    /// Say whether an array was deleted.
    IsDeleted(Handle),
    /// Make an executable.
    Compile(ProgramSource),
    /// Describe an executable.
    Metadata(Handle),
    /// Give an executable's cost analysis or its text, whichever the request asked for.
    Inspect(Handle),
    /// Forget an executable.
    Unload(Handle),
    /// Run an executable.
    Execute(Execute),
    /// Answer when the execution with this status handle has ended.
    FetchStatus(Handle),
    /// Give the default device assignment.
    DefaultAssignment {
        /// Its number of replicas.
        replicas: u64,
        /// Its number of partitions.
        partitions: u64,
    },
    /// Give the default layout of an array of this dtype and rank.
    DefaultLayout(DType, usize),
    /// Make arrays that hold an error. A request that does not parse becomes one of these, since
    /// the client does not wait for most answers and would never see the reason otherwise.
    Fail {
        /// The handles that the client now takes for valid.
        results: Vec<Handle>,
        /// The host buffers that it is uploading in vain.
        host_buffers: Vec<Handle>,
        /// What they hold.
        error: Error,
        /// Whether this is what the client asked for, so that the request itself succeeds.
        intended: bool,
    },
}

/// Checks a request, and gives what its answer must say about it.
pub fn parse(request: proto::IfrtRequest) -> (ReplyTo, Request) {
    let metadata = request.request_metadata.unwrap_or_default();
    let kind = request.request.as_ref().map_or(Kind::Refused, Kind::of);
    let reply_to = ReplyTo { op: metadata.op_id, context: metadata.user_context_id, kind };
    let (mut results, mut host_buffers) = (Vec::new(), Vec::new());
    let request = match request.request {
        Some(wire) => check(wire, &mut results, &mut host_buffers),
        None => Err(unsupported("this kind of request: upgrade byway")),
    };
    let failed = |error| Request::Fail { results, host_buffers, error, intended: false };
    (reply_to, request.unwrap_or_else(failed))
}

/// Fills `results` and `host_buffers` before anything can fail.
fn check(wire: Wire, results: &mut Vec<Handle>, host_buffers: &mut Vec<Handle>) -> Result<Request> {
    let mut regroup = |inputs: &[u64], new: &[u64], semantics: i32, how: Result<Regroup>| {
        *results = handles(new);
        let (how, donate) = (how?, semantics == DONATE_INPUT);
        Ok(Request::Regroup {
            inputs: handles(inputs),
            results: std::mem::take(results),
            donate,
            how,
        })
    };
    Ok(match wire {
        Wire::LoadedExecutableExecuteRequest(run) => {
            let options = run.execute_options.unwrap_or_default();
            Request::Execute(Execute {
                executable: Handle(run.loaded_executable_handle),
                args: handles(&run.args_handles),
                keep: options.non_donatable_input_indices,
                results: handles(&run.result_array_handle),
                wants_status: options.fill_status,
                status: (run.result_status_handle != 0).then_some(Handle(run.result_status_handle)),
                stream: options.execution_stream_id as u64,
                ticket: Ticket(options.launch_id as u32),
            })
        }
        Wire::InitRequest(_) => Request::Init,
        Wire::CheckFutureRequest(check) if check.future_handle > READY_FUTURE + 1 => {
            Request::FetchStatus(Handle(check.future_handle))
        }
        Wire::CheckFutureRequest(_) | Wire::CancelExecutionRequest(_) => Request::Acknowledge,
        Wire::CheckValueReadyRequest(check) => Request::Wait(handles(&check.value_handles)),
        Wire::MakeArrayFromHostBufferRequest(make) => {
            let (result, host_buffer) =
                (Handle(make.array_handle), Handle(make.host_buffer_handle));
            (*results, *host_buffers) = (vec![result], vec![host_buffer]);
            let (dtype, shape, sharding) = (make.dtype, make.shape, make.sharding);
            let spec = array::spec(proto::ArraySpec { dtype, shape, sharding })?;
            if spec.shard_spec()?.shape != *spec.shape() {
                return Err(Error::invalid("one host buffer cannot fill a partitioned array"));
            }
            let (devices, strides) = (spec.devices().to_vec(), array::strides(make.byte_strides)?);
            let parts = vec![HostPart { host_buffer, devices, strides }];
            Request::Upload(vec![Upload { result, spec, parts }])
        }
        Wire::MakeArraysFromHostBufferShardsRequest(make) => {
            *results = handles(&make.array_handles);
            let buffers = make.specs.iter().flat_map(|spec| &spec.host_buffers);
            host_buffers.extend(buffers.map(|buffer| Handle(buffer.host_buffer_handle)));
            if make.specs.len() != results.len() {
                return Err(Error::invalid("the numbers of arrays and handles differ"));
            }
            let uploads = make.specs.into_iter().zip(&*results);
            Request::Upload(
                uploads.map(|(spec, &result)| upload(spec, result)).collect::<Result<_>>()?,
            )
        }
        Wire::MakeErrorArraysRequest(make) => Request::Fail {
            results: handles(&make.array_handles),
            host_buffers: Vec::new(),
            error: error(make.error.unwrap_or_default()),
            intended: true,
        },
        Wire::CopyToHostBufferRequest(copy) => Request::Download {
            array: Handle(copy.array_handle),
            host_buffer: Handle(copy.host_buffer_handle),
            strides: array::strides(copy.byte_strides)?,
        },
        Wire::AssembleArrayFromSingleDeviceArraysRequest(r) => {
            let how = array::shape(r.shape).and_then(|shape| {
                let sharding = array::sharding(r.sharding, &shape)?;
                Ok(Regroup::Assemble(shape, sharding))
            });
            return regroup(
                &r.single_device_array_handles,
                &[r.result_handle],
                r.copy_semantics,
                how,
            );
        }
        Wire::DisassembleIntoSingleDeviceArraysRequest(r) => {
            let how = Ok(Regroup::Disassemble);
            return regroup(&[r.array_handle], &r.result_handles, r.copy_semantics, how);
        }
        Wire::FullyReplicatedShardRequest(r) => {
            let how = Ok(Regroup::FirstShard);
            return regroup(&[r.array_handle], &[r.result_handle], r.copy_semantics, how);
        }
        Wire::RemapArraysRequest(r) => {
            let how = remap(r.plan.unwrap_or_default());
            return regroup(&r.array_handles, &r.result_handles, r.copy_semantics, how);
        }
        Wire::CopyArraysRequest(r) => {
            let devices = (!r.device_ids.is_empty()).then(|| array::device_ids(r.device_ids));
            let memory = r.memory_kind.as_deref().map(MemoryKind::from_name).transpose();
            let how = devices.transpose().and_then(|devices| Ok(Regroup::Copy(devices, memory?)));
            return regroup(&r.array_handles, &r.result_handles, r.copy_semantics, how);
        }
        Wire::ReshardArraysRequest(r) => {
            let how = array::specs(r.array_specs).map(Regroup::Reshard);
            return regroup(&r.array_handles, &r.result_handles, r.copy_semantics, how);
        }
        Wire::BitcastArraysRequest(r) => {
            let how = array::specs(r.array_specs).map(Regroup::Bitcast);
            return regroup(&r.array_handles, &r.result_handles, r.copy_semantics, how);
        }
        Wire::DeleteArrayRequest(batch) => Request::Delete(handles(&batch.array_handle)),
        Wire::DestructArrayRequest(batch) => Request::Destruct(handles(&batch.array_handle)),
        Wire::IsArrayDeletedRequest(one) => Request::IsDeleted(Handle(one.array_handle)),
        Wire::CompileRequest(compile) => Request::Compile(program::parse(compile)?),
        Wire::LoadedExecutableMetadataRequest(one) => {
            Request::Metadata(Handle(one.loaded_executable_handle))
        }
        Wire::LoadedExecutableCostAnalysisRequest(one)
        | Wire::LoadedExecutableHumanReadableProgramTextRequest(one) => {
            Request::Inspect(Handle(one.loaded_executable_handle))
        }
        Wire::LoadedExecutableDestructRequest(one) => {
            Request::Unload(Handle(one.loaded_executable_handle))
        }
        Wire::LoadedExecutableFetchExecuteResultRequest(fetch) => {
            Request::FetchStatus(Handle(fetch.result_status_handle))
        }
        Wire::GetDefaultDeviceAssignmentRequest(get) => Request::DefaultAssignment {
            replicas: get.num_replicas,
            partitions: get.num_partitions,
        },
        Wire::GetDefaultLayoutRequest(get) => {
            Request::DefaultLayout(array::dtype(get.dtype)?, Shape::from_signed(&get.dims)?.len())
        }
        Wire::DeserializeLoadedExecutableRequest(load) => {
            host_buffers.push(Handle(load.serialized_executable_handle));
            return Err(unsupported(
                "serialized executables: compile the program, which it caches",
            ));
        }
        Wire::LoadedHostCallbackPollRequest(_) | Wire::LoadedHostCallbackReturnRequest(_) => {
            return Err(unsupported("host callbacks that use send and receive"));
        }
        Wire::LoadedExecutableMpmdMetadataRequest(_)
        | Wire::LoadedExecutableMpmdCostAnalysisRequest(_) => {
            return Err(unsupported("MPMD executables"));
        }
        Wire::LoadedExecutableDeleteRequest(_) | Wire::LoadedExecutableIsDeletedRequest(_) => {
            return Err(unsupported("deleting an executable whose handle stays"));
        }
        Wire::HashValuesRequest(hash) => Request::Hash {
            arrays: handles(&hash.value_handles),
            with_sharding: hash.hash_mode == PHYSICAL_HASH,
        },
    })
}

fn handles(numbers: &[u64]) -> Vec<Handle> {
    numbers.iter().copied().map(Handle).collect()
}

/// A code that byway never gives out becomes `UNKNOWN`.
fn error(status: proto::Status) -> Error {
    use Code::*;
    let codes = [
        Cancelled,
        InvalidArgument,
        PermissionDenied,
        ResourceExhausted,
        FailedPrecondition,
        Aborted,
        Unimplemented,
        Unavailable,
        DataLoss,
    ];
    let code = codes.into_iter().find(|&code| code as i32 == status.code);
    Error::new(code.unwrap_or(Unknown), status.message)
}

fn upload(wire: proto::make_arrays::Spec, result: Handle) -> Result<Upload> {
    let spec = array::spec(wire.array_spec.unwrap_or_default())?;
    let shard = spec.shard_spec()?;
    if wire.host_buffers.len() != wire.addressable_shard_indices.len() {
        return Err(Error::invalid("the numbers of host buffers and shard lists differ"));
    }
    let device = |&index: &i64| {
        let device = usize::try_from(index).ok().and_then(|index| spec.devices().get(index));
        device.copied().ok_or_else(|| Error::invalid(format!("the array has no shard {index}")))
    };
    let mut parts = Vec::new();
    for (buffer, shards) in wire.host_buffers.into_iter().zip(&wire.addressable_shard_indices) {
        let (dtype, shape) = (array::dtype(buffer.dtype)?, array::shape(buffer.shape)?);
        if dtype != shard.dtype || shape != shard.shape {
            return Err(Error::invalid(format!(
                "a buffer of {dtype}{shape:?} is no shard of {shard}"
            )));
        }
        parts.push(HostPart {
            host_buffer: Handle(buffer.host_buffer_handle),
            devices: shards.indices.iter().map(device).collect::<Result<_>>()?,
            strides: array::strides(buffer.byte_strides)?,
        });
    }
    Ok(Upload { result, spec, parts })
}

/// Both forms of a plan come down to the input that each output shard is taken from.
fn remap(plan: proto::RemapPlan) -> Result<Regroup> {
    let malformed = || Error::invalid("the remap plan does not give each shard one source");
    let specs = array::specs(plan.output_specs)?;
    let mut sources: Vec<Vec<_>> = specs.iter().map(|s| vec![None; s.devices().len()]).collect();
    let mut place = |output: i32, shard: usize, input: i32| {
        let source = sources.get_mut(usize::try_from(output).ok()?)?.get_mut(shard)?;
        source.replace(usize::try_from(input).ok()?).is_none().then_some(())
    };
    for mapping in &plan.mappings {
        for ((&start, &end), &step) in
            mapping.to_start.iter().zip(&mapping.to_end).zip(&mapping.to_step)
        {
            let step = usize::try_from(step).ok().filter(|&step| step > 0).ok_or_else(malformed)?;
            for shard in (start..end).step_by(step) {
                place(mapping.out_array, shard as usize, mapping.in_array).ok_or_else(malformed)?;
            }
        }
    }
    for output in plan.input_devices_for_output.into_iter().filter(|_| plan.mappings.is_empty()) {
        let spec = specs.get(output.out_array as usize).ok_or_else(malformed)?;
        let shard_of: std::collections::HashMap<_, _> = spec.devices().iter().zip(0..).collect();
        for input in output.input_devices {
            for device in array::devices(input.device_list)?.iter() {
                let shard = shard_of.get(device).ok_or_else(malformed)?;
                place(output.out_array, *shard, input.in_array).ok_or_else(malformed)?;
            }
        }
    }
    let sources = sources.into_iter().map(|shards| shards.into_iter().collect::<Option<Vec<_>>>());
    let outputs = specs.into_iter().zip(sources).map(|(spec, shards)| Some((spec, shards?)));
    Ok(Regroup::Remap(outputs.collect::<Option<_>>().ok_or_else(malformed)?))
}
