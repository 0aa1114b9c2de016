"""`copy_to_host_async`, with which `jax.device_get` begins too.

A large array is downloaded directly, by a thread that waits for its turn. A small one is left to
the stock client, which has many under way at once.
"""

import threading
from collections.abc import Callable
from typing import Any

import jax

from byway import _threads
from byway._patches import direct

_LARGE_BYTES = 4 << 20

_PREFETCH = "_byway_prefetch"

_turns = threading.Semaphore(4)


class _Prefetch:
    """A download that the first thread to want it reads."""

    def __init__(self, read: Callable[[], direct.NDArray | None]) -> None:
        self._reads, self._lock = [read], threading.Lock()
        self._value: direct.NDArray | None = None

    def result(self) -> direct.NDArray | None:
        with self._lock:
            if self._reads:
                self._value = self._reads.pop()()
            return self._value


def copy_to_host_async(stock: Callable[..., Any], x: Any) -> Any:
    stock([leaf for leaf in jax.tree.leaves(x) if not start(leaf)])
    return x


def value_of(array: Any) -> direct.NDArray | None:
    """Downloads an array, or gives None to leave that to the stock client."""
    if not hasattr(array, _PREFETCH):
        return direct.start_download(array)() if direct.can_download(array) else None
    prefetch: _Prefetch | None = vars(array).pop(_PREFETCH, None)
    return prefetch.result() if prefetch and direct.is_live(array) else None


def start(array: Any) -> bool:
    """Starts a large array's download. Gives whether the stock client has nothing left to do."""
    if not direct.can_download(array):
        return False
    if array._npy_value is not None or getattr(array, _PREFETCH, None):
        return True
    if array.nbytes < _LARGE_BYTES:
        setattr(array, _PREFETCH, None)
        return False
    setattr(array, _PREFETCH, prefetch := _Prefetch(direct.start_download(array)))

    def read(_keep_alive: Any = array) -> None:
        with _turns:
            prefetch.result()

    _threads.start("prefetch", read)
    return True
