"""The list of all that the package changes in JAX, Orbax and pathwaysutils.

A patch does what the stock JAX client cannot do on any server, and acts only on a byway backend. It
is one module of this package, with a wrapper for each name that is listed here. The wrapper is
called like that name's last part, less the underscores around it, and takes the stock object as its
first argument. The module's `install` is called after its names are wrapped, and its `adopt` with
each new backend that is a cluster.
"""

from typing import NamedTuple

# The releases of jax that the tests run on, with the jaxlib of the same number.
JAX_RELEASES = ("0.11.2", "0.12.0", "0.12.0.1", "0.12.1", "0.12.2")
OTHER_RELEASES = {"orbax": "orbax-checkpoint 0.12.13", "pathwaysutils": "pathwaysutils 0.1.14"}


class Patch(NamedTuple):
    module: str
    # Each name as `module:attribute`, with the function that must call it for the patch to be
    # reached, unless scripts call it themselves or jaxlib does.
    wraps: dict[str, str | None]
    # Whether a script could get wrong results or lose work without it, and so must not go on.
    is_required: bool = False
    # It is installed as soon as this module has been imported.
    after: str = "jax"


_BRIDGE, _PXLA, _ARRAY = "jax._src.xla_bridge:", "jax._src.interpreters.pxla:", "jax._src.array:"
_COLOCATED = "jax.experimental.colocated_python"
_SERIALIZER = "jax.experimental.array_serialization.tensorstore_impl"
_SERIALIZATION = "orbax.checkpoint._src.serialization."
_HANDLERS = _SERIALIZATION + "jax_array_handlers:"
_NUMPY_HANDLER = _SERIALIZATION + "type_handlers:NumpyHandler."
_PATHWAYS_HANDLER = _SERIALIZATION + "cloud_pathways_array_handler:CloudPathwaysArrayHandler."
_PYTREE_HANDLER = (
    "orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler:BasePyTreeCheckpointHandler."
)
_METADATA = "orbax.checkpoint._src.metadata.metadata_manager:MetadataManager."
_DISPATCHER = "orbax.checkpoint._src.multihost.dispatchers:ColocatedPythonDispatcher."
_ATOMICITY = "orbax.checkpoint._src.path.atomicity_defaults:"
_SPECS = _SERIALIZATION + "tensorstore_utils:"
_FSSPEC = "etils.epath.backend:_FileSystemSpecBackend."
_SAFETENSORS = "orbax.checkpoint.experimental.v1._src.layout.safetensors_layout"
_ELASTIC = "pathwaysutils.elastic.elastic"

PATCHES = (
    Patch(
        "platforms",
        {
            _BRIDGE + "backends": _BRIDGE + "_get_backend_uncached",
            _BRIDGE + "_init_backend": _BRIDGE + "backends",
            _BRIDGE + "devices": None,
            _BRIDGE + "local_devices": None,
            _PXLA + "get_default_device": None,
            "jax._src.dispatch:_device_put_impl": "jax._src.dispatch:_batched_device_put_impl",
        },
        is_required=True,
    ),
    Patch("children", {}, is_required=True),
    Patch("distributed", {"jax._src.distributed:initialize": None}, is_required=True),
    Patch(
        "uploads",
        {
            "jaxlib._jax:batched_device_put": _PXLA + "batched_device_put",
            "jaxlib._jax:shard_args": _PXLA + "_shard_np_array",
            _PXLA + "cc_shard_arg": "jax._src.pjit:_cpp_pjit",
            "jax._src.pjit:_get_fastpath_data": "jax._src.pjit:_cpp_pjit",
            _PXLA + "MeshExecutable.create_cpp_call": "jax._src.stages:Compiled.__call__",
        },
        is_required=True,
    ),
    Patch(
        "compiling",
        {"jax._src.compiler:backend_compile_and_load": "jax._src.compiler:compile_or_get_cached"},
        is_required=True,
    ),
    Patch("launches", {_PXLA + "ExecuteReplicated.__call__": None}, is_required=True),
    Patch(
        "callbacks",
        {
            "jax._src.callback:pure_callback_impl": "jax._src.callback:pure_callback_lowering",
            "jax._src.callback:io_callback_impl": "jax._src.callback:io_callback_lowering",
            "jax._src.debugging:debug_callback_impl": "jax._src.debugging:debug_print_impl",
        },
    ),
    Patch(
        "callback_devices",
        {
            "jax._src.callback:emit_python_callback": "jax._src.callback:io_callback_lowering",
            "jax._src.buffer_callback:_buffer_callback_lowering": None,
        },
    ),
    Patch(
        "effects",
        {
            "jax._src.api:clear_backends": "jax._src.api:clean_up",
            "jax._src.dispatch:RuntimeTokenSet.block_until_ready": "jax._src.api:effects_barrier",
        },
        is_required=True,
    ),
    Patch(
        "transfers",
        {
            _ARRAY + "_array_shard_arg": None,
            _ARRAY + "shard_device_array": _ARRAY + "_array_shard_arg",
            _ARRAY + "shard_sharded_device_array_slow_path": _ARRAY + "_array_shard_arg",
        },
    ),
    Patch(
        "host_views",
        {
            _ARRAY + "ArrayImpl.__array__": None,
            _ARRAY + "ArrayImpl.__dlpack__": None,
            "jaxlib._jax:Client.device_from_local_hardware_id": "jax._src.dlpack:from_dlpack",
            "jaxlib._jax:Device.get_stream_for_external_ready_events": None,
            "jaxlib._jax:dlpack_managed_tensor_to_buffer": "jax._src.dlpack:from_dlpack",
            "jaxlib._jax:hlo_module_cost_analysis": None,
        },
    ),
    Patch("constants", {_PXLA + "MeshExecutable.shard_const_args": None}),
    Patch("pacing", {}),
    Patch("interrupts", {}),
    Patch("flags", {}),
    Patch("output", {}),
    Patch("worker_imports", {}),
    Patch("memory_stats", {"jaxlib._jax:Device.memory_stats": None}),
    Patch("profiler", {"jax._src.profiler:_profiler": None}),
    Patch(
        "colocated",
        {
            _COLOCATED + ".func:make_callable": _COLOCATED + ".api:colocated_python",
            _COLOCATED + ".func:_compile_to_executable": (
                _COLOCATED + ".func:_make_async_execution_fun"
            ),
            _COLOCATED + ".func:_serialize": _COLOCATED + ".func:_compile_to_executable",
        },
        is_required=True,
        after=_COLOCATED,
    ),
    Patch(
        "accelerators",
        {
            _COLOCATED + ".api:colocated_cpu_devices": None,
            _COLOCATED + ".serialization:_get_cpu_device_map": None,
            "jax._src.api:_check_string_compatible_sharding": None,
        },
        after=_COLOCATED,
    ),
    Patch(
        "preemption",
        {"jax.experimental.multihost_utils:reached_preemption_sync_point": None},
        is_required=True,
        after="jax.experimental.multihost_utils",
    ),
    Patch(
        "orbax_preemption",
        {"orbax.checkpoint._src.multihost.multihost:reached_preemption": None},
        is_required=True,
        after="orbax.checkpoint",
    ),
    Patch(
        "orbax",
        {
            _HANDLERS + "ArrayHandler.serialize": None,
            _HANDLERS + "ArrayHandler.deserialize": None,
            _HANDLERS + "SingleReplicaArrayHandler.deserialize": None,
            _PATHWAYS_HANDLER + "serialize": None,
            _PATHWAYS_HANDLER + "deserialize": None,
        },
        after="orbax.checkpoint",
    ),
    Patch(
        "orbax_host_arrays",
        {_NUMPY_HANDLER + "_background_serialize": _NUMPY_HANDLER + "serialize"},
        after="orbax.checkpoint",
    ),
    Patch(
        "orbax_checksums",
        {
            _METADATA + "finalize_async": _PYTREE_HANDLER + "finalize",
            _METADATA + "read_metadata_file": _PYTREE_HANDLER + "restore",
        },
        after="orbax.checkpoint",
    ),
    Patch("orbax_folders", {"etils.epath.gpath:_GPath.glob": None}, after="orbax.checkpoint"),
    Patch(
        "orbax_s3",
        {
            _ATOMICITY + "get_default_temporary_path_class": None,
            _ATOMICITY + "get_item_default_temporary_path_class": None,
            _SPECS + "_use_gcs_driver": _SPECS + "_build_ocdbt_kvstore_tspec",
            _SPECS + "_normalize_path": _SPECS + "_build_ocdbt_kvstore_tspec",
            "orbax.checkpoint._src.path.gcs_utils:get_kvstore_for_gcs": (
                _SPECS + "_build_ocdbt_kvstore_tspec"
            ),
        },
        after="orbax.checkpoint",
    ),
    Patch(
        "s3_paths",
        {
            "etils.epath.gpath:_GPath._backend.fget": None,
            _FSSPEC + "fs": None,
            _FSSPEC + "exists": None,
            _FSSPEC + "isdir": None,
            _FSSPEC + "listdir": None,
            _FSSPEC + "makedirs": None,
            _FSSPEC + "mkdir": None,
            _FSSPEC + "remove": None,
            _FSSPEC + "rename": None,
            _FSSPEC + "replace": None,
            _FSSPEC + "rmtree": None,
        },
        after="orbax.checkpoint",
    ),
    Patch(
        "orbax_colocated",
        {
            _DISPATCHER + "device_to_host": _HANDLERS + "_serialize_arrays_with_dispatcher",
            _DISPATCHER + "to_colocated_python": _DISPATCHER + "dispatch",
        },
        after="orbax.checkpoint",
    ),
    Patch(
        "orbax_safetensors",
        {
            _SAFETENSORS + ":SafetensorsLayout.__init__": None,
            _SAFETENSORS + ":SafetensorsLayout._load": _SAFETENSORS + ":SafetensorsLayout.load",
        },
        after=_SAFETENSORS,
    ),
    Patch(
        "array_serialization",
        {
            _SERIALIZER + ":async_serialize": _SERIALIZER + ":_run_serialization",
            _SERIALIZER + ":async_deserialize": _SERIALIZER + ":_run_deserialization",
            _SERIALIZER + ":_run_deserialization": None,
        },
        after=_SERIALIZER,
    ),
    Patch(
        "downloads",
        {
            _ARRAY + "ArrayImpl._value.fget": None,
            _ARRAY + "ArrayImpl.copy_to_host_async": None,
            _ARRAY + "Shard.__init__": None,
        },
    ),
    Patch("prefetch", {"jax._src.api:copy_to_host_async": None}),
    Patch("packing", {"jax._src.api:device_get": None, _PXLA + "_shard_np_array": None}),
    Patch(
        "pathwaysutils",
        {"pathwaysutils.profiling:monkey_patch_jax": "pathwaysutils._initialize:initialize"},
        after="pathwaysutils",
    ),
    Patch(
        "elastic",
        {_ELASTIC + ":get_active_slice_indices": _ELASTIC + ":wait_for_slices"},
        after=_ELASTIC,
    ),
)
