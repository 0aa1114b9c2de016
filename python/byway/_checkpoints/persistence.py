"""Sends the persistence requests, with the fields that only byway knows, and reports their IO."""

import base64
import functools
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import pxla
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from byway import _plugin_programs
from byway._checkpoints import metrics

_REPORT_BYTES = 256


@dataclass(frozen=True)
class Entry:
    """One array of a request. `dtype` is what it is stored as, or is to be restored as."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: Sharding
    options: Mapping[str, object] = field(default_factory=dict)


def resolve(path: str | os.PathLike[str]) -> str:
    """A location that means the same to the workers, whatever their working folder is."""
    text = os.fsdecode(path)
    return text if "://" in text else os.path.join(os.getcwd(), os.path.expanduser(text))


def has_storage(location: str) -> bool:
    """Whether byway's own code can read and write there."""
    scheme, separator, _ = location.partition("://")
    return not separator or scheme in ("file", "gs", "s3")


def devices_of(sharding: Any) -> tuple[Any, ...]:
    """The devices in the order of the shards."""
    return tuple(sharding._device_assignment)


def snapshot(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Copies that outlive a donation or deletion of the arrays, and hold no accelerator's memory.

    On CPUs they move no bytes. On accelerators, a step that donates an array waits for its copy.
    """

    @functools.cache
    def place(sharding: Sharding) -> Sharding:
        is_on_host = devices_of(sharding)[0].platform == "cpu"
        return sharding if is_on_host else sharding.with_memory_kind("pinned_host")

    return list(jax.device_put(list(arrays), [place(x.sharding) for x in arrays], may_alias=False))


def write(
    location: str,
    entries: Sequence[Entry],
    arrays: Sequence[jax.Array],
    layout: Mapping[str, object],
    timeout: float,
) -> Callable[[], None]:
    """Starts a save. The result waits until it is durable, and does not keep the arrays alive."""
    runs = [
        _Run(
            "write",
            location,
            [entries[n] for n in group],
            [arrays[n] for n in group],
            timeout,
            format=layout,
        )
        for group in _groups(entries)
    ]
    return functools.partial(_finish, "write", location, runs)


def read(
    location: str, entries: Sequence[Entry], source: object, timeout: float
) -> list[jax.Array]:
    """Restores arrays, and waits for them."""
    groups = _groups(entries)
    runs = [
        _Run("read", location, [entries[n] for n in group], [], timeout, source=source)
        for group in groups
    ]
    _finish("read", location, runs)
    arrays: dict[int, jax.Array] = {}
    for group, run in zip(groups, runs, strict=True):
        arrays.update(zip(group, run.arrays, strict=True))
    return [arrays[n] for n in range(len(entries))]


def _groups(entries: Sequence[Entry]) -> list[list[int]]:
    """The client lets a program take only arrays that have as many shards as each other."""
    groups = defaultdict(list)
    for n, entry in enumerate(entries):
        groups[len(devices_of(entry.sharding))].append(n)
    return list(groups.values())


def _finish(direction: str, location: str, runs: Sequence["_Run"]) -> None:
    """Waits for all runs, so that none is still writing when the caller hears of a failure."""
    reports, failures = [], []
    for run in runs:
        try:
            reports += run.wait()
        except jax.errors.JaxRuntimeError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    metrics.record(direction, location, reports)


class _Run:
    """One run of a persistence program."""

    def __init__(
        self,
        direction: str,
        location: str,
        entries: Sequence[Entry],
        inputs: Sequence[jax.Array],
        timeout: float,
        **options: object,
    ) -> None:
        seconds, nanos = divmod(math.ceil(timeout * 1e9), 10**9)
        shared = {
            "b64_location": _base64(location),
            "timeout": {"seconds": seconds, "nanos": nanos},
        }
        place = functools.cache(_place)
        requests = [
            {
                "b64_name": _base64(entry.name),
                "shape": entry.shape,
                "dtype": entry.dtype.name,
                **shared,
                **place(entry.sharding, len(entry.shape)),
                **entry.options,
            }
            for entry in entries
        ]
        request = {f"{direction}_requests": requests, "report": True, **options}

        everywhere = {d for sharding in {e.sharding for e in entries} for d in devices_of(sharding)}
        devices = sorted(everywhere, key=lambda device: device.id)
        rows = NamedSharding(Mesh(np.array(devices), ("rows",)), P("rows"))
        report = Entry("", (len(devices), _REPORT_BYTES), np.dtype(np.uint8), rows)
        outputs = [report] if inputs else [*entries, report]
        plugin = f"bulk_persistence_{direction}_request"
        self._executable = _plugin_programs.load(devices[0].client, plugin, request)
        results = self._executable.execute_sharded(inputs, with_tokens=True)
        handlers = pxla.global_avals_to_results_handler(
            [jax.core.ShapedArray(output.shape, output.dtype) for output in outputs],
            [output.sharding for output in outputs],
            True,
        )
        *self.arrays, self._report = results.consume_with_handlers(handlers.handlers)
        self._token = results.consume_token()

    def wait(self) -> list[metrics.Report]:
        """What each worker did."""
        self._token.block_until_ready()
        try:
            rows = {row.tobytes() for row in np.asarray(self._report)}
        except jax.errors.JaxRuntimeError:
            # A worker that is lost now takes only its metrics with it, and a save stays durable.
            return []
        return [metrics.Report(**json.loads(row)) for row in rows]


def _place(sharding: Any, rank: int) -> dict[str, object]:
    """pathwaysutils has another name for the sharding in these requests."""
    place = _plugin_programs.place(sharding, rank)
    place["b64_hlo_sharding_string"] = place.pop("xla_hlo_sharding")
    return place


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
