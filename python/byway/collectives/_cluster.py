"""Reductions on a cluster, as plugin programs. The package's only use of private JAX names."""

import functools
import math
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import pxla
from jax.sharding import Sharding

from byway import _plugin_programs
from byway._patches import backend
from byway.collectives._packing import packs
from byway.collectives._reduction import Arithmetic, Leaf, Place, Reduction


def client_of(sharding: Sharding) -> Any:
    """The byway backend that has these devices, or `None`."""
    device: Any = next(iter(sharding.device_set))
    return device.client if backend.address_of(device.client) else None


class Program:
    """A reduction that the controller has scheduled, and a `Runner` for it."""

    def __init__(self, client: Any, reduction: Reduction) -> None:
        leaves = reduction.leaves
        sizes = [(leaf.dtype, math.prod(leaf.shape) * leaf.dtype.itemsize) for leaf in leaves]
        plan = packs(sizes, reduction.hints.bytes_per_pack)
        self._executable = _plugin_programs.load(
            client, "reduction_request", _request(reduction, plan)
        )
        sent = [index for pack in plan for index in pack]
        self._argument_order = _spread(sent, [len(leaf.sources) for leaf in leaves])
        made = _spread(sent, [len(leaf.targets) for leaf in leaves])
        self._result_order = sorted(range(len(made)), key=made.__getitem__)
        handler = functools.cache(_handler)
        self._handlers = [
            handler(leaf.shape, reduction.arithmetic.result_dtype(leaf.dtype), target)
            for leaf in (leaves[index] for index in sent)
            for target in leaf.targets
        ]
        counts = {place.sharding.num_devices for leaf in leaves for place in leaf.sources}
        # The client refuses arguments that differ in their numbers of shards.
        self._passes_shards = len(counts) > 1

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        args = [arrays[index] for index in self._argument_order]
        if self._passes_shards:
            args = [shard.data for array in args for shard in array.addressable_shards]
        results = self._executable.execute_sharded(args).consume_with_handlers(self._handlers)
        return [results[index] for index in self._result_order]


def _spread(order: list[int], counts: list[int]) -> list[int]:
    """The positions of the leaves' arrays in a flat list, when the leaves are taken in `order`."""
    starts = [0, *accumulate(counts)]
    return [position for leaf in order for position in range(starts[leaf], starts[leaf + 1])]


def _handler(shape: tuple[int, ...], dtype: Any, target: Place) -> Any:
    aval = core.update_aval_with_sharding(core.ShapedArray(shape, dtype), target.sharding)
    return pxla.global_aval_to_result_handler(aval, target.sharding, target.committed)


def _request(reduction: Reduction, plan: list[list[int]]) -> dict[str, Any]:
    """What `crates/server/src/plugins/reduction/request.rs` reads."""
    places: dict[tuple[Place, int], int] = {}

    def entry(leaf: Leaf) -> dict[str, Any]:
        def number(place: Place) -> int:
            return places.setdefault((place, len(leaf.shape)), len(places))

        return {
            "dtype": leaf.dtype.name,
            "shape": leaf.shape,
            "sources": [number(place) for place in leaf.sources],
            "targets": [number(place) for place in leaf.targets],
            "via": leaf.via and number(leaf.via),
        }

    return {
        "call": reduction.call,
        "arithmetic": _arithmetic(reduction.arithmetic),
        "timeout_seconds": reduction.hints.timeout_seconds,
        "packs": [[entry(reduction.leaves[index]) for index in pack] for pack in plan],
        "places": [_place(place, rank) for place, rank in places],
    }


def _arithmetic(arithmetic: Arithmetic) -> object:
    if arithmetic.kind != "weighted":
        return arithmetic.kind
    floats = arithmetic.divisor, *arithmetic.weights
    divisor, *weights = (int.from_bytes(struct.pack(">d", value)) for value in floats)
    return {"weighted": {"weights": weights, "divisor": divisor}}


def _place(place: Place, rank: int) -> dict[str, Any]:
    return {"party": place.party, **_plugin_programs.place(place.sharding, rank)}
