"""The client package's own threads."""

import _thread
import ctypes
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future

_numbers = itertools.count(1)
_starting: dict[int, Callable[[], object]] = {}
_enter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda number: _starting.pop(number)())


def start(name: str, target: Callable[[], object]) -> None:
    """Starts a daemon thread, also for a script that uses JAX while Python exits."""

    # Ctrl-C inside `Thread.start` can turn into a RuntimeError, or leave the target listed for
    # ever. So that call is made on a bare thread, which gets no signals.
    def begin() -> None:
        try:
            threading.Thread(target=target, name=f"byway-{name}", daemon=True).start()
        except RuntimeError:
            target()

    try:
        _thread.start_new_thread(begin, ())
    except RuntimeError:
        start_unlisted(target)


def start_unlisted(target: Callable[[], object]) -> None:
    """Starts a thread through Python's C API, of which `threading` knows nothing."""
    _starting[number := next(_numbers)] = target
    if ctypes.pythonapi.PyThread_start_new_thread(_enter, ctypes.c_void_p(number)) == -1:
        raise RuntimeError("cannot start a thread")


def submit[T](name: str, function: Callable[[], T]) -> Future[T]:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:  # noqa: BLE001
            outcome.set_exception(error)

    start(name, run)
    return outcome


def interruptibly[T](wait: Callable[[], T]) -> T:
    """Runs a wait that does not look for signals on another thread, which Ctrl-C leaves behind."""
    return submit("wait", wait).result()
