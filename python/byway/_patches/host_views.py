"""What needs an array or a program in this process's memory, served through a local copy: the
buffer protocol, DLPack in both directions, and the cost analysis of a lowered program."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla

from byway import _native
from byway._patches import backend, callbacks, platforms


def install() -> None:
    _native.forward_buffers(ArrayImpl, _buffer_exporter)


def array(stock: Callable[..., Any], self: Any, *args: Any, **options: Any) -> Any:
    # NumPy swallows whatever the buffer protocol raises, even Ctrl-C, and goes on to `__array__`.
    _native.raise_export_interrupt(self)
    return stock(self, *args, **options)


def dlpack(stock: Callable[..., Any], self: Any, **options: Any) -> Any:
    if not _is_remote_shard(self):
        return stock(self, **options)
    if options.get("copy") is False:
        raise BufferError("an array on a byway cluster can only be exported as a copy")
    return stock(_copy_to(platforms.local_cpu(), self), **options)


def device_from_local_hardware_id(stock: Callable[..., Any], client: Any, number: int) -> Any:
    """The device to which `from_dlpack` takes a tensor in this process's memory."""
    is_cpu_cluster = backend.address_of(client) is not None and client.platform == "cpu"
    return client.devices()[number] if is_cpu_cluster else stock(client, number)


def get_stream_for_external_ready_events(stock: Callable[..., Any], device: Any) -> Any:
    return stock(device) if backend.address_of(device.client) is None else None


def dlpack_managed_tensor_to_buffer(
    stock: Callable[..., Any], tensor: Any, device: Any, *args: Any
) -> Any:
    if backend.address_of(device.client) is None:
        return stock(tensor, device, *args)
    local = stock(tensor, platforms.local_cpu(), *args)
    return local if callbacks.is_in_callback() else _copy_to(device, local)


def hlo_module_cost_analysis(stock: Callable[..., Any], client: Any, module: Any) -> Any:
    is_remote = backend.address_of(client) is not None
    return stock(platforms.local_cpu().client if is_remote else client, module)


def _buffer_exporter(x: Any) -> Any:
    if not _is_remote_shard(x):
        return None
    value = x._value
    # NumPy asks for this first, so its own types take the shortest way.
    return value if x.dtype.char in "?bhilqBHILQefdFD" else _copy_to(platforms.local_cpu(), x)


def _is_remote_shard(x: Any) -> bool:
    return x.sharding.num_devices == 1 and backend.is_on_cluster(x.sharding)


def _copy_to(device: Any, x: Any) -> Any:
    sharding = jax.sharding.make_single_device_sharding(device)
    aval = jax.core.ShapedArray(x.shape, x.dtype)
    return pxla.batched_device_put(aval, sharding, [x._value], [device], x.committed, True)
