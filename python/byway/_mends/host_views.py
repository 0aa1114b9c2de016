"""What needs an array or a program in this process's memory, served from a local copy: the buffer
protocol, DLPack, and the cost analysis of a program that has not been compiled."""

import threading
from typing import Any

import jax
from jax._src.array import ArrayImpl
from jaxlib import _jax

from byway._mends import backend

# NumPy swallows whatever `__buffer__` raises, even Ctrl-C, and goes on to `__array__`.
_cut_short = threading.local()


def install() -> None:
    array_type: Any = ArrayImpl
    stock_buffer, stock_dlpack = array_type.__buffer__, array_type.__dlpack__
    stock_array = array_type.__array__
    stock_costs = _jax.hlo_module_cost_analysis

    def export_buffer(array: Any, flags: int) -> Any:
        if not _is_remote_shard(array):
            return stock_buffer(array, flags)
        _cut_short.wait = None
        try:
            # NumPy asks for this first, so the usual types take the shortest way.
            if array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1:
                return memoryview(array._value)
            return stock_buffer(_local_copy(array), flags)
        except (KeyboardInterrupt, SystemExit) as signalled:
            _cut_short.wait = id(array), signalled
            raise

    def export_array(array: Any, *args: Any, **options: Any) -> Any:
        wait, _cut_short.wait = getattr(_cut_short, "wait", None), None
        if wait is not None and wait[0] == id(array):
            raise wait[1]
        return stock_array(array, *args, **options)

    def export_dlpack(array: Any, **options: Any) -> Any:
        if not _is_remote_shard(array):
            return stock_dlpack(array, **options)
        if options.get("copy") is False:
            raise BufferError("an array on a byway cluster can only be exported as a copy")
        return stock_dlpack(_local_copy(array), **options)

    def cost_analysis(client: Any, module: Any) -> Any:
        is_remote = backend.address_of(client) is not None
        return stock_costs(jax.devices("cpu")[0].client if is_remote else client, module)

    array_type.__buffer__, array_type.__dlpack__ = export_buffer, export_dlpack
    array_type.__array__ = export_array
    _jax.hlo_module_cost_analysis = cost_analysis


def _is_remote_shard(array: Any) -> bool:
    return array.sharding.num_devices == 1 and backend.is_on_cluster(array.sharding)


def _local_copy(array: Any) -> Any:
    return jax.device_put(array._value, jax.devices("cpu")[0])
