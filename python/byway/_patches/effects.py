"""A script finishes the work that it has started before it ends, or leaves the cluster.

JAX waits only for the callbacks of the thread that exits, and natively a colocated function has
run by the time that its call returns. Here the controller knows of all callbacks, colocated calls
and saves, whichever thread started them.
"""

import atexit
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax

from byway import _console, _native, _threads
from byway._patches import backend, interrupts, output, pacing


class _Calls(threading.local):
    """Whether this thread has called colocated Python since its last `jax.effects_barrier`."""

    are_pending = False


colocated_calls = _Calls()


def install() -> None:
    # This runs before JAX's own handler, which drops the backends.
    atexit.register(backend.silence_client)


def adopt(client: Any) -> None:
    # A forked child of `multiprocessing` ends without `atexit`, but with its own finalizers.
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process():
        sys.modules["multiprocessing.util"].Finalize(None, _leave, exitpriority=0)


def clear_backends(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    _leave()
    stock(*args, **kwargs)


def block_until_ready(stock: Callable[..., None], self: Any) -> None:
    """This is `jax.effects_barrier`, whose own wait does not look for Ctrl-C."""
    if (client := backend.current()) is None:
        return stock(self)
    tokens = list(self.output_runtime_tokens.values())

    def wait() -> None:
        for token in tokens:
            with suppress(jax.errors.JaxRuntimeError):
                token.block_until_ready()

    if tokens:
        _threads.interruptibly(wait)
    try:
        stock(self)
    except jax.errors.JaxRuntimeError:
        # jax 0.11.2 would keep the failed token, and raise its error at every later barrier.
        self.clear()
        raise
    if colocated_calls.are_pending:
        backend.fence(client)
        _, errors = backend.session_of(client).finish(stream=pacing.stream())
        colocated_calls.are_pending = False
        if errors:
            raise jax.errors.JaxRuntimeError("\n".join(errors))


def _leave() -> None:
    if (client := backend.current()) is not None:
        with suppress(_native.ClusterError):
            _finish(client)
        colocated_calls.are_pending = False


def _finish(client: Any) -> None:
    """As anywhere else, it takes a second Ctrl-C to lose the work."""
    drops = interrupts.drops
    try:
        _wait(client, "again" if interrupts.is_pending() else "twice")
    except KeyboardInterrupt:
        if interrupts.drops != drops:
            raise
        try:
            _wait(client, "again")
        except KeyboardInterrupt:
            if interrupts.drops == drops:
                backend.session_of(client).mark()
                interrupts.drop_queue(client)
            raise


def _wait(client: Any, presses: str) -> None:
    backend.fence(client)
    for seconds in (1, None):
        unfinished, errors = backend.session_of(client).finish(seconds)
        output.drain()
        for error in errors:
            _console.say(f"a colocated call failed, and its result was never read: {error}")
        if not unfinished:
            return
        _console.say(
            f"waiting for the script's callbacks, colocated calls and saves ({unfinished} left). "
            f"Press Ctrl-C {presses} to drop them."
        )
