"""Ctrl-C raises `KeyboardInterrupt` at once, and the queued work goes on.

A second Ctrl-C, while work from before the first is unfinished, drops the queue. Python's default
handler is replaced for that. It runs only when the main thread does, so another thread sees to it
that the main thread is not held up by a compiler. A handler of the script's never drops work.
"""

import os
import signal
import sys
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from jax._src import dispatch

from byway import _console, _native, _threads
from byway._patches import backend

# How long a second Ctrl-C waits for a controller that does not answer, short of a third.
_DROP_SECONDS = 20

# The handler writes this behind the numbers of the signals, which shows which ones it has seen.
_MARK = b"\0"

_COMPILING_MODULES = ("jax._src.compiler", "jax._src.stages")

# How often the queue has been dropped.
drops = 0

_stock_handler = signal.default_int_handler
# Python writes the number of each signal here.
_wakeup_fd: int | None = None
_other_wakeup_fd = -1
_marks_written = 0
# The handler waits for a cancellation that is under way, which could hit a later program.
_cancelling = threading.Lock()
# Follows the work from before a first Ctrl-C until that has ended.
_follower: Future[None] | None = None


def adopt(client: Any) -> None:
    global _wakeup_fd
    if _wakeup_fd is None:
        reader, _wakeup_fd = os.pipe()
        os.set_blocking(_wakeup_fd, False)
        _threads.start("signals", lambda: _free_main_thread(reader))
        # asyncio and others compare the present handler with this name, and restore it from there.
        signal.default_int_handler = _handle
        # Jupyter puts Python's own back before each cell.
        _console.on_cell("pre_execute", _arm)
        os.register_at_fork(after_in_child=_disarm)
    _arm()


def is_pending() -> bool:
    """Whether the next Ctrl-C drops the queue."""
    return _follower is not None and not _follower.done()


def _arm() -> None:
    global _other_wakeup_fd
    if _wakeup_fd is None or threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGINT) is _stock_handler:
        signal.signal(signal.SIGINT, _handle)
    other = signal.set_wakeup_fd(_wakeup_fd, warn_on_full_buffer=False)
    if other != _wakeup_fd:
        _other_wakeup_fd = other


def _disarm() -> None:
    """A child's signals are not its parent's."""
    global _wakeup_fd, _cancelling
    if _wakeup_fd is not None:
        other = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(_other_wakeup_fd if other == _wakeup_fd else other)
    _wakeup_fd, _cancelling = None, threading.Lock()


def _handle(number: int, frame: FrameType | None) -> NoReturn:
    global _marks_written, _follower
    if _wakeup_fd is not None:
        _marks_written += 1
        with suppress(OSError):
            os.write(_wakeup_fd, _MARK)
    if (client := backend.current()) is not None:
        # A controller that does not answer must not hold up the exception.
        if _cancelling.acquire(timeout=0.1):
            _cancelling.release()
        session = backend.session_of(client)
        if is_pending():
            drop_queue(client)
        else:
            _follower = _threads.submit("interrupt", lambda: _follow(session))
    raise KeyboardInterrupt


def _follow(session: _native.Session) -> None:
    with suppress(_native.ClusterError):
        session.mark()
        if unfinished := session.settle(seconds=1):
            _console.say(
                f"the workers are finishing what was queued before Ctrl-C ({unfinished} left). "
                "Press Ctrl-C again to drop it."
            )
            session.settle()


def drop_queue(client: Any) -> None:
    """Drops what the workers have not been sent, and all from before the first Ctrl-C."""
    global drops, _follower
    drops, _follower, is_wanted = drops + 1, None, True

    def drop() -> None:
        backend.fence(client)
        if is_wanted:
            with suppress(_native.ClusterError):
                backend.session_of(client).interrupt()

    try:
        wait([_threads.submit("interrupt", drop)], _DROP_SECONDS)
    finally:
        # From here on it would hit what the script does next.
        is_wanted = False
        # Each later print or callback would inherit the error of a dropped one.
        dispatch.runtime_tokens.clear()


def _free_main_thread(reader: int) -> None:
    """Ends the wait for a compiler, in which JAX does not look for signals."""
    marks_read = 0
    while number := os.read(reader, 1):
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
                if (client := backend.current()) is not None and _is_compiling():
                    with suppress(_native.ClusterError):
                        backend.session_of(client).cancel_compiles()


def _is_compiling() -> bool:
    """Whether the main thread waits for a compiler, or for a program's text or costs."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_globals.get("__name__") in _COMPILING_MODULES
