"""Statistics by name, their files, and the ranges that follow from them."""

import operator
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from byway import _native

type PathLike = str | os.PathLike[str]

METHODS: tuple[str, ...] = tuple(_native.CALIBRATION_METHODS)


class Range(NamedTuple):
    """The values that a quantizer should cover."""

    min: float
    max: float


@dataclass(frozen=True, eq=False)
class Histogram:
    """Bin `i` counts the values with `edges[i] <= x < edges[i + 1]`.

    The counts are whole numbers, except in some of TensorFlow's files.
    """

    edges: NDArray[np.float64]
    counts: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Summary:
    """What is known of one tensor. A part is `None` if its file lacks it or no value was finite.

    Attributes:
        count: How many finite values there were. The statistics describe only these.
        nan, negative_infinity, positive_infinity: How many of the others there were.
        batches: How many batches had a finite value.
        channels: The minimum and maximum of each channel, of shape `(2, channels)`, or NaN.
    """

    count: int | None
    nan: int | None
    negative_infinity: int | None
    positive_infinity: int | None
    batches: int | None
    extremes: Range | None
    histogram: Histogram | None
    channels: NDArray[np.float32] | None


class Statistics(Mapping[str, Summary]):
    """The summaries of observed tensors, by name. `load` and `Calibration` make these."""

    def __init__(self, native: _native.CalibrationStatistics) -> None:
        self._native = native
        self._names = dict.fromkeys(native.names())

    def range(
        self,
        name: str,
        method: str = "min_max",
        *,
        index: int | None = None,
        min_percentile: float = 0.001,
        max_percentile: float = 99.999,
        num_bits: int = 8,
        symmetric: bool = False,
    ) -> Range:
        """The range of a tensor.

        Args:
            name, index: As given to `observe`.
            method: One of `METHODS`, in either letter case.
            min_percentile, max_percentile: From 0 to 100, for `histogram_percentile`.
            num_bits: The width of the integers, for the MSE and entropy methods.
            symmetric: Whether the range must be symmetric about zero.

        Raises:
            UnknownNameError: No value was observed under the name.
            ValueError: An argument is wrong, or the method's statistics are missing.
        """
        name, percentiles = full_name(name, index), (min_percentile, max_percentile)
        return Range(*self._native.range(name, method, percentiles, num_bits, bool(symmetric)))

    def channel_ranges(
        self, name: str, *, index: int | None = None, symmetric: bool = False
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The minima and the maxima of a tensor's channels: NaN for one without a finite value."""
        channels = self[full_name(name, index)].channels
        if channels is None:
            raise ValueError(f"{name!r} has no channels: pass `axis` to `observe`")
        bound = np.abs(channels).max(axis=0)
        return (-bound, bound) if symmetric else (channels[0], channels[1])

    def non_finite(self) -> dict[str, dict[str, int]]:
        """For each tensor that had any, its numbers of `"nan"`, `"-inf"` and `"+inf"`."""
        found = {}
        for name, summary in self.items():
            counts = summary.nan, summary.negative_infinity, summary.positive_infinity
            if any(counts):
                kinds = zip(("nan", "-inf", "+inf"), counts, strict=True)
                found[name] = {kind: count or 0 for kind, count in kinds}
        return found

    def save(self, path: PathLike) -> None:
        """Writes a file that TensorFlow can read too, replacing an old one atomically."""
        self._native.save(os.path.expanduser(path))

    def __getitem__(self, name: str) -> Summary:
        parts = self._native.summary(name)
        histogram = None
        if parts["histogram"]:
            lower, width, counts = parts["histogram"]
            histogram = Histogram(lower + width * np.arange(len(counts) + 1), np.array(counts))
        count, nan, negative, positive = parts["totals"] or (None,) * 4
        return Summary(
            count=count,
            nan=nan,
            negative_infinity=negative,
            positive_infinity=positive,
            batches=parts["batches"],
            extremes=Range(*parts["extremes"]) if parts["extremes"] else None,
            histogram=histogram,
            channels=np.array(parts["channels"], np.float32).T if parts["channels"] else None,
        )

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statistics) and self._native == other._native

    def __repr__(self) -> str:
        return f"<byway.calibration.Statistics of {list(self)}>"


def load(path: PathLike, *more: PathLike) -> Statistics:
    """Reads files of byway's or TensorFlow's, or folders of `.pb` files, and merges equal names.

    Raises:
        OSError: A path cannot be read.
        ValueError: A file is cut short or holds something else.
    """
    paths = [os.path.expanduser(each) for each in (path, *more)]
    return Statistics(_native.CalibrationStatistics.load(paths))


def full_name(name: str, index: int | None) -> str:
    """The name that an indexed tensor is stored under. The saver builds the same."""
    return name if index is None else f"{name}[{operator.index(index)}]"
