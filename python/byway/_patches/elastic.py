"""The elastic manager of pathwaysutils, which asks each slice whether it is alive.

It would wait at each question for the slice to be recovered, and never go on with fewer. So a
script that asks gets the errors of lost workers at once from then on.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jax._src import xla_bridge

from byway import _native
from byway._patches import backend


def get_active_slice_indices(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if backend.address_of(client := xla_bridge.get_backend()) is not None:
        with suppress(_native.ClusterError):
            backend.session_of(client).disable_recovery()
    return stock(*args, **kwargs)
