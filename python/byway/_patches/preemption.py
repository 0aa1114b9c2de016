"""`multihost_utils.reached_preemption_sync_point`, by which Orbax saves when a job is preempted.

JAX answers it from `jax.distributed`, which a single controller does not have. Here a notice is a
SIGTERM to the script, to the controller, or to a worker that cannot be moved. As natively, the
answer is true at one step for each notice: the first new step that the script then asks about.
"""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import FrameType
from typing import Any

from byway import _native, _threads
from byway._patches import backend

_USUAL_GRACE = 300.0

# A scheduler signals all processes of a job, and `byway run` passes its signal on to the script.
# Signals are one notice if they come within this time of the first, to another or the same process.
_OTHER_PROCESS_SECONDS, _SAME_PROCESS_SECONDS = 5.0, 0.5


class _Notices:
    """Turns signals into the steps at which the answer is true."""

    def __init__(self) -> None:
        # A signal handler may interrupt the thread that holds it.
        self._lock = threading.RLock()
        self._began = -_OTHER_PROCESS_SECONDS
        self._signalled: set[Hashable] = set()
        self._is_pending = False
        self._steps: set[int] = set()
        self._newest: int | None = None
        # The step that each thread has asked about last.
        self._asked = threading.local()

    def hear(self, process: Hashable) -> None:
        with self._lock:
            now, is_repeated = time.monotonic(), process in self._signalled
            if now - self._began > (
                _SAME_PROCESS_SECONDS if is_repeated else _OTHER_PROCESS_SECONDS
            ):
                self._began, self._signalled, self._is_pending = now, set(), True
            self._signalled.add(process)

    def has_reached(self, step: int) -> bool:
        with self._lock:
            # Orbax asks about a step several times, and later again from a thread of the save's.
            # The answer must stay the same. Only a loop moves on, also back to an earlier step.
            last, self._asked.step = getattr(self._asked, "step", step), step
            if step != last or self._newest is None or step > self._newest:
                self._newest = step
                if self._is_pending:
                    self._is_pending = False
                    self._steps.add(step)
            return step in self._steps


_notices = _Notices()
_watched: "weakref.WeakSet[Any]" = weakref.WeakSet()
_is_catching = False


def reached_preemption_sync_point(stock: Callable[[int], bool], step_id: int) -> bool:
    client = backend.current()
    if client is None and not backend.is_targeted():
        return stock(step_id)
    catch_sigterm()
    if client is not None and client not in _watched:
        _watched.add(client)
        session = backend.session_of(client)
        _threads.start("preemption", lambda: _follow(session))
    return _notices.has_reached(int(step_id))


def _follow(session: _native.Session) -> None:
    """Hears of each preemption that the controller announces, until the session ends."""
    count = 0
    with suppress(_native.ClusterError):
        while True:
            count = session.preemptions(count)
            _notices.hear((session.secret, count))


def catch_sigterm() -> None:
    """From now on SIGTERM ends the script only after the grace period, or calls its own handler."""
    global _is_catching
    if _is_catching or threading.current_thread() is not threading.main_thread():
        return
    _is_catching, own, script = True, signal.getsignal(signal.SIGTERM), os.getpid()
    is_signalled = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal is_signalled
        was_signalled, is_signalled = is_signalled, True
        _notices.hear("script")
        if callable(own):
            own(number, frame)
        elif own == signal.SIG_DFL and os.getpid() != script:
            # A forked child, such as a data loader's, is ended this way by its pool.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif own == signal.SIG_DFL and not was_signalled:
            grace = float(os.environ.get("BYWAY_GRACE_PERIOD", "").rstrip("s") or _USUAL_GRACE)
            timer = threading.Timer(grace, os._exit, [128 + number])
            timer.daemon = True
            timer.start()

    if own is not None:
        signal.signal(signal.SIGTERM, handle)
