"""A worker's half of `byway.data`: runs the user's loader ahead of the script."""

import base64
import contextvars
import itertools
import json
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np
from jax.sharding import NamedSharding

from byway import _native
from byway._envelope import Settings, applied, current_settings

# How often a wait looks whether it is still wanted.
_POLL_SECONDS = 0.1

type Factory = Callable[[int, int], Iterable[Any]]


class Layout(NamedTuple):
    """How the batch dimension is cut into equal blocks, and which loader reads which."""

    sharding: NamedSharding
    # The blocks of each loader, in the order of the rows that it yields.
    blocks: list[list[int]]
    # The loader of each device of the mesh.
    loaders: list[int]

    def spec(self, loader: int, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        """The global array that a leaf of this loader's batch is a part of."""
        own = len(self.blocks[loader])
        if not shape or shape[0] % own:
            raise ValueError(f"cannot cut the rows of an array of shape {shape} into {own} parts")
        whole = (shape[0] // own * sum(map(len, self.blocks)), *shape[1:])
        sharding = self.sharding.update(spec=jax.P(*tuple(self.sharding.spec)[: len(shape)]))
        sharding.shard_shape(whole)
        return jax.ShapeDtypeStruct(whole, dtype, sharding=sharding)


class Report(NamedTuple):
    """What a worker tells the client of its next batch."""

    tree: Any
    # The global shape and the dtype of each leaf.
    leaves: tuple[tuple[tuple[int, ...], Any], ...]
    # Its loader's state after this batch, in JSON's types, if it has one.
    state: Any


class Reader:
    """One run of a loader, from a position on. The client calls `advance` and `take` in turn."""

    def __init__(
        self, factory: Factory, layout: Layout, prefetch: int, start: int, states: list[Any]
    ) -> None:
        self._layout = layout
        self._devices = list(layout.sharding.mesh.devices.flat)
        local = next(iter(layout.sharding.addressable_devices))
        self._index = index = layout.loaders[self._devices.index(local)]
        self._leaves: list[np.ndarray[Any, Any]] = []
        self._ready: queue.Queue[Any] = queue.Queue(prefetch)
        self._has_skipped = threading.Event()
        count = len(layout.blocks)
        batches = _read(factory, index, count, start, states[index], self._has_skipped)
        is_dropped = threading.Event()
        weakref.finalize(self, is_dropped.set)
        # The copy of the context tells whose output and modules the thread has.
        work = (_read_ahead, batches, self._ready, is_dropped, current_settings())
        threading.Thread(target=contextvars.copy_context().run, args=work, daemon=True).start()

    def advance(self, tick: jax.Array) -> jax.Array:
        """Waits for the next batch. Each device's string is its `Report`, or `None` at the end."""
        item = None
        while item is None:
            with suppress(queue.Empty):
                item = self._ready.get(timeout=_POLL_SECONDS)
            # Reading up to a position may take far longer than a batch, and is no stall.
            if self._has_skipped.is_set():
                self._has_skipped.clear()
                _native.note_progress()
        report = None
        if not isinstance(item, StopIteration):
            if isinstance(item, BaseException):
                raise item
            self._leaves, tree, state = item
            specs = [self._layout.spec(self._index, x.shape, x.dtype) for x in self._leaves]
            report = Report(tree, tuple((spec.shape, spec.dtype) for spec in specs), state)
        text = np.array([base64.b64encode(cloudpickle.dumps(report)).decode()], "T")
        spec = reports_spec(self._layout)
        parts = [jax.device_put(text, device) for device in spec.sharding.addressable_devices]
        return jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, parts)

    def take(self, reports: jax.Array) -> list[jax.Array]:
        leaves, self._leaves = self._leaves, []
        return [self._distribute(leaf) for leaf in leaves]

    def _distribute(self, leaf: np.ndarray[Any, Any]) -> jax.Array:
        spec = self._layout.spec(self._index, leaf.shape, leaf.dtype)
        blocks = self._layout.blocks[self._index]
        rows = len(leaf) // len(blocks)

        def shard(index: Any) -> Any:
            at = blocks.index((index[0].start or 0) // rows) * rows if rows else 0
            return leaf[at : at + rows, *index[1:]]

        return jax.make_array_from_callback(spec.shape, spec.sharding, shard)


def reports_spec(layout: Layout) -> jax.ShapeDtypeStruct:
    mesh = layout.sharding.mesh
    sharding = NamedSharding(mesh, jax.P(mesh.axis_names))
    return jax.ShapeDtypeStruct((mesh.size,), np.dtypes.StringDType(), sharding=sharding)


def _read(
    factory: Factory, index: int, count: int, start: int, state: Any, has_skipped: threading.Event
) -> Iterator[Any]:
    batches: Any = iter(factory(index, count))
    has_state = hasattr(batches, "get_state") and hasattr(batches, "set_state")
    try:
        if has_state and state is not None:
            batches.set_state(
                base64.b64decode(state["bytes"]) if "bytes" in state else state["json"]
            )
        else:
            for _ in itertools.islice(batches, start):
                has_skipped.set()
        for batch in batches:
            leaves, tree = jax.tree.flatten(batch)
            if not leaves:
                raise ValueError(f"the loader yielded {batch!r}, which holds no array")
            yield (
                list(map(_own_copy, leaves)),
                tree,
                _encode(batches.get_state()) if has_state else None,
            )
    finally:
        getattr(batches, "close", lambda: None)()


def _read_ahead(
    batches: Any, ready: "queue.Queue[Any]", is_dropped: threading.Event, settings: Settings
) -> None:
    item: Any = None
    with applied(settings):
        while not (is_dropped.is_set() or isinstance(item, BaseException)):
            try:
                item = next(batches)
            except BaseException as error:  # noqa: BLE001
                item = error
            while not is_dropped.is_set():
                with suppress(queue.Full):
                    ready.put(item, timeout=_POLL_SECONDS)
                    break
        batches.close()


def _own_copy(leaf: Any) -> np.ndarray[Any, Any]:
    """A loader may write its next batch into the same memory."""
    array = np.asarray(leaf)
    if array.dtype.kind in "OSUTMm":
        raise TypeError(f"a batch must hold arrays of numbers, and this has one of {array.dtype}")
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _encode(state: Any) -> dict[str, Any]:
    if isinstance(state, bytes):
        return {"bytes": base64.b64encode(state).decode()}
    try:
        return {"json": json.loads(json.dumps(state, default=np.generic.item))}
    except TypeError as error:
        raise TypeError(f"a loader's get_state must give bytes or JSON's types: {error}") from None
