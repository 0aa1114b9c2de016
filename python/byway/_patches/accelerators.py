"""Colocated Python on a cluster of accelerators.

JAX would run it in the client, on the only CPU devices that it knows. So an accelerator stands for
its worker's CPU as well. A function's arguments and results are in the worker's host memory, and
move to the device when a program takes them.
"""

from collections.abc import Callable
from typing import Any

import jax

from byway._patches import backend


def colocated_cpu_devices(stock: Callable[..., Any], devices_or_mesh: Any) -> Any:
    if isinstance(devices_or_mesh, jax.sharding.Mesh):
        return stock(devices_or_mesh)
    devices = list(devices_or_mesh)
    return devices if devices and backend.address_of(devices[0].client) else stock(devices)


def get_cpu_device_map(stock: Callable[[], Any]) -> Any:
    client = backend.current()
    return stock() if client is None else {device.id: device for device in client.devices()}


def check_string_compatible_sharding(stock: Callable[..., None], s: Any) -> None:
    device = next(iter(getattr(s, "device_set", [s])))
    if not (isinstance(device, jax.Device) and backend.address_of(device.client)):
        stock(s)
