"""`jax.distributed.initialize`, which would wait for processes that never come."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from byway import _console
from byway._patches import backend, preemption


def initialize(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not (backend.is_targeted() or "proxy" in (jax.config.jax_platforms or "")):
        return stock(*args, **kwargs)
    _give_notice()
    # JAX's own would from here on take SIGTERM for a notice of preemption.
    preemption.catch_sigterm()


@functools.cache
def _give_notice() -> None:
    _console.say(
        "jax.distributed.initialize() does nothing here. This one process drives all devices, so "
        "jax.process_count() is now 1, and a global batch that is computed as a per-host batch "
        "times jax.process_count() shrinks to one host's."
    )
