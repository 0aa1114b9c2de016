"""`Device.memory_stats()`, which the stock client refuses."""

from collections.abc import Callable
from typing import Any

import byway
from byway._patches import backend


def memory_stats(stock: Callable[..., Any], device: Any) -> Any:
    address = backend.address_of(device.client)
    if address is None:
        return stock(device)
    worker = byway.status(address)["workers"][device.byway_worker]
    used = dict(zip(worker["device_ids"], worker["device_bytes_in_use"], strict=False))
    # A worker's devices share its budget.
    limit = worker["bytes_limit"] // len(worker["device_ids"])
    return {"bytes_in_use": used.get(device.id, 0), "bytes_limit": limit}
