"""JAX's own serializer, which would pull every shard through the client to TensorStore.

All its entry points end in one coroutine for each array. Those that an event loop starts together
go to the workers as one request for each folder. A spec with options of its own stays with JAX.
"""

import asyncio
import functools
import logging
import math
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorstore as ts
from jax._src.array import ArrayImpl
from jax.experimental.array_serialization import tensorstore_impl
from jax.experimental.layout import Format

from byway._checkpoints import persistence, s3, settings
from byway._checkpoints.persistence import Entry
from byway._patches import backend

# JAX cuts a larger shard into several chunks, under zarr 3.
_CHUNK_BYTES = 2 << 30

# The arguments that make no difference to what is stored or restored.
_HARMLESS = {"context", "primary_host", "byte_limiter"}


class _Store(NamedTuple):
    """A folder of arrays, or an OCDBT database of them."""

    folder: str
    ocdbt: bool
    zarr3: bool


class _Wanted(NamedTuple):
    name: str
    spec: Any
    context: Any
    sharding: Any
    shape: Sequence[int] | None
    dtype: Any


class _Batch(NamedTuple):
    items: list[Any]
    task: "asyncio.Task[Any]"


# The batches that can still be joined, by their loop, their work and their store.
_open: dict[tuple[Any, Any, _Store], _Batch] = {}


async def async_serialize(
    stock: Callable[..., Any],
    arr_inp: Any,
    tensorstore_spec: Any,
    commit_future: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    store, name = _locate(tensorstore_spec)
    if store is None or args or not _are_usual(options) or not _is_ours(arr_inp, tensorstore_spec):
        if store is not None and store.ocdbt:
            await _wait_for_workers(store)
        return await stock(arr_inp, _with_access(tensorstore_spec), commit_future, *args, **options)
    durable, _ = await _in_batch(_save, store, (name, arr_inp))
    if commit_future is None:
        await asyncio.wrap_future(durable)
    else:
        commit_future.append(durable)
    return [None] * arr_inp.sharding.num_devices


async def async_deserialize(
    stock: Callable[..., Any],
    in_type: Any,
    tensorstore_spec: Any,
    global_shape: Sequence[int] | None = None,
    dtype: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    store, name = _locate(tensorstore_spec)
    target, wanted = in_type, dtype
    if isinstance(in_type, jax.ShapeDtypeStruct):
        target, wanted = in_type.format, in_type.dtype if dtype is None else dtype
    sharding = target.sharding if isinstance(target, Format) else target
    if store is not None and not args and _are_usual(options) and _is_on_cluster(sharding):
        context = options.get("context", tensorstore_impl._TS_CONTEXT)
        item = _Wanted(
            name, _with_access(tensorstore_spec), context, sharding, global_shape, wanted
        )
        arrays, position = await _in_batch(_restore, store, item)
        if arrays is not None:
            has_layout = isinstance(target, Format) and target.layout is not None
            return jax.device_put(arrays[position], target) if has_layout else arrays[position]
    return await stock(
        in_type, _with_access(tensorstore_spec), global_shape, dtype, *args, **options
    )


def run_deserialization(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """With Python's own handler of Ctrl-C in place, `asyncio.run` before Python 3.12.2 takes the
    `repr` of its result, which downloads the arrays."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return stock(*args, **options)
    signal.signal(signal.SIGINT, functools.partial(signal.default_int_handler))
    try:
        return stock(*args, **options)
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


async def _in_batch(
    work: Callable[[_Store, list[Any]], Awaitable[Any]], store: _Store, item: Any
) -> tuple[Any, int]:
    """The result of the work on all items that come at once, and this one's position."""
    key = asyncio.get_running_loop(), work, store

    async def run() -> Any:
        try:
            await asyncio.sleep(0)
        finally:
            items = _open.pop(key).items
        return await work(store, items)

    if key not in _open:
        _open[key] = _Batch([], asyncio.create_task(run()))
    items, task = _open[key]
    position = len(items)
    items.append(item)
    return await task, position


async def _wait_for_workers(store: _Store) -> None:
    """TensorStore and the workers must not add to one database at the same time."""
    await asyncio.sleep(0)
    for (loop, work, other), batch in list(_open.items()):
        if (loop, work, other.folder) == (asyncio.get_running_loop(), _save, store.folder):
            await asyncio.wrap_future(await batch.task)


async def _save(store: _Store, items: list[tuple[str, Any]]) -> Future[None]:
    """Returns once the arrays may be donated, with the future of their commit."""
    location, names = _spread(store, [name for name, _ in items])
    if "://" not in location:
        # A worker that does not see it then says so, and does not write to a disk of its own.
        os.makedirs(location, exist_ok=True)
    entries, arrays = [], [array for _, array in items]
    for name, x in zip(names, arrays, strict=True):
        shard = math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        options = {"chunk_bytes": min(shard, _CHUNK_BYTES) if store.zarr3 else shard}
        entries.append(Entry(name, x.shape, x.dtype, x.sharding, options))
    layout = {"ocdbt": store.ocdbt, "zarr3": store.zarr3, "zstd": settings.zstd_level()}
    wait = persistence.write(
        location, entries, arrays, {"tensor_store": layout}, settings.timeout_seconds()
    )
    waiter = ThreadPoolExecutor(1, "byway_save")
    durable = waiter.submit(wait)
    waiter.shutdown(wait=False)
    return durable


async def _restore(store: _Store, items: list[_Wanted]) -> list[jax.Array] | None:
    """The arrays, unless the workers cannot read their format."""
    location, names = _spread(store, [item.name for item in items])
    # This reads only the metadata, and fails as JAX does if that does not fit a spec.
    opened = await asyncio.gather(
        *(ts.open(_with_any_codecs(it.spec), open=True, context=it.context) for it in items)
    )
    entries = []
    for name, item, stored in zip(names, items, opened, strict=True):
        shape = tuple(map(int, stored.shape if item.shape is None else item.shape))
        dtype = stored.dtype.numpy_dtype if item.dtype is None else item.dtype
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
        entries.append(Entry(name, shape, dtype, item.sharding, {"resize": True}))
    source, timeout = {"tensor_store": {"ocdbt": store.ocdbt}}, settings.timeout_seconds()
    try:
        return await asyncio.to_thread(persistence.read, location, entries, source, timeout)
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("UNIMPLEMENTED"):
            raise
        logging.getLogger("byway").warning("this restore passes through the client: %s", error)
        return None


def _with_access(spec: Any) -> Any:
    """TensorStore would look for any bucket in Amazon's own S3, and try again for minutes."""
    if _locate(spec)[0] is None:
        return spec
    plain = spec.to_json() if isinstance(spec, ts.Spec) else spec
    keys = plain["kvstore"]
    is_ocdbt = isinstance(keys, dict) and keys["driver"] == "ocdbt"
    location = _location(keys["base"] if is_ocdbt else keys) or ""
    if not s3.is_s3(location):
        return spec
    base = s3.kvstore(f"{location}/")
    return plain | {"kvstore": keys | {"base": base} if is_ocdbt else base}


def _with_any_codecs(spec: Any) -> Any:
    """JAX's spec for a zarr 3 array names no codec, and the workers add one for checksums."""
    if not isinstance(spec, dict) or spec.get("metadata", {}).get("codecs") != []:
        return spec
    return spec | {"metadata": {k: v for k, v in spec["metadata"].items() if k != "codecs"}}


def _spread(store: _Store, names: list[str]) -> tuple[str, list[str]]:
    """A location and the names in it. The folder above a lone array need not be the user's."""
    if len(names) == 1 and not store.ocdbt:
        return f"{store.folder}/{names[0]}", [""]
    return store.folder or "/", names


def _locate(spec: Any) -> tuple[_Store | None, str]:
    """Where an array is, if its spec is like those that JAX makes."""
    spec = spec.to_json() if isinstance(spec, ts.Spec) else spec
    if not _has_only(spec, "driver", "kvstore", "metadata", "dtype"):
        return None, ""
    keys = spec.get("kvstore")
    ocdbt = _has_only(keys, "driver", "base", "path") and keys.get("driver") == "ocdbt"
    location = _location(keys.get("base") if ocdbt else keys)
    if location is None or spec.get("driver") not in ("zarr", "zarr3"):
        return None, ""
    folder, _, name = location.rpartition("/")
    if ocdbt:
        folder, name = location, (keys.get("path") or "").rstrip("/")
    return _Store(folder, ocdbt, spec["driver"] == "zarr3"), name


def _location(keys: Any) -> str | None:
    if isinstance(keys, str):
        is_plain = "://" in keys and persistence.has_storage(keys) and not set(keys) & set("%|?")
        path = keys.removeprefix("file://") if is_plain else None
    elif _has_only(keys, "driver", "path") and keys.get("driver") == "file":
        path = str(keys.get("path", ""))
    elif _has_only(keys, "driver", "bucket", "path") and keys.get("driver") in ("gcs", "s3"):
        scheme = "gs" if keys["driver"] == "gcs" else "s3"
        path = f"{scheme}://{keys.get('bucket', '')}/{keys.get('path', '')}"
    else:
        path = None
    return path and (path.rstrip("/") if "://" in path else os.path.abspath(path)) or None


def _has_only(spec: Any, *members: str) -> bool:
    return isinstance(spec, dict) and spec.keys() <= set(members)


def _are_usual(options: dict[str, Any]) -> bool:
    return all(name in _HARMLESS or not value for name, value in options.items())


def _is_ours(array: Any, spec: Any) -> bool:
    if not (isinstance(array, ArrayImpl) and isinstance(spec, dict)):
        return False
    usual = tensorstore_impl._get_tensorstore_metadata(array, driver=spec["driver"])
    return (
        _is_on_cluster(array.sharding)
        and spec.get("metadata", usual) == usual
        and spec.get("dtype", array.dtype.name) == array.dtype.name
    )


def _is_on_cluster(sharding: Any) -> bool:
    is_sharding = isinstance(sharding, jax.sharding.Sharding)
    return is_sharding and backend.is_on_cluster(sharding) and settings.is_enabled()
