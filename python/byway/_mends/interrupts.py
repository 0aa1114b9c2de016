"""Ctrl-C, which would leave the queued work to run, and could not end some waits.

Python's default handler is replaced by one that first drops that work. It runs only when the main
thread does, so another thread sees to it that the main thread is not held up by the cluster. A
script with a handler of its own keeps its work.
"""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

import jax
from jax._src import dispatch
from jax.extend.ifrt_programs import ifrt_programs

from byway import _native, _session
from byway._mends import backend

# How long the handler waits for a controller that does not answer.
_PATIENCE = 0.7

# A signal counts as handled if the handler began at most this long before it was noticed.
_NOTICE_LAG = 0.5

_stock_handler = signal.default_int_handler
_watch: _native.SignalWatch | None = None
_other_wakeup_fd = -1
_handled_at = float("-inf")


def install() -> None:
    global _watch
    _watch = _native.SignalWatch()
    os.set_blocking(_watch.fd, False)
    _session.start_thread("signals", _free_main_thread)
    # asyncio and others compare the present handler with this name, and restore it from there.
    signal.default_int_handler = _handle
    # Jupyter puts Python's own back before each cell.
    _session.on_cell("pre_execute", _arm)
    os.register_at_fork(after_in_child=_disarm)
    _wait_for_effects_elsewhere()


def adopt(client: Any) -> None:
    assert _watch is not None
    session = backend.session_of(client)
    _watch.aim(session.address, session.secret)
    _arm()


def _wait_for_effects_elsewhere() -> None:
    """`jax.effects_barrier` does not look for signals, and the wait for a thread does."""
    tokens: Any = dispatch.RuntimeTokenSet
    stock = tokens.block_until_ready

    def block_until_ready(own: Any) -> None:
        pending = list(own.output_runtime_tokens.values())

        def wait() -> None:
            for token in pending:
                with suppress(jax.errors.JaxRuntimeError):
                    token.block_until_ready()

        # No thread can be started while Python exits.
        if pending and backend.current() is not None:
            with suppress(RuntimeError):
                _session.start_thread("effects", wait).join()
        stock(own)

    tokens.block_until_ready = block_until_ready


def _arm() -> None:
    global _other_wakeup_fd
    if _watch is None or threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGINT) is _stock_handler:
        signal.signal(signal.SIGINT, _handle)
    other = signal.set_wakeup_fd(_watch.fd, warn_on_full_buffer=False)
    if other != _watch.fd:
        _other_wakeup_fd = other


def _disarm() -> None:
    """A child's signals are not its parent's."""
    global _watch
    if _watch is not None:
        other = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(_other_wakeup_fd if other == _watch.fd else other)
    _watch = None


def _handle(number: int, frame: FrameType | None) -> NoReturn:
    global _handled_at
    _handled_at = time.monotonic()
    if (client := backend.current()) is not None:
        is_intact = threading.Event()
        _session.start_thread("interrupt", lambda: _drop_work(client, is_intact)).join(_PATIENCE)
        if not is_intact.is_set():
            # Each later print or callback would inherit the error of a dropped one.
            dispatch.runtime_tokens.clear()
    raise KeyboardInterrupt


def _drop_work(client: Any, is_intact: threading.Event) -> None:
    session = backend.session_of(client)
    with suppress(_native.ClusterError):
        session.call("hurry")
        # Any answer to it shows that the controller has read all earlier requests.
        with suppress(jax.errors.JaxRuntimeError):
            client.compile_ifrt_program(
                ifrt_programs.make_plugin_program('{"fence_request": {}}'),
                ifrt_programs.make_plugin_compile_options(),
            )
        if not session.call("interrupt"):
            is_intact.set()


def _free_main_thread() -> None:
    """Ends the wait for a compiler, in which JAX does not look for signals."""
    while _watch is not None:
        numbers = _watch.wait()
        noticed_at = time.monotonic()
        if _other_wakeup_fd != -1:
            with suppress(OSError):
                os.write(_other_wakeup_fd, numbers)
        for _ in range(10 if signal.SIGINT in numbers else 0):
            time.sleep(0.1)
            is_handled = _handled_at > noticed_at - _NOTICE_LAG
            if is_handled or signal.getsignal(signal.SIGINT) is not _handle:
                break
            _cancel_compiles()


def _cancel_compiles() -> None:
    if (client := backend.current()) is not None:
        with suppress(_native.ClusterError):
            backend.session_of(client).call("cancel")
