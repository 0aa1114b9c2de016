"""NumPy arrays on their way to the cluster.

The stock client reads an array's own memory, later and from another thread. It refuses negative
and zero strides, sends a view's whole span, and lets uploads pile up without bound. Here each shard
is copied once, densely, at the call, and a caller that runs far ahead waits. A large dense shard is
not copied: the call waits until it has left instead.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src import pjit
from jax._src.interpreters import pxla
from jaxlib import _jax, xla_client

from byway._mends import backend, callbacks

# A new upload waits while this much has not left the process. Each one holds a thread until then.
_UNSENT_BYTES = 256 << 20
_UNSENT_SHARDS = 128

# A copy of this size would delay its upload, and soon make the next one wait all the same.
_LENT_BYTES = _UNSENT_BYTES // 4

# `jit` hands NumPy arguments straight to the client, except those with a layout. This stands in.
_NO_LAYOUT: Any = object()

# The size of each copy that the client still holds, by the copy's id.
_unsent: dict[int, tuple["weakref.ref[Any]", int]] = {}


def install() -> None:
    _copy_shards()
    _keep_arrays_out_of_cpp()


def _copy_shards() -> None:
    stock = xla_client.batched_device_put

    def batched_device_put(
        aval: Any, sharding: Any, xs: Sequence[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not any(isinstance(x, np.ndarray) for x in xs) or not backend.is_on_cluster(sharding):
            return stock(aval, sharding, xs, *args, **kwargs)
        if callbacks.is_in_callback():
            raise RuntimeError(
                "a Python callback cannot put an array on the cluster: the upload would wait "
                "behind the program that is waiting for the callback"
            )
        _wait_while(_is_full)
        copies: dict[Any, Any] = {}
        xs = [_copy(x, copies) if isinstance(x, np.ndarray) else x for x in xs]
        result = stock(aval, sharding, xs, *args, **kwargs)
        # Only now: a traceback could keep the copies of a refused upload alive for ever.
        lent = [weakref.ref(copy) for copy in copies.values() if not copy.flags.owndata]
        _unsent.update(map(_entry, copies.values()))
        del xs, copies
        _wait_while(lambda: any(view() is not None for view in lent))
        return result

    xla_client.batched_device_put = batched_device_put


def _keep_arrays_out_of_cpp() -> None:
    """Sends JAX's two C++ short cuts for NumPy arrays through `batched_device_put`."""
    stock_shard_args, stock_fastpath = pxla.shard_args, pjit._get_fastpath_data

    def shard_args(shardings: Any, layouts: Any, *args: Any, **kwargs: Any) -> Any:
        layouts = [None if layout is _NO_LAYOUT else layout for layout in layouts]
        return stock_shard_args(shardings, layouts, *args, **kwargs)

    def get_fastpath_data(executable: Any, out_tree: Any, flat: Any, *args: Any, **kw: Any) -> Any:
        data = stock_fastpath(executable, out_tree, flat, *args, **kw)
        if data is None or backend.address_of(data.xla_executable.client) is None:
            return data
        given = zip([*data.const_args, *flat], data.kept_var_bitvec, strict=False)
        kept = [arg for arg, is_kept in given if is_kept]
        layouts = list(data.in_device_local_layouts)
        if len(kept) == len(layouts):
            for index, arg in enumerate(kept):
                if layouts[index] is None and isinstance(arg, np.ndarray) and arg.ndim:
                    layouts[index] = _NO_LAYOUT
        return data._replace(in_device_local_layouts=layouts)

    pxla.shard_args = shard_args
    pjit._get_fastpath_data = get_fastpath_data  # type: ignore[assignment]
    if not hasattr(_jax, "shard_args"):
        return
    stock_cpp = _jax.shard_args

    def shard_args_in_cpp(shardings: Any, *args: Any, fallback: Any = None) -> Any:
        if fallback is not None and any(map(backend.is_on_cluster, shardings)):
            return fallback(shardings, *args)
        return stock_cpp(shardings, *args, fallback=fallback)

    _jax.shard_args = shard_args_in_cpp


def _copy(x: np.ndarray[Any, Any], copies: dict[Any, Any]) -> Any:
    """A dense copy, or a new view of a large one, made once for all views of the same elements."""
    is_text = x.dtype.kind == "T"
    view = id(x) if is_text else (x.__array_interface__["data"][0], x.shape, x.strides)
    if view not in copies:
        is_lent = x.nbytes >= _LENT_BYTES and x.flags.c_contiguous and not is_text
        copies[view] = x.view() if is_lent else x.copy(order="C")
    return copies[view]


def _entry(copy: np.ndarray[Any, Any]) -> tuple[int, tuple["weakref.ref[Any]", int]]:
    key = id(copy)
    return key, (weakref.ref(copy, lambda _: _unsent.pop(key, None)), copy.nbytes)


def _is_full() -> bool:
    sizes = [size for _, size in _unsent.copy().values()]
    return len(sizes) >= _UNSENT_SHARDS or sum(sizes) >= _UNSENT_BYTES


def _wait_while(condition: Callable[[], bool]) -> None:
    while condition():
        # The client lets go of a copy from a thread without the GIL, which only queues that.
        _jax.collect_garbage()
        if condition():
            time.sleep(0.001)
