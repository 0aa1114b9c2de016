"""What the workers print for this client, passed on to its `sys.stderr`: a terminal or a cell."""

import atexit
import sys
from contextlib import suppress
from typing import Any

from byway import _console, _native, _threads
from byway._patches import backend


def install() -> None:
    atexit.register(drain)
    _console.on_cell("post_execute", drain)


def adopt(client: Any) -> None:
    session = backend.session_of(client)
    connection = _native.Connection(session.address)
    connection.follow_output(session.secret)
    # Jupyter would send all that a `threading.Thread` prints to the cell that started it.
    _threads.start_unlisted(lambda: _relay(connection))


def drain() -> None:
    """Waits until what the workers have printed so far has been shown."""
    if (client := backend.current()) is not None:
        with suppress(_native.ClusterError):
            backend.session_of(client).drain_output()


def _relay(connection: _native.Connection) -> None:
    with suppress(_native.ClusterError):
        while text := connection.next_lines():
            with suppress(OSError, ValueError):
                print(text, end="", file=sys.stderr, flush=True)
    connection.close()
