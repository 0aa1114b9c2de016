"""`jax.device_put` of an array that is already on devices.

Stock JAX changes an array's tiling by downloading and uploading all of it, and cannot copy between
a proxy backend and a local one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import literals
from jax._src.interpreters import pxla
from jaxlib import _pathways  # type: ignore[attr-defined]

from byway._patches import backend, pacing


def shard_device_array(
    stock: Callable[..., Any], x: Any, devices: Any, indices: Any, sharding: Any
) -> Any:
    if backend.is_on_cluster(sharding) and x.dtype.kind != "T":
        return _pathways._transfer_to_shardings([x], [sharding])[0]
    return stock(x, devices, indices, sharding)


shard_sharded_device_array_slow_path = shard_device_array


def array_shard_arg(
    stock: Callable[..., Any],
    xs: Sequence[Any],
    shardings: Sequence[Any],
    layouts: Sequence[Any],
    copy_semantics: Sequence[Any],
) -> Any:
    if xs and xs[0].sharding != shardings[0]:
        pacing.before_transfer(backend.client_of(shardings[0]))
    crosses = [_crosses(x.sharding, to) for x, to in zip(xs, shardings, strict=True)]
    if not any(crosses):
        return stock(xs, shardings, layouts, copy_semantics)
    from_host = pxla.shard_arg_handlers[np.ndarray]
    results: list[Any] = []
    for crossing, x, *rest in zip(crosses, xs, shardings, layouts, copy_semantics, strict=True):
        handler, value = (from_host, host_value(x)) if crossing else (stock, x)
        results += handler([value], *([item] for item in rest))
    return results


def host_value(x: Any) -> Any:
    """The array's value, marked so that JAX keeps its dtype and whether that is weak."""
    return literals.TypedNdArray(np.asarray(x), jax.core.ShapedArray(x.shape, x.dtype, x.weak_type))


def _crosses(source: Any, target: Any) -> bool:
    """Whether two shardings are on different backends, one of them a cluster."""
    clients = backend.client_of(source), backend.client_of(target)
    return clients[0] is not clients[1] and any(map(backend.address_of, clients))
