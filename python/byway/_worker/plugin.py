"""A PJRT plugin, such as JAX's for CUDA, as a worker's engine.

Its devices' memory is not the host's, so shards are copied in and out. A client reserves that
memory, so one lasts as long as the process, and a new epoch renews only its collectives.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jaxlib import _jax

from byway import _native
from byway._worker import cuda, engine, shards
from byway._worker.shards import Lease, Spec

# An aborted launch that has not ended after so many seconds blocks its devices for good.
ABORT_SECONDS = 60.0

# Those that tell a program what it is compiled for, and where. The others differ within a worker.
_ATTRIBUTES = (
    "compute_capability",
    "core_count",
    "device_memory_bytes_limit",
    "device_vendor",
    "shared_memory_per_block_optin",
    "slice_index",
)

_name = ""


def load(platform: str, devices: int | None, share: tuple[int, int]) -> tuple[str, int]:
    """Returns what all workers must agree on, and the number of this one's devices."""
    global _name
    version = engine.prepare()
    _name = "cuda" if platform == "gpu" else platform
    if _name == "cuda":
        cuda.configure()
    if "/" in platform or platform.endswith(".so"):
        _name = _register_file(Path(platform).expanduser())
    else:
        _register_installed(_name)
    if _name == "cuda":
        devices = cuda.claim(devices, share)
    return f"jaxlib {version} {_name}", devices or 1


def _register_file(library: Path) -> str:
    if not library.is_file():
        raise RuntimeError(f"--platform {library}: there is no such file")
    name = library.name.split(".")[0]
    try:
        xla_bridge.register_plugin(name, library_path=str(library.resolve()))
    except jax.errors.JaxRuntimeError as error:
        raise RuntimeError(f"{library} does not load as a PJRT plugin: {error}") from None
    return name


def _register_installed(name: str) -> None:
    """Loads plugins as JAX does. It only logs their failures, which here are the cause."""
    failures: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if error := record.exc_info and record.exc_info[1]:
            failures.append(f"{error} ({error.__cause__})" if error.__cause__ else str(error))
        return not error

    jax.config.update("jax_platforms", name)
    xla_bridge.logger.addFilter(note)
    try:
        xla_bridge._discover_and_register_pjrt_plugins()
    finally:
        xla_bridge.logger.removeFilter(note)
    known = set(xla_bridge._backend_factories) - {"proxy"}
    if name in known:
        return
    if name == "cuda":
        raise RuntimeError(cuda.explain_absence(failures))
    causes = "".join(f"; a plugin failed to load: {failure}" for failure in failures)
    raise RuntimeError(f"--platform {name} is none of {', '.join(sorted(known))}{causes}")


class _Program(engine.Program):
    """Notes which launches have not ended."""

    __slots__ = ("unfinished",)

    unfinished: set[int]

    def launch(self, args: list[Any], launch_id: int) -> tuple[list[Any], engine.Running | None]:
        self.unfinished.add(launch_id)
        running = None
        try:
            results, running = super().launch(args, launch_id)
        finally:
            if running is None:
                self.unfinished.discard(launch_id)
        if running is not None:
            running.wait = self._then_forget(running.wait, launch_id)
        return results, running

    def _then_forget(self, wait: Callable[[], None], launch_id: int) -> Callable[[], None]:
        def wait_and_forget() -> None:
            try:
                wait()
            finally:
                self.unfinished.discard(launch_id)

        return wait_and_forget


class Engine(engine.Engine):
    """The one client of this process."""

    _program_type = _Program

    def __init__(self, place: _native.Place) -> None:
        self._store: Any = None
        self._unfinished: set[int] = set()
        super().__init__(place)
        first = sum(place.device_counts[: place.worker])
        self._own = self._devices[first:][: place.device_counts[place.worker]]
        kinds = {device.device_kind for device in self._devices if device is not None}
        if len({getattr(d, "compute_capability", None) for d in self._devices if d}) > 1:
            listed = " and ".join(sorted(kinds))
            raise RuntimeError(f"all workers run the same machine code, but they have {listed}")
        self.renew()

    def info(self) -> tuple[str, str, str, str]:
        client = self._client
        # Machine code names its devices by XLA's ids, which depend on where the workers are.
        layout = [(d.id, getattr(d, "slice_index", 0)) for d in self._devices if d is not None]
        target = f"{engine.target()} {layout}"
        return client._raw_platform, client.platform_version, self._own[0].device_kind, target

    def attributes(self) -> list[tuple[str, str | int]]:
        values = ((name, getattr(self._own[0], name, None)) for name in _ATTRIBUTES)
        return [(name, value) for name, value in values if isinstance(value, str | int)]

    def own_memory(self) -> int:
        """The plugin's allocator has the last word, since its pool may grow."""
        sizes = [
            getattr(device, "device_memory_bytes_limit", 0)
            or (device.memory_stats() or {}).get("bytes_limit", 0)
            for device in self._own
        ]
        return sum(sizes) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def renew(self) -> None:
        """XLA keeps a group's communicators under the incarnations that it was last told of."""
        if self._store is not None:
            self._store.get_live_nodes(list(range(len(self._place.device_counts))))

    def bind(self, loaded: engine.Loaded, results: list[Spec]) -> engine.Program:
        program: Any = super().bind(loaded, results)
        program.unfinished = self._unfinished
        return program  # type: ignore[no-any-return]

    def adopt(
        self,
        spec: Spec,
        layout: list[int] | None,
        data: list[tuple[int, _native.SharedBytes]],
        copy: bool,
    ) -> Any:
        # A plugin whose devices are CPUs would only borrow the bytes, and copy them when donated.
        return super().adopt(spec, layout, data, copy or self._client.platform == "cpu")

    def lend(self, array: Any, index: int, spec: Spec, is_dense: bool) -> Lease:
        shard = array._arrays[index]
        shard.block_until_ready()
        # An array keeps the copy that was made of it, so one that is dropped at once is asked.
        alias = shard._rewrap_with_aval_and_sharding(shard.aval, shard.sharding)
        value, is_copy = alias._single_device_array_to_np_array_did_copy()
        if is_copy and value.flags.c_contiguous and value.ctypes.data % value.itemsize == 0:
            return value, value.ctypes.data, value.nbytes
        return shards.lend_copy(value)

    def poison(self, launch_id: int) -> None:
        """The next epoch aborts its collectives. Should that not free the devices, only the end of
        the process does."""

        def give_up() -> None:
            if launch_id in self._unfinished:
                with suppress(OSError):
                    print("an aborted program still holds the devices", file=sys.stderr, flush=True)
                os._exit(1)

        timer = threading.Timer(ABORT_SECONDS, give_up)
        timer.daemon = True
        timer.start()

    def _connect(self) -> tuple[Any, list[Any]]:
        place, state = self._place, distributed.global_state
        counts = place.device_counts
        if len(counts) > 1:
            self._store = _jax.get_distributed_runtime_client(
                place.store, place.worker, shutdown_on_destruction=False
            )
        # JAX's factory for the plugin adds the plugin's own options to these.
        alone = state.client, state.process_id, state.num_processes
        state.client, state.process_id, state.num_processes = self._store, place.worker, len(counts)
        try:
            client: Any = xla_bridge._backend_factories[_name].factory()
        finally:
            state.client, state.process_id, state.num_processes = alone
        by_worker: dict[int, list[Any]] = {place.worker: []}
        for device in sorted(client.devices(), key=lambda device: device.id):
            is_own = device.process_index == client.process_index()
            by_worker.setdefault(place.worker if is_own else device.process_index, []).append(
                device
            )
        if (found := len(by_worker[place.worker])) < (wanted := counts[place.worker]):
            raise RuntimeError(f"the worker is to have {wanted} devices, but {_name} has {found}")
        # A plugin without collectives between processes knows only its own devices.
        unknown = [None] * max(counts)
        lists = ((by_worker.get(n, []) + unknown)[:count] for n, count in enumerate(counts))
        return client, [device for devices in lists for device in devices]

    def _device_list(self, source: engine.Source) -> Any:
        if any(self._devices[device] is None for device in source[2]):
            raise RuntimeError(f"the plugin {_name} cannot run one program on several workers")
        return super()._device_list(source)

    def _arrange(self, value: shards.NDArray, layout: list[int]) -> shards.NDArray:
        usual = self._client.get_default_layout(value.dtype, value.shape, self._own[0])
        order = list(usual._xla_layout().minor_to_major())
        if order == layout:
            return value
        if not np.array_equal(order, np.arange(value.ndim)[::-1]):
            raise RuntimeError(f"the plugin {_name} takes arguments only in their default layout")
        return super()._arrange(value, layout)

    def _adjust(self, options: Any) -> None:
        if _name == "cuda":
            cuda.adjust(options)
