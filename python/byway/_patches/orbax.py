"""Orbax's handlers for `jax.Array`, which pull every byte through the client unless told otherwise.

The handlers' classes are patched, not the registries, since both of Orbax's APIs make handlers of
their own. Arrays that are not on a cluster, and handlers with a dispatcher, take Orbax's own path.
"""

import asyncio
import base64
import functools
import json
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format
from orbax.checkpoint._src.futures import future
from orbax.checkpoint._src.metadata import array_metadata
from orbax.checkpoint._src.metadata import sharding as sharding_metadata
from orbax.checkpoint._src.serialization import cloud_pathways_array_handler as pathways
from orbax.checkpoint._src.serialization import jax_array_handlers as handlers
from orbax.checkpoint._src.serialization import types

from byway._checkpoints import persistence, settings
from byway._checkpoints.persistence import Entry
from byway._patches import backend

_log = logging.getLogger("byway")

# Several handlers of one save may add to the same two files.
_metadata_lock = threading.Lock()


async def serialize(
    stock: Callable[..., Any],
    self: Any,
    values: Sequence[Any],
    infos: Sequence[Any],
    args: Any = None,
) -> Any:
    if not _is_ours(self, [getattr(value, "sharding", None) for value in values]) or any(
        info.compression_spec.algorithm not in ("none", "zstd") for info in infos
    ):
        return await stock(self, values, infos, args)
    args = args or [types.SaveArgs()] * len(values)
    types.check_input_arguments(values, infos, args)
    save = _Save(self, values, infos, args)
    return [future.CommitFutureAwaitingContractedSignals(save.run(), name="byway_save")]


async def deserialize(
    stock: Callable[..., Any], self: Any, infos: Sequence[Any], args: Any = None
) -> Any:
    if args is None or not _is_enabled(self):
        return await stock(self, infos, args)
    types.check_input_arguments(infos, args)
    await asyncio.gather(*(info.await_path_creation() for info in infos))
    folder = infos[0].parent_dir
    targets = await handlers._deserialize_shardings(infos, args, (folder / "_sharding").exists())
    shardings = [target.sharding if isinstance(target, Format) else target for target in targets]
    if not _is_ours(self, shardings):
        return await stock(self, infos, args)
    entries = await _wanted(self, infos, args, shardings)
    try:
        arrays = await asyncio.to_thread(
            persistence.read, persistence.resolve(str(folder)), entries, "zarr", _timeout(self)
        )
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("UNIMPLEMENTED"):
            raise
        _log.warning("this restore passes through the client: %s", error)
        return await stock(self, infos, args)
    store = self._array_metadata_store
    if store is not None and (stored := await store.read(checkpoint_dir=folder)):
        arrays = list(handlers._wrap_random_key_data(stored, infos, arrays))
    for n, (arg, target) in enumerate(zip(args, targets, strict=True)):
        if _is_key(arg.dtype) and not _is_key(arrays[n].dtype):
            arrays[n] = jax.random.wrap_key_data(arrays[n], dtype=arg.dtype)
        if isinstance(target, Format) and target.layout is not None:
            arrays[n] = jax.device_put(arrays[n], target)
    return arrays


class _Save:
    """A save whose arrays are held, and that waits for Orbax to make its folder."""

    def __init__(
        self, handler: Any, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any]
    ) -> None:
        self._handler, self._infos, self._timeout = handler, infos, _timeout(handler)
        self._keys = {
            info.name: {array_metadata.RANDOM_KEY_IMPL: str(jax.random.key_impl(value))}
            for value, info in zip(values, infos, strict=True)
            if _is_key(value.dtype)
        }
        data = [jax.random.key_data(v) if _is_key(v.dtype) else v for v in values]
        self._arrays: Any = persistence.snapshot(data)
        self._entries = [
            Entry(
                info.name,
                array.shape,
                np.dtype(
                    array.dtype if arg.dtype is None or info.name in self._keys else arg.dtype
                ),
                array.sharding,
                {"chunk_bytes": arg.chunk_byte_size},
            )
            for array, info, arg in zip(data, infos, args, strict=True)
        ]
        compression = infos[0].compression_spec
        self._layout = {
            "ocdbt": bool(infos[0].is_ocdbt_checkpoint),
            "zarr3": bool(infos[0].use_zarr3),
            "zstd": settings.zstd_level(compression.algorithm, getattr(compression, "level", None)),
        }
        for info in infos:
            handler._callback.on_transfer_end(info.keypath)

    async def run(self) -> None:
        try:
            await asyncio.gather(*(info.await_path_creation() for info in self._infos))
            folder = self._infos[0].parent_dir
            location, layout = persistence.resolve(str(folder)), {"zarr": self._layout}
            wait = persistence.write(location, self._entries, self._arrays, layout, self._timeout)
        finally:
            self._arrays = None
        try:
            with _metadata_lock:
                await self._describe(folder)
        finally:
            wait()
        for info in self._infos:
            self._handler._callback.on_write_end(info.keypath)

    async def _describe(self, folder: Any) -> None:
        """Writes the two files in which Orbax's own handler describes the arrays."""
        if self._handler._enable_write_sharding_file:
            path, describe = folder / "_sharding", functools.cache(_describe_sharding)
            shardings = json.loads(path.read_text()) if path.exists() else {}
            for entry in self._entries:
                if text := describe(entry.sharding):
                    shardings[base64.urlsafe_b64encode(entry.name.encode()).decode()] = text
            path.write_text(json.dumps(shardings))
        if (store := self._handler._array_metadata_store) is not None:
            await store.write(folder, [self._array_metadata(e) for e in self._entries], 0)

    def _array_metadata(self, entry: Entry) -> Any:
        shard, level = entry.sharding.shard_shape(entry.shape), self._layout["zstd"]
        return array_metadata.ArrayMetadata(
            param_name=entry.name,
            shape=entry.shape,
            dtype=entry.dtype,
            write_shape=shard,
            chunk_shape=shard,
            use_ocdbt=self._layout["ocdbt"],
            use_zarr3=self._layout["zarr3"],
            ext_metadata=self._keys.get(entry.name),
            compression_algorithm="none" if level is None else "zstd",
            compression_level=level,
        )


async def _wanted(
    handler: Any, infos: Sequence[Any], args: Sequence[Any], shardings: Sequence[Any]
) -> list[Entry]:
    """The arrays to ask for, with keys as their data and any gaps filled in from storage."""
    specs = [handlers._physical_read_spec(*pair) for pair in zip(args, shardings, strict=True)]
    vague = [n for n, (shape, dtype, _) in enumerate(specs) if shape is None or dtype is None]
    found = await handler.metadata([infos[n] for n in vague]) if vague else []
    stored = dict(zip(vague, found, strict=True))
    entries = []
    for n, (shape, dtype, sharding) in enumerate(specs):
        shape = tuple(map(int, stored[n].shape if shape is None else shape))
        dtype = jax.dtypes.canonicalize_dtype(stored[n].dtype if dtype is None else dtype)
        options = {"resize": not getattr(args[n], "strict", True)}
        entries.append(Entry(infos[n].name, shape, np.dtype(dtype), sharding, options))
    return entries


def _is_enabled(handler: Any) -> bool:
    return settings.is_enabled() and handler._dispatcher is None and handler._metadata_key is None


def _is_ours(handler: Any, shardings: Sequence[Any]) -> bool:
    def is_on_cluster(sharding: Any) -> bool:
        return isinstance(sharding, jax.sharding.Sharding) and backend.is_on_cluster(sharding)

    return _is_enabled(handler) and bool(shardings) and all(map(is_on_cluster, set(shardings)))


def _is_key(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _timeout(handler: Any) -> float:
    if isinstance(handler, pathways.CloudPathwaysArrayHandler):
        return settings.timeout_seconds(handler.timeout.total_seconds())
    return settings.timeout_seconds()


def _describe_sharding(sharding: Any) -> str | None:
    described = sharding_metadata.from_jax_sharding(sharding)
    return None if described is None else str(described.to_serialized_string())
