"""`Device.memory_stats()`, which the stock client refuses."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from byway import _native
from byway._patches import backend


def memory_stats(stock: Callable[..., Any], device: Any) -> Any:
    address = backend.address_of(device.client)
    if address is None:
        return stock(device)
    with closing(_native.Connection(address)) as connection:
        used, peak, limit = connection.memory(device.id)
    return {"bytes_in_use": used, "peak_bytes_in_use": peak, "bytes_limit": limit}
