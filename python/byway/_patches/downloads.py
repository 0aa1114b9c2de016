"""Reading an array's value, and saying once that much of that is slow for sharded arrays."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from byway._patches import backend, prefetch, scalars

_NOTICE_BYTES = 1 << 30

# Metrics and samples add up over a long run, and are not what the notice is about.
_LEAST_BYTES = 1 << 20

_IS_SHARD = "_byway_is_shard"

_lock = threading.Lock()
_pulled = 0


def fget(stock: Callable[[Any], Any], self: Any) -> Any:
    """The getter of an array's value on the host."""
    if self._npy_value is None:
        scalars.before_read(self)
    if self._npy_value is not None:
        return stock(self)
    if (value := prefetch.value_of(self)) is not None:
        self._npy_value = value
    value = stock(self)
    if (
        value.nbytes >= _LEAST_BYTES
        and backend.is_on_cluster(self.sharding)
        and (self.sharding.num_devices > 1 or hasattr(self, _IS_SHARD))
    ):
        _count(value.nbytes)
    return value


def copy_to_host_async(stock: Callable[[Any], None], self: Any) -> None:
    if not prefetch.start(self):
        stock(self)


def init(
    stock: Callable[..., None],
    self: Any,
    device: Any,
    sharding: Any,
    global_shape: Any,
    data: Any = None,
) -> None:
    """Marks a shard's data, which is an array on one device like any other."""
    stock(self, device, sharding, global_shape, data)
    if sharding.num_devices > 1 and hasattr(data, "_npy_value"):
        setattr(data, _IS_SHARD, True)


def _count(size: int) -> None:
    global _pulled
    with _lock:
        is_due = _pulled <= _NOTICE_BYTES < _pulled + size
        _pulled += size
    if is_due:
        logging.getLogger("byway").warning(
            "this script has pulled over 1 GiB of sharded arrays through the client, which is "
            "slow. To store arrays, use Orbax, jax.experimental.array_serialization or "
            "byway.safetensors, with which each worker writes its own shards. To work on them in "
            "Python, use jax.experimental.colocated_python."
        )
