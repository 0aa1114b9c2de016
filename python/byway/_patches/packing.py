"""Moves the small arrays of a tree in packs, for `jax.device_get` and `jax.device_put`.

The stock client makes a call and a thread for each shard that it moves. A pack is one array of
bytes with the sharding of the arrays in it, which the workers put together or take apart. It
travels as any other array does.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import config, core, dtypes
from jax._src.interpreters import pxla

from byway import _plugin_programs
from byway._patches import backend, direct
from byway._patches.direct import NDArray

# Fewer arrays are as quick one by one.
LEAST_ARRAYS = 8

# A shard of a pack travels among the commands, and a replay compares it with what was read.
_PACK_BYTES = 64 << 10
_SHARD_BYTES = _PACK_BYTES // LEAST_ARRAYS


class Grid(NamedTuple):
    """The sharding of a pack, and into how many tiles it cuts each leading axis of its arrays."""

    sharding: Any
    tiles: tuple[int, ...]

    def shard_bytes(self, aval: Any) -> int:
        return int(aval.size * aval.dtype.itemsize) // math.prod(self.tiles)

    def pack_shape(self, avals: Sequence[Any]) -> tuple[int, ...]:
        return *self.tiles, sum(map(self.shard_bytes, avals))

    def cut(self, value: NDArray) -> NDArray:
        """A view of an array whose first axes number its tiles, and whose others are a tile's."""
        rank = len(self.tiles)
        pairs = [
            n for axis, tiles in enumerate(self.tiles) for n in (tiles, value.shape[axis] // tiles)
        ]
        split = value.reshape(*pairs, -1)
        return split.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2), 2 * rank)


def device_get(stock: Callable[..., Any], x: Any) -> Any:
    leaves, tree = jax.tree.flatten(x)
    if len(leaves) == 1 and direct.can_download(leaves[0]):
        # There is nothing to wait for beside it.
        return jax.tree.unflatten(tree, [leaves[0].__array__()])
    if len(leaves) < LEAST_ARRAYS or not backend.clients():
        return stock(x)
    download(leaves, all_at_once=True)
    # jaxlib would fetch them again, since it knows only the values that it has fetched itself.
    known = [direct.is_live(leaf) and leaf._npy_value is not None for leaf in leaves]
    leaves = [x._npy_value if is_known else x for x, is_known in zip(leaves, known, strict=True)]
    return jax.tree.unflatten(tree, stock(leaves))


def download(leaves: Sequence[Any], *, all_at_once: bool = False) -> None:
    """Gives the leaves that fit packs their values on the host.

    A pack that fails is left out, so that reading its arrays one by one raises the right error.
    With `all_at_once`, the other leaves are on their way meanwhile.
    """
    if not direct.is_allowed(config.transfer_guard_device_to_host):
        return
    unread = {
        number: (leaf.aval, leaf.sharding)
        for number, leaf in enumerate(leaves)
        if direct.is_live(leaf) and leaf._npy_value is None
    }
    started = []
    for grid, numbers, avals in _packs(unread):
        # Another thread may have deleted one by now.
        with suppress(RuntimeError, ValueError):
            (pack,) = _packer(grid, grid.pack_shape(avals))([leaves[n] for n in numbers])
            pack.copy_to_host_async()
            started.append((grid, numbers, avals, pack))
    if started and all_at_once:
        packed = {number for _, numbers, _, _ in started for number in numbers}
        with config.explicit_device_get_scope():
            jax.copy_to_host_async([leaves[number] for number in unread.keys() - packed])
    for grid, numbers, avals, pack in started:
        with suppress(jax.errors.JaxRuntimeError):
            for number, value in zip(numbers, _unpack(grid, avals, np.asarray(pack)), strict=True):
                leaves[number]._npy_value = value


def shard_np_array(
    stock: Callable[..., Any],
    xs: Sequence[Any],
    shardings: Sequence[Any],
    layouts: Sequence[Any],
    copy_semantics: Sequence[Any],
) -> Any:
    if len(xs) < LEAST_ARRAYS or not direct.is_allowed(config.transfer_guard_host_to_device):
        return stock(xs, shardings, layouts, copy_semantics)
    plain = {
        number: (core.shaped_abstractify(x), shardings[number])
        for number, x in enumerate(xs)
        if layouts[number] is None
        and x.dtype in direct.DTYPES
        and x.dtype == dtypes.canonicalize_dtype(x.dtype)
    }
    results: dict[int, Any] = {}
    for grid, numbers, avals in _packs(plain):
        tiles = (np.ascontiguousarray(grid.cut(np.asarray(xs[number]))) for number in numbers)
        value = np.concatenate([tile.reshape(*grid.tiles, -1).view(np.uint8) for tile in tiles], -1)
        pack = stock([value], [grid.sharding], [None], [copy_semantics[numbers[0]]])
        arrays = _unpacker(grid, avals, shardings[numbers[0]])(pack)
        results.update(zip(numbers, arrays, strict=True))
    rest = [number for number in range(len(xs)) if number not in results]
    columns = ([column[n] for n in rest] for column in (xs, shardings, layouts, copy_semantics))
    results.update(zip(rest, stock(*columns), strict=True))
    return [results[number] for number in range(len(xs))]


def _packs(arrays: dict[int, tuple[Any, Any]]) -> Iterator[tuple[Grid, list[int], tuple[Any, ...]]]:
    """Deals numbered avals and shardings into packs, and gives the numbers and avals in each."""
    groups = defaultdict(list)
    for number, (_, sharding) in arrays.items():
        groups[sharding].append(number)
    for sharding, numbers in groups.items():
        if len(numbers) < LEAST_ARRAYS or (grid := _grid(sharding)) is None:
            continue
        packs: list[list[int]] = [[]]
        room = _PACK_BYTES
        for number in (number for number in numbers if _fits(grid, arrays[number][0])):
            if (size := grid.shard_bytes(arrays[number][0])) > room:
                packs.append([])
                room = _PACK_BYTES
            packs[-1].append(number)
            room -= size
        for pack in (pack for pack in packs if len(pack) >= LEAST_ARRAYS):
            yield grid, pack, tuple(arrays[number][0] for number in pack)


def _fits(grid: Grid, aval: Any) -> bool:
    return (
        aval.dtype in direct.DTYPES
        and aval.ndim >= len(grid.tiles)
        and not any(size % tiles for size, tiles in zip(aval.shape, grid.tiles, strict=False))
        and 0 < grid.shard_bytes(aval) <= _SHARD_BYTES
    )


def _grid(sharding: Any) -> Grid | None:
    """The packs stay in host memory, so that they take none of an accelerator's."""
    if not backend.is_on_cluster(sharding) or sharding.memory_kind != "device":
        return None
    if not isinstance(sharding, jax.NamedSharding):
        is_single = sharding.num_devices == 1
        return Grid(sharding.with_memory_kind("pinned_host"), ()) if is_single else None
    spec = sharding.spec
    if spec.unreduced or spec.reduced or sharding.mesh.manual_axes:
        return None
    axes = [(axis,) if isinstance(axis, str) else axis or () for axis in spec]
    while axes and not axes[-1]:
        axes.pop()
    tiles = tuple(math.prod(sharding.mesh.shape[name] for name in names) for names in axes)
    return Grid(sharding.update(spec=jax.P(*axes), memory_kind="pinned_host"), tiles)


def _unpack(grid: Grid, avals: Sequence[Any], pack: NDArray) -> Iterator[NDArray]:
    start = 0
    for aval in avals:
        value, end = np.empty(aval.shape, aval.dtype), start + grid.shard_bytes(aval)
        tiles = grid.cut(value)
        tiles[...] = pack[..., start:end].view(aval.dtype).reshape(tiles.shape)
        value.flags.writeable, start = False, end
        yield value


@backend.cached
def _packer(grid: Grid, shape: tuple[int, ...]) -> Callable[[list[Any]], Any]:
    return _compile(
        "pack_request", grid, [core.ShapedArray(shape, np.uint8)], grid.sharding, shape=shape
    )


@backend.cached
def _unpacker(grid: Grid, avals: tuple[Any, ...], sharding: Any) -> Callable[[list[Any]], Any]:
    arrays = [(aval.dtype.name, aval.shape) for aval in avals]
    return _compile(
        "unpack_request", grid, avals, sharding, shape=grid.pack_shape(avals), arrays=arrays
    )


def _compile(
    plugin: str, grid: Grid, results: Sequence[Any], sharding: Any, **request: Any
) -> Callable[[list[Any]], Any]:
    """A program that `crates/server/src/plugins/packing.rs` reads, as a function of arrays."""
    request["place"] = _plugin_programs.place(grid.sharding, len(grid.tiles) + 1)
    executable = _plugin_programs.load(backend.client_of(sharding), plugin, request)
    handlers = [
        pxla.global_aval_to_result_handler(
            core.update_aval_with_sharding(aval, sharding), sharding, True
        )
        for aval in results
    ]
    return lambda args: executable.execute_sharded(args).consume_with_handlers(handlers)
