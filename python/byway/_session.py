"""Calls to the controller about one JAX session, which never wait behind that session."""

import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any

from byway import _native

NUMBER = struct.Struct("<Q")

# How long a call such as `finish` may wait, in milliseconds.
BRIEFLY, FOR_EVER = NUMBER.pack(1000), NUMBER.pack(2**63)


class Session:
    """It does not keep its backend alive."""

    def __init__(self, address: str, client: Any) -> None:
        self.address = address
        self.secret = NUMBER.pack(client.byway_session % 2**64)
        self._idle: list[_native.Connection] = []

    def connect(self) -> "closing[_native.Connection]":
        return closing(_native.Connection(self.address))

    def call(self, name: str, body: bytes = b"") -> bytes:
        """Makes the call `session.<name>`.

        Raises:
            ClusterError: It failed, or the session or the cluster has ended.
        """
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _native.Connection(self.address)
        reply = connection.call(f"session.{name}", self.secret + body)
        self._idle.append(connection)
        return reply


def say(message: str) -> None:
    """Writes one line to the script's stderr, which may be closed."""
    with suppress(OSError, ValueError):
        print(f"byway: {message}", file=sys.stderr, flush=True)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"byway-{name}", daemon=True)
    thread.start()
    return thread


def interruptibly[T](wait: Callable[[], T]) -> T:
    """Runs a wait that does not look for signals on another thread, which Ctrl-C leaves behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(wait())
        except BaseException as error:  # noqa: BLE001
            outcome.set_exception(error)

    try:
        start_thread("wait", run)
    except RuntimeError:
        # Python is exiting.
        run()
    return outcome.result()


def on_cell(event: str, callback: Callable[[], object]) -> None:
    """In IPython, has `callback` called at the `pre_execute` or `post_execute` of each cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        shell.events.register(event, callback)
