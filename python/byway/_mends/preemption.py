"""`multihost_utils.reached_preemption_sync_point`, by which Orbax saves when a job is preempted.

JAX answers it from `jax.distributed`, which a single controller does not have. Here it is true from
the first step that is asked about after SIGTERM has reached the script, the controller or a worker.
"""

import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from types import FrameType
from typing import Any

from jax.experimental import multihost_utils
from jax.extend.backend import get_backend

import byway
from byway._mends import backend

_POLL_SECONDS = 1.0
_USUAL_GRACE = 300.0

_watches: "weakref.WeakKeyDictionary[Any, _Watch]" = weakref.WeakKeyDictionary()
_is_signalled = False
_is_catching = False


def install() -> None:
    module: Any = multihost_utils
    module.reached_preemption_sync_point = _on_cluster(module.reached_preemption_sync_point)


def mend_orbax() -> None:
    """Orbax does not ask JAX on a `proxy` backend. Its modules hold the function by name."""
    stock = sys.modules["orbax.checkpoint"].multihost.reached_preemption
    mended = _on_cluster(stock)
    for name, holder in list(sys.modules.items()):
        if name.startswith("orbax.") and vars(holder).get("reached_preemption") is stock:
            vars(holder)["reached_preemption"] = mended


def _on_cluster(stock: Any) -> Any:
    def reached(*args: int, **named: int) -> bool:
        client = get_backend()
        if (address := backend.address_of(client)) is None:
            return bool(stock(*args, **named))
        (step,) = *args, *named.values()
        _catch_sigterm()
        if client not in _watches:
            _watches[client] = _Watch(address)
        return _watches[client].has_reached(step)

    return reached


class _Watch:
    """Asks one cluster whether it has been signalled, for as long as its backend lives."""

    def __init__(self, address: str) -> None:
        self.is_preempted = False
        self._newest = -1
        self._sync_point: int | None = None
        arguments = weakref.ref(self), address
        threading.Thread(target=_poll, args=arguments, name="byway-preemption", daemon=True).start()

    def has_reached(self, step: int) -> bool:
        # A step that has been passed over for saving must not turn out to be the last one.
        if self._sync_point is None and (_is_signalled or self.is_preempted):
            self._sync_point = self._newest + 1
        self._newest = max(self._newest, step)
        return self._sync_point is not None and step >= self._sync_point


def _poll(reference: "weakref.ref[_Watch]", address: str) -> None:
    while reference() is not None:
        with suppress(byway.ClusterError):
            status = byway.status(address)
            processes = [status["controller"], *status["workers"]]
            if any(process.get("preempted") for process in processes) and (watch := reference()):
                watch.is_preempted = True
                return
        time.sleep(_POLL_SECONDS)


def _catch_sigterm() -> None:
    """From now on SIGTERM ends the script only after the grace period, or calls its own handler."""
    global _is_catching
    if _is_catching or threading.current_thread() is not threading.main_thread():
        return
    _is_catching, own, script = True, signal.getsignal(signal.SIGTERM), os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        global _is_signalled
        was_signalled, _is_signalled = _is_signalled, True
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
