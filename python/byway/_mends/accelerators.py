"""A cluster of GPUs under JAX's names for them, and colocated Python on it.

JAX looks for GPUs among backends called `cuda`, and this one is called `proxy`. Without the mend
`jax.devices("gpu")`, `jax.export` and callbacks fail.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax._src import api as jax_api
from jax._src import xla_bridge

from byway._mends import backend


def adopt(client: Any) -> None:
    """Called with each new backend that is a cluster, while JAX holds the lock of its backends."""
    if client._raw_platform != "cpu":
        xla_bridge._backends[client._raw_platform] = client
        _colocate_with_accelerators()


@functools.cache
def _colocate_with_accelerators() -> None:
    """JAX would run colocated Python in the client, on the only CPU devices that it knows.

    So an accelerator stands for its worker's CPU as well. A function's arguments and results are in
    the worker's host memory, and move to the device when a program takes them.
    """
    from jax.experimental.colocated_python import api, serialization

    api_module: Any = api
    pickling: Any = serialization
    puts: Any = jax_api
    stock_check = puts._check_string_compatible_sharding
    stock_devices, stock_map = api._colocated_cpu_devices_cached, pickling._get_cpu_device_map

    def colocated_devices(devices: tuple[Any, ...]) -> Any:
        return list(devices) if backend.address_of(devices[0].client) else stock_devices(devices)

    def check_strings(place: Any) -> None:
        device = next(iter(getattr(place, "device_set", [place])))
        if not (isinstance(device, jax.Device) and backend.address_of(device.client)):
            stock_check(place)

    puts._check_string_compatible_sharding = check_strings
    api_module._colocated_cpu_devices_cached = colocated_devices
    pickling._get_cpu_device_map = functools.partial(_devices_by_id, stock_map)


def _devices_by_id(stock: Callable[[], Any]) -> Any:
    client = xla_bridge.get_backend()
    return {d.id: d for d in client.devices()} if backend.address_of(client) else stock()
