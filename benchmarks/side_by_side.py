"""Two contestants at the same time, for rounds so long that the machine's speed drifts in one."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle

import psutil

from benchmarks.contest import BenchmarkError, Contestant

SWAP_SECONDS = 1


@contextmanager
def side_by_side(ours: Contestant, theirs: Contestant) -> Iterator[None]:
    """Gives each half of the cores. They keep swapping halves, since the cores drift apart too."""
    cores = sorted(os.sched_getaffinity(0))
    if not (half := len(cores) // 2):
        raise BenchmarkError("running two programs side by side needs two cores")
    ended = threading.Event()

    def swap() -> None:
        for first, second in cycle([(ours, theirs), (theirs, ours)]):
            _confine(first, cores[:half])
            _confine(second, cores[-half:])
            if ended.wait(SWAP_SECONDS):
                return

    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        yield
    finally:
        ended.set()
        swapper.join()


def _confine(contestant: Contestant, cores: Sequence[int]) -> None:
    root = psutil.Process(contestant.pid)
    for process in root, *root.children(recursive=True):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)
