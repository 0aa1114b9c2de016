"""jaxlib's CPU client as a worker's engine. `crates/worker/src/engine.rs` states the contract.

All of this is private API of jaxlib, which is why `prepare` checks its version. An array here is
all local shards of one value. jaxlib never compares its aval and sharding with a program, so it
has the aval of one shard and claims to be replicated.
"""

import functools
import gc
import math
import os
import pickle
import platform
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib.version
import numpy as np
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jax._src.sharding_impls import GSPMDSharding
from jax.core import ShapedArray
from jaxlib import _jax, cpu_sparse, xla_client
from jaxlib.mlir import ir

from byway import _buffer_callbacks, _native
from byway._worker import processor, shards
from byway._worker.shards import Lease, Spec

# A module, its compile options, the cluster's ids of its devices, and its number of replicas.
type Source = tuple[bytes, bytes, list[int], int]

# A queue on the controller, a group of callbacks of the client that reads it, and their number.
type Callbacks = tuple[int, int, int]

# The controller decides when a collective has failed. XLA's own limits would also end honest
# waits for a slow device, and one of them by ending the process.
_PATIENT_FLAGS = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=604800",
    "--xla_cpu_collective_call_terminate_timeout_seconds=604800",
)

# XLA's CPU client has no `AllocateBuffer`, so a callback that writes nothing stands in for it.
_ALLOCATOR = """
func.func @main() -> (tensor<{size}xui8> {{mhlo.memory_kind = "{memory}"}}) {{
  %0 = stablehlo.custom_call @xla_buffer_python_cpu_callback()
    {{api_version = 4 : i32, backend_config = {{index = 0 : ui64}}}} : () -> tensor<{size}xui8>
  return %0 : tensor<{size}xui8>
}}
"""

_REPLICATED = xla_client.HloSharding.replicate()


def load(_: str, devices: int | None, share: tuple[int, int]) -> tuple[str, int]:
    """Returns what all workers must agree on, and the number of this one's devices."""
    version = prepare()
    os.environ["XLA_FLAGS"] = " ".join((*_PATIENT_FLAGS, os.environ.get("XLA_FLAGS", "")))
    return f"jaxlib {version} cpu ({processor.instruction_set()})", devices or 1


def prepare() -> str:
    """Prepares this process for any platform, and returns the version of jaxlib."""
    version = jaxlib.version.__version__
    if not re.match(r"0\.12\.|0\.11\.2(\D|$)", version):
        raise RuntimeError(f"a worker needs jaxlib 0.12.x or 0.11.2, and this is jaxlib {version}")
    os.environ.update(_native.bypass_proxy("byway-store"))
    _jax.set_tracebacks_enabled(False)
    # JAX does this while it lowers, which happens in the client. Without it LAPACK calls crash.
    from jaxlib.cpu import _lapack

    _lapack.initialize()
    # `jax.experimental.sparse` registers these, and `import jax` all other kernels of JAX's own.
    linalg.register_module_custom_calls(cpu_sparse)
    gc.freeze()
    return version


def collect_garbage() -> None:
    _jax.collect_garbage()


def make_client(place: _native.Place) -> Any:
    """A CPU client that knows all devices of the cluster, in the order of their ids."""
    counts = place.device_counts
    if len(counts) == 1:
        # Without Gloo, collectives among local devices are several times faster.
        return xla_client.make_cpu_client(num_devices=counts[0])
    # It is never connected, so it sends no heartbeats and outlives any peer.
    store = _jax.get_distributed_runtime_client(
        place.store, place.node, shutdown_on_destruction=False
    )
    return xla_client.make_cpu_client(
        distributed_client=store,
        node_id=place.node,
        num_nodes=len(counts) + 1,
        collectives=_jax.make_gloo_tcp_collectives(store, place.ip),
        num_devices=counts[place.worker],
    )


class Description(NamedTuple):
    """What the extension needs to know of a compiled program."""

    module: bytes
    binary: bytes | None
    parameter_shardings: list[bytes] | None
    result_shardings: list[bytes] | None
    result_memories: list[str]
    memory_stats: list[tuple[str, int]]
    fingerprint: bytes


class Running:
    """A launch that has not ended."""

    __slots__ = ("_results", "wait")

    def __init__(self, token: Any, results: list[Any]) -> None:
        # Not a result: a later launch may be given that, and delete it.
        self.wait = token.block_until_ready
        self._results = results

    def check(self) -> None:
        for shard in self._results[0]._arrays if self._results else ():
            if shard.is_ready():
                shard.block_until_ready()


class Caller:
    """The launch whose callbacks an executable is making. XLA does not tell a callback that."""

    __slots__ = ("launch_id", "token")

    def __init__(self) -> None:
        self.launch_id = 0
        self.token: Any = None

    def begin(self, launch_id: int) -> None:
        if self.token is not None:
            with suppress(jax.errors.JaxRuntimeError):
                self.token.block_until_ready()
        self.launch_id, self.token = launch_id, None


class Loaded(NamedTuple):
    """An executable, with its caller if it has callbacks."""

    executable: Any
    caller: Caller | None = None


class Program:
    """A loaded executable whose results stay whole."""

    __slots__ = ("_caller", "_failures", "_handlers", "executable")

    def __init__(self, loaded: Loaded, handlers: list[Any], failures: list[str]) -> None:
        self.executable, self._caller = loaded
        self._handlers = handlers
        self._failures = failures

    def launch(self, args: list[Any], launch_id: int) -> tuple[list[Any], Running | None]:
        if self._caller:
            self._caller.begin(launch_id)
        self._failures.clear()
        outcome = self.executable.execute_sharded(args, True, launch_id)
        token = outcome.consume_token()
        if self._caller:
            self._caller.token = token
        results = outcome.consume_with_handlers(self._handlers)
        if results and results[0].is_ready():
            # A failed array is ready too, and only waiting raises its error.
            token.block_until_ready()
            return results, None
        return results, Running(token, results)


class Engine:
    """One epoch's client."""

    _program_type = Program

    def __init__(self, place: _native.Place) -> None:
        self._place = place
        self._client, self._devices = self._connect()
        # What callbacks have raised since the last launch began.
        self._failures: list[str] = []
        self._sharding = functools.lru_cache(maxsize=1024)(_replicated)
        self._allocator = functools.lru_cache(maxsize=256)(self._compile_allocator)

    def info(self) -> tuple[str, str, str, str]:
        client = self._client
        return client.platform, client.platform_version, self._devices[0].device_kind, target()

    def attributes(self) -> list[tuple[str, str | int]]:
        return []

    def own_memory(self) -> int | None:
        return None

    def compile(self, source: Source) -> tuple[Loaded, Description]:
        executable = self._compile(source, ())
        try:
            binary = executable.serialize()
        except jax.errors.JaxRuntimeError:
            binary = None
        stats = executable.get_compiled_memory_stats()
        numbers = ((name, getattr(stats, name)) for name in dir(stats) if name[0] != "_")
        return Loaded(executable), Description(
            module=executable.hlo_modules()[0].as_serialized_hlo_module_proto(),
            binary=binary,
            parameter_shardings=_serialize(executable.get_parameter_shardings()),
            result_shardings=_serialize(executable.get_output_shardings()),
            result_memories=executable.get_output_memory_kinds()[0],
            memory_stats=[(name, number) for name, number in numbers if isinstance(number, int)],
            fingerprint=executable.fingerprint or b"",
        )

    def load(self, source: Source, binary: bytes | None, callbacks: Callbacks | None) -> Loaded:
        queue, group, count = callbacks or (0, 0, 0)
        caller = Caller() if count else None
        stand_ins = [
            functools.partial(_call_back, self._place, self._failures, caller, queue, group, index)
            for index in range(count)
        ]
        if binary is not None:
            try:
                devices = self._device_list(source)
                executable = self._client.deserialize_executable(binary, devices, None, stand_ins)
                return Loaded(executable, caller)
            except jax.errors.JaxRuntimeError as error:
                print(f"compiling a program that did not load: {error}", file=sys.stderr)
        return Loaded(self._compile(source, stand_ins), caller)

    def bind(self, loaded: Loaded, results: list[Spec]) -> Program:
        devices = tuple(loaded.executable.local_devices())
        handlers = [
            _jax.array_result_handler(_aval(spec), self._sharding(devices, spec[2]), True)
            for spec in (results if devices else ())
        ]
        return self._program_type(loaded, handlers, self._failures)

    def inspect(self, program: Program) -> tuple[str, list[tuple[str, float]]]:
        costs = program.executable.cost_analysis().items()
        return program.executable.get_hlo_text(), [(name, float(cost)) for name, cost in costs]

    def adopt(
        self,
        spec: Spec,
        layout: list[int] | None,
        data: list[tuple[int, _native.SharedBytes]],
        copy: bool,
    ) -> Any:
        aval, parts = _aval(spec), []
        # One at a time: under a sharding that claims to be replicated, all would get the first.
        for device, shard in data:
            value, devices = shards.view(spec, shard), (self._devices[device],)
            if layout is not None:
                value = self._arrange(value, layout)
            sharding = self._sharding(devices, spec[2])
            parts.append(
                _jax.batched_device_put(
                    aval, sharding, [value], devices, force_copy=copy, enable_x64=True
                )
            )
        return self._join(aval, parts)

    def allocate(self, spec: Spec, devices: list[int]) -> tuple[Any, list[int]]:
        """An array whose memory is XLA's own and still untouched, and the address of each shard."""
        aval, parts = _aval(spec), []
        for device in devices:
            program = self._allocator(device, aval.size * aval.dtype.itemsize, spec[2])
            ((memory,),) = program.execute_sharded([]).disassemble_into_single_device_arrays()
            sharding = self._sharding((self._devices[device],), spec[2])
            parts.append(memory.block_until_ready()._rewrap_with_aval_and_sharding(aval, sharding))
        return self._join(aval, parts), [part.unsafe_buffer_pointer() for part in parts]

    def lend(self, array: Any, index: int, spec: Spec, is_dense: bool) -> Lease:
        shard = array._arrays[index]
        shard.block_until_ready()
        if not is_dense:
            return shards.lend_copy(shard._single_device_array_to_np_array_did_copy()[0])
        size = shards.dtype_named(spec[0]).itemsize * math.prod(spec[1])
        # Unlike a NumPy view, the raw buffer does not keep the client alive.
        return shard.unsafe_raw_buffer(), shard.unsafe_buffer_pointer(), size

    def assemble(self, spec: Spec, picks: list[tuple[Any, int]]) -> Any:
        return self._join(_aval(spec), [array._arrays[index] for array, index in picks])

    def duplicate(self, array: Any) -> Any:
        parts = array._arrays
        copies = _jax.batched_copy_array_to_devices_with_sharding(
            parts,
            [part.sharding._internal_device_list for part in parts],
            [part.sharding for part in parts],
            [_jax.ArrayCopySemantics.ALWAYS_COPY] * len(parts),
        )
        return self._join(array.aval, copies)

    def check(self, running: Running | None) -> None:
        # A program with callbacks runs inside `execute_sharded`, where it has no results to ask.
        for failure in self._failures:
            raise RuntimeError(failure)
        if running is not None:
            running.check()

    def poison(self, launch_id: int) -> None:
        for device in self._client.local_devices():
            device.poison_execution(launch_id, "the launch was aborted")

    def retire(self) -> None:
        """Drops the client, which has cycles with its devices."""
        vars(self).clear()
        gc.collect()
        _jax.collect_garbage()

    def _connect(self) -> tuple[Any, list[Any]]:
        """A client, and its devices by the cluster's ids."""
        client = make_client(self._place)
        return client, sorted(client.devices(), key=lambda device: device.id)

    def _arrange(self, value: shards.NDArray, layout: list[int]) -> shards.NDArray:
        """XLA reads an argument in its parameter's layout, whatever the array claims."""
        return value.transpose(layout[::-1]).copy().reshape(value.shape)

    def _adjust(self, options: Any) -> None:
        """Changes a client's compile options as the platform needs."""

    def _join(self, aval: ShapedArray, parts: list[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        devices = tuple(part.sharding._device_assignment[0] for part in parts)
        sharding = self._sharding(devices, parts[0].sharding.memory_kind)
        return _jax.ArrayImpl(aval, sharding, parts, True, True)

    def _device_list(self, source: Source) -> Any:
        return _jax.DeviceList(tuple(self._devices[device] for device in source[2]))

    def _compile_allocator(self, device: int, size: int, memory: str) -> Any:
        devices, options = _jax.DeviceList((self._devices[device],)), _jax.CompileOptions()
        options.device_assignment = _jax.DeviceAssignment.create(np.array([[devices[0].id]]))
        with mlir.make_ir_context():
            module = ir.Module.parse(_ALLOCATOR.format(size=size, memory=memory))
            return self._client.compile_and_load(module, devices, options, [lambda *_: None])

    def _compile(self, source: Source, callbacks: Sequence[Callable[..., Any]]) -> Any:
        module, serialized, _, replicas = source
        devices = self._device_list(source)
        options = _jax.CompileOptions.ParseFromString(serialized)
        ids = np.array([device.id for device in devices]).reshape(replicas, -1)
        options.device_assignment = _jax.DeviceAssignment.create(ids)
        self._adjust(options)
        if not callbacks:
            return self._client.compile_and_load(module, list(devices), options)
        with mlir.make_ir_context() as context:
            parsed = _jax.mlir.deserialize_portable_artifact(module, context)
            return self._client.compile_and_load(parsed, devices, options, callbacks)


def _replicated(devices: tuple[Any, ...], memory: str) -> Any:
    return GSPMDSharding(devices, _REPLICATED, memory_kind=memory)


def _aval(spec: Spec) -> ShapedArray:
    return _cached_aval(spec[0], tuple(spec[1]))


@functools.lru_cache(maxsize=4096)
def _cached_aval(dtype: str, shape: tuple[int, ...]) -> ShapedArray:
    return ShapedArray(shape, shards.dtype_named(dtype))


def _serialize(shardings: list[Any] | None) -> list[bytes] | None:
    return None if shardings is None else [sharding.SerializeToString() for sharding in shardings]


def _call_back(
    place: _native.Place,
    failures: list[str],
    caller: Any,
    queue: int,
    group: int,
    index: int,
    *args: Any,
) -> Any:
    """Stands in for a Python callback, which `byway._patches.callbacks` runs in the client."""
    try:
        call = pickle.dumps((group, index, _buffer_callbacks.detach(args)))
        # The buffers that a callback is to fill hold whatever was in their memory.
        read = _buffer_callbacks.inputs(args)
        key = call if read is None else pickle.dumps((index, read))
        error, results = pickle.loads(place.call_back(queue, call, (caller.launch_id, index, key)))
    except _native.ClusterError as gone:
        error = str(gone)
    if error is not None:
        failures.append(f"a Python callback raised an exception:\n{error}")
        raise RuntimeError(error)
    if (buffers := _buffer_callbacks.outputs(args)) is None:
        return tuple(results)
    for buffer, result in zip(buffers, results, strict=True):
        np.asarray(buffer)[...] = result
    return ()


def target() -> str:
    """Whatever else decides the code that this worker compiles, or how it describes that code."""
    cpu = re.search(r"^(flags|Features)\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    builds = [Path(file).stat().st_mtime_ns for file in (_native.__file__, __file__)]
    return f"{platform.machine()} {cpu and cpu[2]} {os.environ.get('XLA_FLAGS')} {builds}"
