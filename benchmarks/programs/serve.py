"""The program's end of `benchmarks.contest`: does a round of work for each line on stdin."""

import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any, Self

# Takes a count, and returns the seconds that the work took and a value that shows it was done.
type Work = Callable[[int], tuple[float, Any]]

# Gloo and Ray print on stdout as they start, so the replies get it to themselves from import on.
_replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)


class Stopwatch:
    """Measures the seconds spent in a `with` block."""

    seconds: float

    def __enter__(self) -> Self:
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._started


def serve(**works: Work) -> None:
    """Say that the program is ready, then answer requests until stdin ends."""
    _reply("ready")
    for line in sys.stdin:
        name, count = json.loads(line)
        _reply(works[name](count))


def until_stopped[T](items: Iterable[T]) -> Iterator[T]:
    """The items, until another line comes on stdin."""
    yield from takewhile(lambda _: not select.select([sys.stdin], [], [], 0)[0], items)
    sys.stdin.readline()


def _reply(value: object) -> None:
    _replies.write(json.dumps(value) + "\n")
