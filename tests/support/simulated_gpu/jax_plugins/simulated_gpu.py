"""A JAX plugin called `cuda` whose devices are CPUs, for a worker's PYTHONPATH.

byway treats it as it does the real one. It shows nothing of CUDA or NCCL themselves.
"""

import os
import types

import jax
from jax._src import distributed, lib, xla_bridge
from jaxlib import _jax, xla_client

GPUS = 4


class Client:
    _raw_platform = "cuda"
    platform_version = "simulated cuda 13000"

    def __init__(self):
        state, store = distributed.global_state, distributed.global_state.client
        visible = xla_bridge.CUDA_VISIBLE_DEVICES.value
        print(f"simulating GPUs {visible}", flush=True)
        self._cpu = xla_client.make_cpu_client(
            distributed_client=store,
            node_id=state.process_id,
            num_nodes=state.num_processes,
            collectives=store and _jax.make_gloo_tcp_collectives(store, "127.0.0.1"),
            num_devices=len(visible.split(",")),
        )
        jax.Device.device_kind = property(
            lambda device: "NVIDIA H100 80GB HBM3" if device.client is self._cpu else "cpu"
        )
        # Only a plugin's client watches the list of tasks.
        xla_bridge.register_plugin("watcher", library_path=os.environ["CPU_PLUGIN"])
        self._watcher = xla_bridge._backend_factories["watcher"].factory()

    def __getattr__(self, name):
        return getattr(self._cpu, name)


def initialize():
    from byway._worker import plugin

    plugin.ABORT_SECONDS = 2.0
    lib.cuda_versions = types.SimpleNamespace(cuda_device_count=lambda: GPUS)
    jax.Device.compute_capability = "9.0"
    jax.Device.core_count = 132
    jax.Device.device_memory_bytes_limit = 64 << 20
    xla_bridge.register_backend_factory("cuda", Client)

    def register(name, handler, platform, *args, **options):
        if name.startswith("byway"):
            _jax.register_custom_call_target(name, handler, "Host", *args, **options)

    xla_client.register_custom_call_handler("CUDA", register)
