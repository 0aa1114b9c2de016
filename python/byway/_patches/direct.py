"""Direct uploads and downloads, whose bytes travel on the package's own connection.

The stock client holds a download three times over, and makes a thread and two more calls for each
shard. Here the bytes go between the socket and NumPy's memory. A run of a plugin program gives the
transfer its place among the session's requests, and a ticket pairs that run with the bytes.

A transfer that fails here is left to the stock client, which raises the error that JAX would.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src import config, dtypes
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla

from byway import _native, _plugin_programs, _threads
from byway._patches import backend, callbacks

type NDArray = np.ndarray[Any, Any]

# The dtypes whose elements are the same bytes on the host and on every device.
DTYPES = {np.dtype(code) for code in "?bhiqBHIQefdFD"} | {np.dtype(dtypes.bfloat16)}

# How much of a shard is read at a time, if its place in the array has gaps.
_STRIDED_BYTES = 1 << 20

_tickets = itertools.count()


def is_allowed(guard: Any) -> bool:
    """A transfer guard names each array, and a callback may start no work on the cluster."""
    return guard.value in (None, "allow") and not callbacks.is_in_callback()


def is_live(leaf: Any) -> bool:
    if type(leaf) is not ArrayImpl:
        return False
    try:
        # In a forked child, this also refuses the arrays of the parent.
        leaf._check_if_deleted()
    except RuntimeError:
        return False
    return True


def can_download(array: Any) -> bool:
    return (
        is_live(array)
        and not array.dtype.hasobject
        and array.size > 0
        and _is_plain(array.sharding)
        and is_allowed(config.transfer_guard_device_to_host)
    )


def start_download(array: Any) -> Callable[[], NDArray | None]:
    """Gives the function that reads the value, once, from any thread, while the array lives."""
    sharding, ticket = array.sharding, _next_ticket()
    client = backend.client_of(sharding)
    try:
        _downloader(client, sharding.num_devices).execute_sharded([array], launch_id=ticket)
    except (RuntimeError, ValueError):
        return lambda: None
    return partial(_read, backend.session_of(client), ticket, array.aval, sharding)


def upload(aval: Any, sharding: Any, xs: Sequence[Any], devices: Any, is_committed: bool) -> Any:
    """An array with these dense shards, or None. It returns when they have left this process."""
    shape = sharding.shard_shape(aval.shape)
    if not (
        aval.dtype in DTYPES
        and all(isinstance(x, np.ndarray) and (x.dtype, x.shape) == (aval.dtype, shape) for x in xs)
        and _is_plain(sharding)
        and is_allowed(config.transfer_guard_host_to_device)
    ):
        return None
    parts: dict[int, list[int]] = {}
    for x, device in zip(xs, devices, strict=True):
        parts.setdefault(id(x), []).append(device.id)
    ticket, values = _next_ticket(), {id(x): _bytes_of(x) for x in xs}
    handler = pxla.global_aval_to_result_handler(aval, sharding, is_committed)

    def start() -> Any:
        program = _uploader(aval, sharding, tuple(map(tuple, parts.values())))
        return program.execute_sharded([], launch_id=ticket).consume_with_handlers([handler])[0]

    session = backend.session_of(backend.client_of(sharding))
    with suppress(_native.ClusterError, jax.errors.JaxRuntimeError):
        return session.upload(ticket, [*values.values()], partial(_threads.interruptibly, start))
    return None


def _is_plain(sharding: Any) -> bool:
    """Whether it is on a cluster, and each shard is a part of the array's value."""
    if not backend.is_on_cluster(sharding):
        return False
    if not isinstance(sharding, jax.NamedSharding):
        return bool(sharding.num_devices == 1)
    return not (sharding.spec.unreduced or sharding.spec.reduced or sharding.mesh.manual_axes)


def _next_ticket() -> int:
    return next(_tickets) % 2**31


def _read(session: _native.Session, ticket: int, aval: Any, sharding: Any) -> NDArray | None:
    value, shards = np.empty(aval.shape, aval.dtype), _distinct_shards(sharding, aval.shape)

    def fill(download: _native.Download) -> None:
        for index in shards.values():
            _fill(value[index], download)

    try:
        session.download(ticket, list(shards), fill)
    except _native.ClusterError:
        return None
    value.flags.writeable = False
    return value


def _fill(view: NDArray, download: _native.Download) -> None:
    if view.flags.c_contiguous:
        download.read_into(_bytes_of(view))
    elif view.nbytes <= _STRIDED_BYTES:
        _fill(dense := np.empty(view.shape, view.dtype), download)
        view[...] = dense
    elif len(view) == 1:
        _fill(view[0], download)
    else:
        _fill(view[: len(view) // 2], download)
        _fill(view[len(view) // 2 :], download)


def _bytes_of(dense: NDArray) -> NDArray:
    return np.asarray(dense).reshape(-1).view(np.uint8)


@backend.cached
def _distinct_shards(sharding: Any, shape: tuple[int, ...]) -> dict[int, Any]:
    """The number and index of the first shard that holds each part of an array."""
    indices, first = sharding.devices_indices_map(shape), dict[Any, int]()
    for number, device in enumerate(sharding._device_assignment):
        first.setdefault(indices[device], number)
    return {number: (*index, ...) for index, number in first.items()}


@backend.cached
def _downloader(client: Any, shards: int) -> Any:
    """Takes any array with so many shards."""

    def load() -> Any:
        devices = {"device_ids": [device.id for device in client.devices()[:shards]]}
        program = _plugin_programs.load(client, "download_request", {"devices": devices})
        # The client waits for the answer to a program's first run.
        program.execute_sharded([])
        return program

    return _threads.interruptibly(load)


@backend.cached
def _uploader(aval: Any, sharding: Any, parts: tuple[tuple[int, ...], ...]) -> Any:
    request = {
        "place": _plugin_programs.place(sharding, aval.ndim),
        "dtype": aval.dtype.name,
        "shape": aval.shape,
        "parts": [{"device_ids": devices} for devices in parts],
    }
    return _plugin_programs.load(backend.client_of(sharding), "upload_request", request)
