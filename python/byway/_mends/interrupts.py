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

# How long the handler waits for a controller that does not answer, short of another Ctrl-C.
_PATIENCE = 20

# The handler writes this behind the numbers of the signals, which shows which ones it has seen.
_MARK = b"\0"

_stock_handler = signal.default_int_handler
_watch: _native.SignalWatch | None = None
_other_wakeup_fd = -1
_marks_written = 0
_is_dropping = False
# The handler waits for a cancellation that is under way, or that could hit a later program.
_cancelling = threading.Lock()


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
    """`jax.effects_barrier` does not look for signals."""
    tokens: Any = dispatch.RuntimeTokenSet
    stock = tokens.block_until_ready

    def block_until_ready(own: Any) -> None:
        pending = list(own.output_runtime_tokens.values())

        def wait() -> None:
            for token in pending:
                with suppress(jax.errors.JaxRuntimeError):
                    token.block_until_ready()

        if pending and backend.current() is not None:
            _session.interruptibly(wait)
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
    global _marks_written, _is_dropping
    if _watch is not None:
        _marks_written += 1
        with suppress(OSError):
            os.write(_watch.fd, _MARK)
    if not _is_dropping and (client := backend.current()) is not None:
        drop = _Drop(client)
        try:
            _is_dropping = True
            _session.start_thread("interrupt", drop.run).join(_PATIENCE)
        finally:
            # From here on it would hit what the script does next.
            _is_dropping = drop.is_wanted = False
            if not drop.was_needless:
                # Each later print or callback would inherit the error of a dropped one.
                dispatch.runtime_tokens.clear()
    raise KeyboardInterrupt


class _Drop:
    """Has the controller drop a session's queued work."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.is_wanted = True
        self.was_needless = False

    def run(self) -> None:
        session = backend.session_of(self._client)
        with suppress(_native.ClusterError), session.connect() as connection:
            with _cancelling:
                connection.call("session.hurry", session.secret)
            # Any answer to it shows that the controller has read all earlier requests.
            with suppress(jax.errors.JaxRuntimeError):
                self._client.compile_ifrt_program(
                    ifrt_programs.make_plugin_program('{"fence_request": {}}'),
                    ifrt_programs.make_plugin_compile_options(),
                )
            if self.is_wanted:
                self.was_needless = not connection.call("session.interrupt", session.secret)


def _free_main_thread() -> None:
    """Ends the wait for a compiler, in which JAX does not look for signals."""
    marks_read = 0
    while _watch is not None:
        number = _watch.wait()
        if number == _MARK:
            marks_read += 1
            continue
        if _other_wakeup_fd != -1:
            with suppress(OSError):
                os.write(_other_wakeup_fd, number)
        for _ in range(10 if number[0] == signal.SIGINT else 0):
            time.sleep(0.1)
            with _cancelling:
                if _marks_written > marks_read or signal.getsignal(signal.SIGINT) is not _handle:
                    break
                _cancel_compiles()


def _cancel_compiles() -> None:
    if (client := backend.current()) is not None:
        with suppress(_native.ClusterError):
            backend.session_of(client).call("cancel")
