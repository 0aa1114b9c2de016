"""A JAX plugin called `cuda` whose devices are CPUs, for a worker's PYTHONPATH.

byway treats it as it does the real one. It shows nothing of CUDA or NCCL themselves.

The CPU computes a launch's values within the call. The launch then joins the queue of each of its
devices, and counts as finished only when it has had its turn there. These variables set it up:

    SIMULATED_GPU_PLATFORM  the plugin's name, if not `cuda`
    SIMULATED_GPU_SECONDS   how long each launch takes; 0
    SIMULATED_GPU_BANDWIDTH bytes a second to and from the host; unlimited
    SIMULATED_GPU_FOLDER    where it appends each event to the file `events`, as a line of JSON.
                            No launch ends while that folder has a file called `hold`.
"""

import collections
import functools
import json
import os
import threading
import time
import types
from pathlib import Path

import jax
from jax._src import distributed, hardware_utils, lib, xla_bridge
from jax._src.sharding_impls import GSPMDSharding
from jaxlib import _jax, xla_client

GPUS = 4
MEMORY_BYTES = 64 << 20

# Only an allocation of this size or more is checked against the device's memory.
CHECKED_BYTES = 1 << 20

REPLICATED = xla_client.HloSharding.replicate()

NAME = os.environ.get("SIMULATED_GPU_PLATFORM", "cuda")
SECONDS = float(os.environ.get("SIMULATED_GPU_SECONDS", "0"))
BANDWIDTH = float(os.environ.get("SIMULATED_GPU_BANDWIDTH", "inf"))
FOLDER = os.environ.get("SIMULATED_GPU_FOLDER")

# jaxlib's own, which the simulation wraps.
put = _jax.batched_device_put
to_numpy = _jax.ArrayImpl._single_device_array_to_np_array_did_copy

KIND, CAPABILITY, VERSION = {
    "cuda": ("NVIDIA H100 80GB HBM3", "9.0", "simulated cuda 13000"),
    "rocm": ("AMD Instinct MI300X", "gfx942", "simulated rocm 70000"),
    "tpu": ("TPU v5", None, "simulated tpu"),
}[NAME]


def record(event, **details):
    if FOLDER:
        with open(Path(FOLDER, "events"), "a") as events:
            events.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")


class Queues:
    """For each device, the time at which it will have finished all that it has been given."""

    def __init__(self):
        self._lock = threading.Lock()
        self._ends = collections.defaultdict(float)

    def push(self, devices, seconds):
        """Adds work that all these devices do together, and returns its start and end."""
        with self._lock:
            start = max([time.monotonic(), *(self._ends[device] for device in devices)])
            self._ends.update(dict.fromkeys(devices, start + seconds))
        return start, start + seconds

    def is_idle(self, devices):
        return not is_held() and all(self._ends[device] <= time.monotonic() for device in devices)


def is_held():
    return bool(FOLDER) and os.path.exists(f"{FOLDER}/hold")


queues = Queues()


class Token:
    """The end of a launch."""

    def __init__(self, end):
        self._end = end

    def get_token(self, _):
        return self

    def block_until_ready(self):
        time.sleep(max(self._end - time.monotonic(), 0))
        while is_held():
            time.sleep(0.005)


def move(shard, device):
    """A copy on a device of another client."""
    sharding = GSPMDSharding([device], REPLICATED, memory_kind=shard.sharding.memory_kind)
    value = to_numpy(shard)[0]
    return put(shard.aval, sharding, [value], [device], force_copy=True, enable_x64=True)


class Executable:
    def __init__(self, cpu, client, devices, binary=None):
        # One that was deserialized would lose its kernels if it were serialized again.
        self._binary = binary
        self._cpu, self._client, self._ids = cpu, client, [device.id for device in devices]
        self._devices, self._twin = cpu.local_devices(), (None, None)
        stats = cpu.get_compiled_memory_stats()
        is_offloaded = "device" not in cpu.get_output_memory_kinds()[0]
        self._growth = 0 if is_offloaded else stats.output_size_in_bytes - stats.alias_size_in_bytes

    def __getattr__(self, name):
        return getattr(self._cpu, name)

    def execute_sharded(self, args, with_tokens=False, launch_id=0):
        self._client.admit(self._devices, self._growth)
        if self._client.is_renewed and len(self._ids) > len(self._devices):
            outcome = self._compute_on_twin(args, launch_id)
        else:
            outcome = self._cpu.execute_sharded(args, True, launch_id)
            outcome.consume_token().block_until_ready()
        ids = [device.id for device in self._devices]
        start, end = queues.push(ids, SECONDS)
        record("launch", devices=ids, start=start, end=end)
        return types.SimpleNamespace(
            consume_token=lambda: Token(end),
            consume_with_handlers=outcome.consume_with_handlers,
            disassemble_into_single_device_arrays=outcome.disassemble_into_single_device_arrays,
        )

    def _compute_on_twin(self, args, launch_id):
        """Unlike NCCL, Gloo connects a list of devices only once, so each epoch has its client."""
        client = self._client.twin()
        by_id = {device.id: device for device in client.devices()}
        if self._twin[0] is not client:
            devices = _jax.DeviceList(tuple(by_id[number] for number in self._ids))
            binary = self._binary or self.serialize()
            self._twin = client, client.deserialize_executable(binary, devices, None)
        local = [by_id[device.id] for device in self._devices]

        def lend(array):
            sharding = GSPMDSharding(local, REPLICATED, memory_kind=array.sharding.memory_kind)
            shards = list(map(move, array._arrays, local))
            return _jax.ArrayImpl(array.aval, sharding, shards, True, True)

        outcome = self._twin[1].execute_sharded(list(map(lend, args)), True, launch_id)
        outcome.consume_token().block_until_ready()
        results = outcome.disassemble_into_single_device_arrays()
        results = [list(map(move, shards, self._devices)) for shards in results]
        return types.SimpleNamespace(
            consume_with_handlers=lambda all: [f(x) for f, x in zip(all, results, strict=True)],
            disassemble_into_single_device_arrays=lambda: results,
        )


class Client:
    _raw_platform = NAME
    platform_version = VERSION

    def __init__(self):
        state, store = distributed.global_state, distributed.global_state.client
        visible = jax.config.read("jax_rocm_visible_devices")
        if NAME != "rocm":
            visible = jax.config.read("jax_cuda_visible_devices")
        print(f"simulating GPUs {visible}", flush=True)
        record("start", visible=visible, flags=os.environ.get("XLA_FLAGS", "").split())
        node, nodes = state.process_id, state.num_processes

        def connect():
            return xla_client.make_cpu_client(
                distributed_client=store,
                node_id=node,
                num_nodes=nodes,
                collectives=store and _jax.make_gloo_tcp_collectives(store, "127.0.0.1"),
                num_devices=len(visible.split(",")),
            )

        self._cpu, self.twin, self._epochs = connect(), functools.cache(connect), 0
        jax.Device.device_kind = property(lambda device: KIND if self._owns(device) else "cpu")
        self._intercept_arrays()
        # Only a plugin's client watches the list of tasks.
        xla_bridge.register_plugin("watcher", library_path=os.environ["CPU_PLUGIN"])
        self._watcher = xla_bridge._backend_factories["watcher"].factory()

    def __getattr__(self, name):
        return getattr(self._cpu, name)

    @property
    def is_renewed(self):
        return self._epochs > 1

    def begin_epoch(self):
        self._epochs += 1
        self.twin.cache_clear()

    def compile_and_load(self, module, devices, options, *args):
        record("compile", overrides=dict(options.env_option_overrides))
        return Executable(
            self._cpu.compile_and_load(module, devices, options, *args), self, devices
        )

    def deserialize_executable(self, binary, devices, *args):
        cpu = self._cpu.deserialize_executable(binary, devices, *args)
        return Executable(cpu, self, devices, binary)

    def admit(self, devices, size):
        """Fails unless each device has room for so many more bytes beside its live arrays."""
        if size < CHECKED_BYTES:
            return
        used = collections.defaultdict(dict)
        for array in self._cpu.live_arrays():
            try:
                for shard in array._arrays if array.sharding.memory_kind == "device" else ():
                    (device,) = shard.sharding.device_set
                    used[device][shard.unsafe_buffer_pointer()] = shard.nbytes
            except (RuntimeError, TypeError):
                # Another thread has donated it.
                continue
        if any(sum(used[device].values()) + size > MEMORY_BYTES for device in devices):
            message = f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {size} bytes."
            raise jax.errors.JaxRuntimeError(message)

    def _owns(self, device):
        return device.client is self._cpu

    def _intercept_arrays(self):
        array = _jax.ArrayImpl
        copy, is_ready = _jax.batched_copy_array_to_devices_with_sharding, array.is_ready

        def on_device(sharding):
            devices = sharding._device_assignment
            return devices if sharding.memory_kind == "device" and self._owns(devices[0]) else ()

        def cross(event, devices, size):
            if devices:
                time.sleep(size / BANDWIDTH)
                record(event, devices=[device.id for device in devices], bytes=size)

        def upload(aval, sharding, *args, **options):
            if devices := on_device(sharding):
                size = aval.size * aval.dtype.itemsize
                self.admit(devices, size)
                cross("upload", devices, size)
            return put(aval, sharding, *args, **options)

        def download(shard):
            cross("download", on_device(shard.sharding), shard.nbytes)
            return to_numpy(shard)

        def copy_between(shards, lists, shardings, semantics):
            offloaded = collections.Counter()
            for shard, sharding in zip(shards, shardings, strict=True):
                if devices := on_device(sharding):
                    self.admit(devices, shard.nbytes)
                    record("copy", devices=[device.id for device in devices], bytes=shard.nbytes)
                else:
                    offloaded[on_device(shard.sharding)] += shard.nbytes
            # A later launch may be donated the sources, so it waits for these copies.
            for devices, size in offloaded.items():
                if ids := [device.id for device in devices]:
                    queues.push(ids, size / BANDWIDTH)
                    record("offload", devices=ids, bytes=size)
            return copy(shards, lists, shardings, semantics)

        def has_ended(value):
            return is_ready(value) and queues.is_idle(d.id for d in on_device(value.sharding))

        _jax.batched_device_put = upload
        _jax.batched_copy_array_to_devices_with_sharding = copy_between
        array._single_device_array_to_np_array_did_copy = download
        array.is_ready = has_ended


def initialize():
    from byway._worker import plugin

    def renew(engine, stock=plugin.Engine.renew):
        stock(engine)
        engine._client.begin_epoch()

    plugin.ABORT_SECONDS, plugin.Engine.renew = 2.0, renew
    if NAME == "cuda":
        lib.cuda_versions = types.SimpleNamespace(cuda_device_count=lambda: GPUS)
    if NAME == "rocm":
        hardware_utils.num_available_amd_gpus = lambda stop_at=None: GPUS
    jax.Device.compute_capability = CAPABILITY
    jax.Device.core_count = 132
    jax.Device.device_memory_bytes_limit = MEMORY_BYTES
    xla_bridge.register_backend_factory(NAME, Client)

    def register(name, handler, platform, *args, **options):
        if name.startswith("byway"):
            _jax.register_custom_call_target(name, handler, "Host", *args, **options)

    xla_client.register_custom_call_handler(NAME.upper(), register)
