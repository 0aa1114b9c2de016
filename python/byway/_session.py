"""Calls to the controller about one JAX session, which never wait behind that session."""

import struct
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from byway import _native

NUMBER = struct.Struct("<Q")

# How long a call such as `finish` may wait, in milliseconds.
BRIEFLY, FOR_EVER = NUMBER.pack(1000), NUMBER.pack(2**63)

_IDLE_CONNECTIONS = 4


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
        if len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(connection)
        return reply


def say(message: str) -> None:
    """Writes one line to the script's stderr, which may be closed."""
    with suppress(OSError, ValueError):
        print(f"byway: {message}", file=sys.stderr, flush=True)


def on_cell(event: str, callback: Callable[[], object]) -> None:
    """In IPython, has `callback` called at the `pre_execute` or `post_execute` of each cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        shell.events.register(event, callback)
