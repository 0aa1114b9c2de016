"""Feeds a program from loaders that run on the workers, so that no batch passes the script."""

import atexit
import base64
import copy
import gc
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import colocated_python
from jax.sharding import NamedSharding
from jaxlib import xla_client

from byway import _native
from byway._worker.loader import Layout, Reader, Report, reports_spec

__all__ = ["LoaderError", "WorkerIterator"]

# How often one batch starts the loaders again after a loss. It may be they that end the workers.
_MOST_RESTARTS = 5

_iterators: "weakref.WeakSet[WorkerIterator]" = weakref.WeakSet()
_streams = itertools.count(_native.FIRST_PREFETCH_STREAM)


class LoaderError(RuntimeError):
    """The workers' loaders do not agree on the next batch."""


class WorkerIterator:
    """Yields global arrays whose rows each worker has read for its own devices.

    Args:
        make_loader: Called on each worker as `make_loader(index, count)`. It returns an iterable
            over shard `index` of `count` of the data: pytrees of arrays with the batch dimension
            first. Workers whose devices hold the same rows get the same index, and must yield the
            same batches.
        sharding: That of each array in a batch. Its spec is cut to the array's rank.
        prefetch: How many batches each worker reads ahead.
        stop_at_shortest: Whether to end when one loader does, rather than raise `LoaderError`.

    Attributes:
        shard_count: The `count` that the loaders get.
    """

    def __init__(
        self,
        make_loader: Callable[[int, int], Iterable[Any]],
        sharding: NamedSharding,
        *,
        prefetch: int = 2,
        stop_at_shortest: bool = False,
    ) -> None:
        if not callable(make_loader):
            kind = type(make_loader).__name__
            raise TypeError(f"make_loader must be a function of (index, count), not a {kind}")
        if not isinstance(sharding, NamedSharding):
            raise TypeError(f"sharding must be a NamedSharding, not a {type(sharding).__name__}")
        if prefetch < 1:
            raise ValueError(f"prefetch must be at least 1, not {prefetch}")
        self._make_loader, self._sharding = make_loader, sharding
        self._prefetch, self._stop_at_shortest = prefetch, stop_at_shortest
        self._layout = _lay_out(sharding)
        self.shard_count = len(self._layout.blocks)
        # The place in the mesh of one device of each worker.
        self._workers = {_worker(d): n for n, d in enumerate(sharding.mesh.devices.flat)}
        self._batches = 0
        self._states: list[Any] = [None] * self.shard_count
        self._run: _Run | None = None
        self._has_ended = False
        _iterators.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        """The next batch. After an error the position is unchanged, and a new call tries again.

        Raises:
            jax.errors.JaxRuntimeError: A loader raised, or a lost worker was not replaced.
            LoaderError: The loaders' batches do not fit together, or only some have ended.
        """
        if self._has_ended:
            raise StopIteration
        for _ in range(_MOST_RESTARTS):
            was_running = self._run is not None
            try:
                return self._next()
            # JAX forgets its colocated objects, with a `KeyError`, when its caches are cleared.
            except (jax.errors.JaxRuntimeError, KeyError) as error:
                is_dropped = isinstance(error, KeyError) or str(error).startswith("CANCELLED")
                if not (str(error).startswith("DATA_LOSS") or (was_running and is_dropped)):
                    raise
        return self._next()

    def get_state(self) -> dict[str, Any]:
        """The position after the last batch that was yielded, in JSON's types.

        It holds the state of each loader whose iterator has `get_state` and `set_state`, as
        Grain's do. Any other loader is brought to a position by reading up to it.
        """
        return {"batches": self._batches, "shards": copy.deepcopy(self._states)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes to a position from `get_state`, also one of another process or cluster."""
        if not isinstance(state, Mapping) or not {"batches", "shards"} <= state.keys():
            raise ValueError(f"this is no state from WorkerIterator.get_state: {state!r:.200}")
        if len(state["shards"]) != self.shard_count:
            raise ValueError(
                f"the state is that of {len(state['shards'])} shards of the data, and this "
                f"sharding takes {self.shard_count}"
            )
        self._batches, self._states = int(state["batches"]), copy.deepcopy(list(state["shards"]))
        self._run, self._has_ended = None, False

    def close(self) -> None:
        """Stops the loaders, as dropping the iterator does. A later `next` starts them again."""
        self._run = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _next(self) -> Any:
        # Whatever goes wrong, the next call starts new loaders at the position that is known here.
        run, self._run = self._run, None
        run = run or _Run(
            self._make_loader, self._layout, self._prefetch, self._batches, self._states
        )
        reports = self._agreed(
            dict(zip(self._workers, run.reports(self._workers.values()), strict=True))
        )
        if reports is None:
            self._has_ended = True
            raise StopIteration
        first = next(iter(reports.values()))
        leaves: list[Any] = run.take(first)
        targets = [self._sharding.update(spec=leaf.sharding.spec) for leaf in leaves]
        batch = jax.tree.unflatten(first.tree, jax.device_put(leaves, targets))
        states = {self._layout.loaders[self._workers[w]]: r.state for w, r in reports.items()}
        self._states = [states[index] for index in range(self.shard_count)]
        self._batches, self._run = self._batches + 1, run
        return batch

    def _agreed(self, reports: dict[int, Report | None]) -> dict[int, Report] | None:
        going = {worker: report for worker, report in reports.items() if report is not None}
        if not going or (self._stop_at_shortest and len(going) < len(reports)):
            return None
        other, first = next(iter(going.items()))
        for worker, report in reports.items():
            if report is None:
                raise LoaderError(
                    f"the loader on worker {worker} ended after {self._batches} batches, and the "
                    f"one on worker {other} has more. Give all shards the same length, or pass "
                    "stop_at_shortest=True."
                )
            if (report.tree, report.leaves) != (first.tree, first.leaves):
                raise LoaderError(
                    f"batch {self._batches} would be {_describe(report)} by the loader on worker "
                    f"{worker}, and {_describe(first)} by the one on worker {other}"
                )
        return going


class _Run:
    """The loaders from one position on. They end when this is dropped."""

    def __init__(self, make_loader: Any, layout: Layout, *args: Any) -> None:
        self._layout, self._stream = layout, next(_streams)
        on_workers: Any = colocated_python.colocated_python_class(Reader)
        self._reader = on_workers(make_loader, layout, *args)
        self._advance = self._reader.advance.specialize(out_specs_fn=lambda _: reports_spec(layout))
        self._takes: dict[Any, Callable[[jax.Array], list[jax.Array]]] = {}
        self._everywhere = layout.sharding.update(spec=jax.P())
        self._request()

    def reports(self, places: Iterable[int]) -> list[Report | None]:
        held = {shard.index[0].start or 0: shard.data for shard in self._reports.addressable_shards}
        texts = jax.device_get([held[place] for place in places])
        return [pickle.loads(base64.b64decode(text.item())) for text in texts]

    def take(self, report: Report) -> list[jax.Array]:
        if report.leaves not in self._takes:
            spec = tuple(self._layout.sharding.spec)
            specs = [
                jax.ShapeDtypeStruct(
                    shape, dtype, sharding=self._everywhere.update(spec=jax.P(*spec[: len(shape)]))
                )
                for shape, dtype in report.leaves
            ]
            self._takes[report.leaves] = self._reader.take.specialize(out_specs_fn=lambda _: specs)
        # By its stream the controller knows that this class, and not the script, sees to a loss.
        with xla_client.execution_stream_id(self._stream):
            leaves = self._takes[report.leaves](self._reports)
        # A batch counts as yielded only once it is mirrored, and so would survive a loss.
        leaves[0].block_until_ready()
        self._request()
        return leaves

    def _request(self) -> None:
        # An upload stays behind the script's earlier programs. So a script that runs ahead cannot
        # fill the workers with batches.
        tick = jax.device_put(np.int32(0), self._everywhere)
        # Neither the script's end nor its other colocated calls wait for this one.
        with xla_client.execution_stream_id(self._stream):
            self._reports = self._advance(tick)


@atexit.register
def _close_all() -> None:
    """JAX's colocated objects print errors if they are dropped after its modules."""
    for iterator in list(_iterators):
        iterator.close()
    gc.collect()


def _lay_out(sharding: NamedSharding) -> Layout:
    mesh: Any = sharding.mesh
    rows = NamedSharding(mesh, jax.P(*tuple(sharding.spec)[:1]))
    size = rows.shard_shape((mesh.size,))[0]
    held: dict[int, set[int]] = {}
    for device, (index,) in rows.devices_indices_map((mesh.size,)).items():
        held.setdefault(_worker(device), set()).add((index.start or 0) // size)
    blocks = sorted(map(list, {tuple(sorted(own)) for own in held.values()}))
    if sum(map(len, blocks)) != mesh.size // size:
        raise ValueError(
            "under this sharding two workers have some rows of a batch in common, but not all. "
            "Load with another, and move the batch with jax.device_put."
        )
    loaders = [blocks.index(sorted(held[_worker(device)])) for device in mesh.devices.flat]
    cpus = colocated_python.colocated_cpu_devices(mesh)
    return Layout(NamedSharding(cpus, sharding.spec), blocks, loaders)


def _worker(device: Any) -> int:
    return int(getattr(device, "byway_worker", 0))


def _describe(report: Report) -> str:
    types = [f"{np.dtype(dtype).name}{list(shape)}" for shape, dtype in report.leaves]
    return str(jax.tree.unflatten(report.tree, types))
