"""`Calibration`: opens a sink wherever programs may run, and collects what they counted."""

import operator
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Self

import jax
from jax.extend.backend import get_backend

from byway import _native
from byway._patches.backend import address_of
from byway.calibration import _observe, _primitive, _staging
from byway.calibration._launches import Launches
from byway.calibration._statistics import PathLike, Statistics

_LEAST_BINS, _MOST_BINS = 2, 65_536


class CalibrationError(RuntimeError):
    """The statistics would be incomplete, because a program failed or counts were lost."""


class NonFiniteWarning(RuntimeWarning):
    """An observed tensor had NaNs or infinities, which its statistics leave out."""


class Calibration:
    """Counts all that this thread passes to `observe` inside a `with` block.

    The file is written when the block ends without an exception, and by `flush`.

    Args:
        path: The file, or None to keep the statistics in memory only. If it cannot be written,
            entering the block raises `OSError`.
        num_bins: The most bins of a histogram. It usually fills more than half of them.
    """

    def __init__(self, path: PathLike | None = None, *, num_bins: int = 512) -> None:
        self.num_bins = operator.index(num_bins)
        if not _LEAST_BINS <= self.num_bins <= _MOST_BINS:
            raise ValueError(f"num_bins must be from {_LEAST_BINS} to {_MOST_BINS}, not {num_bins}")
        if path is not None and not os.fspath(path):
            raise ValueError("the path is empty; pass None to write no file")
        # The working directory may change before the file is written.
        self.path = None if path is None else os.path.join(os.getcwd(), os.path.expanduser(path))
        self._sink = _observe.Sink(secrets.randbits(63), self.num_bins)
        self._launches = Launches()
        self._local: _native.CalibrationSink | None = None
        self._cluster: _native.Connection | None = None
        self._open: ExitStack | None = None
        self._final: Statistics | None = None

    def __enter__(self) -> Self:
        if self._local is not None:
            raise RuntimeError("a Calibration can be entered only once; make a new one")
        if _primitive.is_tracing():
            raise RuntimeError("enter a Calibration around a transformed function, not inside it")
        if self.path is not None:
            _native.CalibrationStatistics.check_writable(self.path)
        address = _cluster_address()
        for platform in _staging.PLATFORMS:
            if address is None and platform in get_backend().platform_version:
                _staging.register(platform)
        with ExitStack() as stack:
            local = _native.CalibrationSink(self._sink.id)
            stack.callback(local.close)
            if address is not None:
                self._cluster = stack.enter_context(closing(_native.Connection(address)))
                self._cluster.open_calibration(self._sink.id)
            stack.enter_context(self._attached())
            self._local, self._open = local, stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        stack = self._open
        assert stack is not None
        try:
            if kind is None:
                self._final = self.statistics()
        finally:
            self._open = None
            stack.close()
        if self._final is not None:
            self.flush()
            _warn_of_non_finite(self._final)

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Makes another thread count into this calibration, which must stay open meanwhile."""
        if self._open is None:
            raise RuntimeError("the Calibration is not open")
        with self._attached():
            yield

    def statistics(self) -> Statistics:
        """Waits for the batches that were started, and gives the statistics of all so far.

        After the `with` block it gives the final ones, also if the file could not be written.

        Raises:
            CalibrationError: A program has failed, or byway could not recover from a lost worker.
        """
        if self._final is not None:
            return self._final
        if self._local is None:
            raise RuntimeError("the Calibration has not begun; use it in a `with` statement")
        if self._open is None:
            raise CalibrationError("the calibration ended with an error, and has no statistics")
        if failure := self._launches.wait():
            raise CalibrationError(f"a batch failed, and is not counted: {failure}") from failure
        try:
            counted = self._cluster.read_calibration() if self._cluster else None
        except _native.ClusterError as error:
            raise CalibrationError(f"cannot collect the statistics: {error}") from error
        return Statistics(self._local.read(counted))

    def flush(self) -> Statistics:
        """Does what `statistics` does, and also writes the file, atomically."""
        statistics = self.statistics()
        if self.path is not None:
            statistics.save(self.path)
        return statistics

    @contextmanager
    def _attached(self) -> Iterator[None]:
        with _observe.current(self._sink), self._launches.follow():
            yield


def _cluster_address() -> str | None:
    """The controller, or None if all devices are in this process."""
    backend = get_backend()
    if address := address_of(backend):
        return address
    if backend.runtime_type.startswith("proxy") or jax.process_count() > 1:
        raise NotImplementedError(
            "a Calibration needs a byway cluster or a single JAX process, and would miss what "
            "the other processes of this backend count"
        )
    return None


def _warn_of_non_finite(statistics: Statistics) -> None:
    reports = [
        f"{name!r} had " + ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        for name, counts in statistics.non_finite().items()
    ]
    if reports:
        message = f"values that are not finite were left out: {'; '.join(reports)}"
        warnings.warn(message, NonFiniteWarning, stacklevel=3)
