"""NumPy arrays on their way to the cluster.

The stock client reads an array's own memory, later and from another thread. It refuses negative
and zero strides, sends a view's whole span, and lets uploads pile up without bound. Here each shard
is copied once, densely, at the call, and a caller that runs far ahead waits. A large dense shard is
not copied: the call uploads it directly instead, and waits until it has left.

Every array passes `batched_device_put` for that. jaxlib has two short cuts around that function, in
`shard_args` and in the calls of compiled functions, and the other wrappers close those.
"""

import itertools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import tree_util
from jax._src.interpreters import pxla
from jaxlib import _jax

from byway._patches import backend, callbacks, constants, direct, pacing

# A new upload waits while this much has not left the process. Each one holds a thread until then.
_UNSENT_BYTES = 256 << 20
_UNSENT_SHARDS = 128

# A copy of this size would delay its upload, and soon make the next one wait all the same.
_LENT_BYTES = _UNSENT_BYTES // 4

# How long a fork waits for the uploads under way.
_FORK_SECONDS = 0.5

# `jit` hands NumPy arguments straight to the client, except those with a layout. This stands in.
_NO_LAYOUT: Any = object()

# The copies that the client may still hold, with their sizes.
_unsent: dict[int, tuple["weakref.ref[Any]", int]] = {}
_numbers = itertools.count()


def install() -> None:
    os.register_at_fork(before=_finish_uploads, after_in_child=_unsent.clear)


def batched_device_put(
    stock: Callable[..., Any], aval: Any, sharding: Any, xs: Sequence[Any], *args: Any, **kw: Any
) -> Any:
    if not any(isinstance(x, np.ndarray) for x in xs) or not backend.is_on_cluster(sharding):
        return stock(aval, sharding, xs, *args, **kw)
    if callbacks.is_in_callback():
        raise RuntimeError(
            "a Python callback cannot put an array on the cluster: the upload would wait "
            "behind the program that is waiting for the callback"
        )
    pacing.before_transfer(backend.client_of(sharding))
    _wait_while(_is_full)
    copies: dict[Any, Any] = {}
    xs = [_copy(x, copies) if isinstance(x, np.ndarray) else x for x in xs]
    is_lent = not all(copy.flags.owndata for copy in copies.values())
    if is_lent and (result := _upload_directly(aval, sharding, xs, *args, **kw)) is not None:
        return result
    result = stock(aval, sharding, xs, *args, **kw)
    # Only now: a traceback could keep the copies of a refused upload alive for ever.
    lent = [weakref.ref(copy) for copy in copies.values() if not copy.flags.owndata]
    _unsent.update({next(_numbers): (weakref.ref(it), it.nbytes) for it in copies.values()})
    del xs, copies
    _wait_while(lambda: any(view() is not None for view in lent))
    return result


def shard_args(stock: Callable[..., Any], shardings: Any, *args: Any, fallback: Any = None) -> Any:
    if fallback is not None and any(map(backend.is_on_cluster, shardings)):
        return fallback(shardings, *args)
    return stock(shardings, *args, fallback=fallback)


def cc_shard_arg(stock: Callable[..., Any], x: Any, sharding: Any, layout: Any) -> Any:
    return stock(x, sharding, None if layout is _NO_LAYOUT else layout)


def get_fastpath_data(
    stock: Callable[..., Any], executable: Any, out_tree: Any, args_flat: Any, *args: Any, **kw: Any
) -> Any:
    data = stock(executable, out_tree, args_flat, *args, **kw)
    is_remote = data is not None and backend.address_of(data.xla_executable.client) is not None
    # Each launch with callbacks must pass Python, which gives them the caller's settings.
    if is_remote and executable.unsafe_call.has_host_callbacks:
        return None
    return _divert(data, args_flat)


def create_cpp_call(stock: Callable[..., Any], self: Any, params: Any) -> Any:
    """Makes the function behind `lower().compile()`."""
    if backend.address_of(self.xla_executable.client) is None:
        return stock(self, params)

    def create() -> Any:
        if (call := stock(self, params)) is None:
            return None

        def cache_miss(*args: Any, **kwargs: Any) -> Any:
            results, data, *rest = call._cache_miss(*args, **kwargs)
            flat = tree_util.dispatch_registry.flatten((args, kwargs))[0]
            return results, _divert(data, flat), *rest

        name, keys = self.unsafe_call.name, pxla.JitGlobalCppCacheKeys()
        registry = tree_util.dispatch_registry
        return _jax.pjit(name, None, cache_miss, [], [], keys, registry, pxla.cc_shard_arg)

    return constants.renew_after_losses(self, params, create)


def _upload_directly(
    aval: Any, sharding: Any, xs: Any, devices: Any, committed: bool = True, *_: Any, **__: Any
) -> Any:
    return direct.upload(aval, sharding, xs, devices, committed)


def _divert(data: Any, args: Sequence[Any]) -> Any:
    """Makes later calls like this one hand their NumPy arguments to `cc_shard_arg`."""
    if data is None or backend.address_of(data.xla_executable.client) is None:
        return data
    given = zip([*data.const_args, *args], data.kept_var_bitvec, strict=True)
    kept = [arg for arg, is_kept in given if is_kept]
    layouts = [
        _NO_LAYOUT if layout is None and _may_be_numpy(arg) else layout
        for arg, layout in zip(kept, data.in_device_local_layouts, strict=True)
    ]
    return data._replace(in_device_local_layouts=layouts)


def _may_be_numpy(arg: Any) -> bool:
    """Whether jaxlib would take a call with a NumPy array in this place for the same call."""
    return not isinstance(arg, jax.Array) and not jax.typeof(arg).weak_type


def _copy(x: np.ndarray[Any, Any], copies: dict[Any, Any]) -> Any:
    """A dense copy, or a new view of a large one, made once for all views of the same elements."""
    is_text = x.dtype.kind == "T"
    view = id(x) if is_text else (x.__array_interface__["data"][0], x.shape, x.strides)
    if view not in copies:
        is_lent = x.nbytes >= _LENT_BYTES and x.flags.c_contiguous and not is_text
        copies[view] = x.view() if is_lent else x.copy(order="C")
    return copies[view]


def _is_full() -> bool:
    """Drops the entries of sent copies. A weak reference's callback could swallow Ctrl-C."""
    sizes = []
    for number, (copy, size) in _unsent.copy().items():
        if copy() is None:
            _unsent.pop(number, None)
        else:
            sizes.append(size)
    return len(sizes) >= _UNSENT_SHARDS or sum(sizes) >= _UNSENT_BYTES


def _finish_uploads() -> None:
    """An upload's thread takes a lock of jaxlib as it lets go of its copy. A child that was forked
    at that moment would wait for the lock in its first call of JAX."""
    end = time.monotonic() + _FORK_SECONDS

    def is_uploading() -> bool:
        return any(copy() is not None for copy, _ in _unsent.copy().values())

    _wait_while(lambda: is_uploading() and time.monotonic() < end)


def _wait_while(condition: Callable[[], bool]) -> None:
    while condition():
        # The client lets go of a copy from a thread without the GIL, which only queues that.
        _jax.collect_garbage()
        if condition():
            time.sleep(0.001)
