"""`jax.distributed.initialize`, which would wait for processes that never come."""

import functools
import sys
from typing import Any

import jax
from jax._src import distributed


@functools.cache
def install() -> None:
    stock = distributed.initialize

    @functools.wraps(stock)
    def initialize(*args: Any, **kwargs: Any) -> None:
        if "proxy" in (jax.config.jax_platforms or ""):
            _give_notice()
        else:
            stock(*args, **kwargs)

    distributed.initialize = jax.distributed.initialize = initialize


@functools.cache
def _give_notice() -> None:
    print(
        "byway: jax.distributed.initialize() does nothing here. This one process drives all "
        "devices, so jax.process_count() is 1.",
        file=sys.stderr,
    )
