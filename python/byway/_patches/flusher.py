"""Keeps the client's flusher from waking ten thousand times a second.

That thread sleeps for 50 µs at a time, and then sends the deletions that no request has taken
along. It costs a tenth of a core even in an idle script, and interrupts the workers of the same
machine. Linux lengthens a thread's sleeps by its timer slack, which a new thread inherits.
"""

import ctypes
from collections.abc import Callable

_PR_SET_TIMERSLACK, _PR_GET_TIMERSLACK = 29, 30

# The timers of gRPC's threads may be as late, and nothing that a script waits for is timed.
_SLACK_NANOSECONDS = 1_000_000


def with_slack[T](make_client: Callable[[], T]) -> T:
    """Only the threads that the call starts keep the slack."""
    usual = _prctl(_PR_GET_TIMERSLACK, 0)
    if not 0 < usual < _SLACK_NANOSECONDS:
        return make_client()
    _prctl(_PR_SET_TIMERSLACK, _SLACK_NANOSECONDS)
    try:
        return make_client()
    finally:
        _prctl(_PR_SET_TIMERSLACK, usual)


def _prctl(option: int, value: int) -> int:
    return int(ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))
