"""Keeps each thread of a script about two seconds of work or 32 launches ahead of the workers.

The stock client sends until its connection is full, and then waits where neither Ctrl-C nor a
callback's own requests get through. Here a thread asks the controller how many launches it may
make, counts them down, and waits for the next answer outside the client.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
from jax._src import api, config
from jax._src.lib import jax_jit
from jaxlib import _jax

from byway import _native
from byway._patches import backend, scalars

# What the controller grants when it knows nothing of the programs to come.
_FEWEST = 32


def stream() -> int:
    """The number by which the controller knows this thread. jaxlib does not tell its default."""
    if not _jax.get_execution_stream_id():
        _jax.set_execution_stream_id(threading.get_native_id())
    return int(_jax.get_execution_stream_id())


class _Grant(threading.local):
    def __init__(self) -> None:
        self.left = self.generation = 0
        stream()


_grant = _Grant()
# Rises with each launch that may be the first of its program, for which no grant has allowed.
_generation = 0


def install() -> None:
    """jaxlib calls one hook after each launch that bypasses Python. JAX looks for NaNs with it."""
    nan_check = api._post_hook_state

    def after_launch(function: Callable[..., Any], args: Any, kwargs: Any, results: Any) -> None:
        if (check := nan_check.value) is not None:
            check(function, args, kwargs, results)
        scalars.after_launch(results)
        if _is_spent():
            leaves = jax.tree.leaves(results)
            _renew(backend.client_of(leaves[0].sharding) if leaves else backend.current())

    jax_jit.set_post_hook_state(config.config_ext.Config("byway_post_hook", after_launch))


def before_launch(client: Any) -> None:
    """Called for each launch that goes through Python, which the first of a program does."""
    global _generation
    _generation += 1
    stream()
    before_transfer(client)


def before_transfer(client: Any) -> None:
    if _is_spent():
        _renew(client)


def _is_spent() -> bool:
    grant = _grant
    if grant.generation != _generation:
        grant.generation, grant.left = _generation, min(grant.left, _FEWEST)
    grant.left -= 1
    return grant.left < 0


def _renew(client: Any) -> None:
    own = stream()
    if client is not None and backend.address_of(client) and own != _native.CALLBACK_STREAM:
        # If the cluster has gone, the launch says so.
        with suppress(_native.ClusterError):
            _grant.left = backend.session_of(client).grant(own) - 1
