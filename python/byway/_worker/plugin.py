"""A PJRT plugin, such as JAX's for CUDA, as a worker's engine.

Its devices' memory is not the host's, so shards are copied in and out. A client reserves that
memory, so one lasts as long as the process, and a new epoch renews only its collectives.
"""

import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jaxlib import _jax

from byway import _native
from byway._worker import copies, engine, gpu, shards
from byway._worker.shards import Lease, Spec

# An aborted launch that has not ended after so many seconds blocks its devices for good.
ABORT_SECONDS = 60.0

_NO_TPU = "byway does not support TPUs: JAX could not lay out a mesh on them through it"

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
_is_gpu = False


def load(platform: str, devices: int | None, share: tuple[int, int]) -> tuple[str, int]:
    """Returns what all workers must agree on, and the number of this one's devices."""
    global _name, _is_gpu
    version = engine.prepare()
    _name = gpu.choose_platform() if platform == "gpu" else platform
    if _name == "tpu" or Path(platform).name == "libtpu.so":
        raise RuntimeError(_NO_TPU)
    _is_gpu = _name in gpu.PLATFORMS
    if _is_gpu:
        gpu.configure()
    if "/" in platform or platform.endswith(".so"):
        _name = _register_file(Path(platform).expanduser())
    else:
        _register_installed(_name)
    if _is_gpu:
        devices = gpu.claim(_name, devices, share)
    return f"jaxlib {version} {_name}", devices or 1


def move_to_gpu(first: int, count: int) -> None:
    gpu.select(_name, first, count)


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
    known = set(xla_bridge._backend_factories) - {"proxy", "tpu"}
    if name in known:
        return
    if name in gpu.PLATFORMS:
        raise RuntimeError(gpu.explain_absence(name, failures))
    causes = "".join(f"; a plugin failed to load: {failure}" for failure in failures)
    raise RuntimeError(f"--platform {name} is none of {', '.join(sorted(known))}{causes}")


class _Running(engine.Running):
    """A launch that has not ended, whose results a later one may be donated meanwhile."""

    __slots__ = ("_failure", "_suspicion")

    def __init__(self, started: engine.Running, on_end: Callable[[], object]) -> None:
        def wait() -> None:
            try:
                started.wait()
            finally:
                on_end()

        self.wait, self._results = wait, started._results
        self._failure: Exception | None = None
        # The failure of a later launch, and the time from which it counts as this one's.
        self._suspicion: tuple[Exception, float] | None = None

    def find_failure(self) -> Exception | None:
        """The error of a device that has failed, while the others may still wait for it."""
        try:
            super().check()
        except (RuntimeError, TypeError) as error:
            if not self._is_donated():
                self._failure = error
        return self._failure

    def suspect(self, error: Exception) -> None:
        self._suspicion = self._suspicion or (error, time.monotonic() + ABORT_SECONDS)

    def check(self) -> None:
        if failure := self.find_failure():
            raise failure
        # A device that fails after the results have been donated shows that only in later launches.
        if self._suspicion and time.monotonic() >= self._suspicion[1] and self._is_donated():
            raise self._suspicion[0]

    def _is_donated(self) -> bool:
        return any(map(_is_donated, self._results[:1]))


def _is_donated(array: Any) -> bool:
    return bool(array.is_deleted()) or any(shard.is_deleted() for shard in array._arrays or ())


class _Program(engine.Program):
    """Notes which launches have not ended."""

    __slots__ = ("unfinished",)

    # By launch id, oldest first. There is no handle while a launch is being started.
    unfinished: dict[int, _Running | None]

    def launch(self, args: list[Any], launch_id: int) -> tuple[list[Any], engine.Running | None]:
        self.unfinished[launch_id] = running = None
        forget = functools.partial(self.unfinished.pop, launch_id, None)
        try:
            results, started = super().launch(args, launch_id)
            if started is not None:
                self.unfinished[launch_id] = running = _Running(started, forget)
        except RuntimeError as error:
            _suspect_earlier(self.unfinished, launch_id, error)
            raise
        finally:
            if running is None:
                forget()
        # A GPU has mostly failed by now if it ever will, and the results are not yet donated.
        if running is not None and (failure := running.find_failure()):
            _suspect_earlier(self.unfinished, launch_id, failure)
        return results, running


def _suspect_earlier(launches: dict[int, _Running | None], failed: int, error: Exception) -> None:
    for launch_id, running in list(launches.items()):
        if launch_id == failed:
            break
        if running is not None:
            running.suspect(error)


class Engine(engine.Engine):
    """The one client of this process."""

    _program_type = _Program

    def __init__(self, place: _native.Place) -> None:
        self._store: Any = None
        self._unfinished: dict[int, _Running | None] = {}
        super().__init__(place)
        if self._client._raw_platform == "tpu":
            raise RuntimeError(_NO_TPU)
        self._programs = copies.Programs(self._client, self._adjust)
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

    def queues(self) -> bool:
        """XLA gives each GPU a stream. Of other plugins' devices nothing is known."""
        return _is_gpu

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

    def wait_for(self, array: Any) -> None:
        try:
            array.block_until_ready()
        except (RuntimeError, TypeError):
            # Any error of an array that is donated shows in the launch that has taken it.
            if not _is_donated(array):
                raise

    def copy(
        self, spec: Spec, layout: copies.Layout, wanted: list[tuple[int, list[copies.Piece]]]
    ) -> Any:
        aval, parts, cuts = engine._aval(spec), [], {}
        for number, pieces in wanted:
            device, boxes = self._devices[number], []
            for array, index, order, start, shape, place in pieces:
                box = shard = array._arrays[index]
                if order is not None or shard.shape != tuple(shape):
                    if (key := (id(shard), *start, *shape)) not in cuts:
                        cuts[key] = self._programs.cut(shard, order, start, shape)
                    box = cuts[key]
                boxes.append((box, place))
            if len(boxes) == 1 and layout is None:
                # Replicas are on different devices, so only one of them takes a cut as it is.
                part = self._send(box, device, must_copy=box is shard)
            else:
                boxes = [(self._send(box, device, must_copy=False), at) for box, at in boxes]
                part = self._programs.join(boxes, aval.shape, layout)
            sharding = self._sharding((device,), "device")
            parts.append(part._rewrap_with_aval_and_sharding(aval, sharding))
        return self._join(aval, parts)

    def offload(self, arrays: list[Any]) -> list[Any]:
        """Shard by shard, since jaxlib counts other workers' devices among a result's. What it
        gives has no more of an array than `lend` needs."""
        groups = [array._arrays for array in arrays]
        parts = [part for group in groups for part in group]
        on_host = [self._sharding(p.sharding._device_assignment, "pinned_host") for p in parts]
        moved = iter(
            _jax.batched_copy_array_to_devices_with_sharding(
                parts,
                [sharding._internal_device_list for sharding in on_host],
                on_host,
                [_jax.ArrayCopySemantics.ALWAYS_COPY] * len(parts),
            )
        )
        return [SimpleNamespace(_arrays=list(islice(moved, len(group)))) for group in groups]

    def check(self, running: engine.Running | None) -> None:
        # What callbacks have raised belongs to the newest launch, which may be another one.
        if running is not None and self.queues():
            running.check()
        else:
            super().check(running)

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
        if len(counts) == 1 and _is_gpu:
            gpu.configure_alone()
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

    def _send(self, shard: Any, device: Any, *, must_copy: bool) -> Any:
        if not must_copy and shard.sharding._device_assignment[0] == device:
            return shard
        sharding = self._sharding((device,), "device")
        return _jax.batched_copy_array_to_devices_with_sharding(
            [shard],
            [sharding._internal_device_list],
            [sharding],
            [_jax.ArrayCopySemantics.ALWAYS_COPY],
        )[0]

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
        if _is_gpu:
            gpu.adjust(_name, options)
