"""Histograms through `observe` on one device, and the MSE search, against TensorFlow."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from benchmarks import launch, tensorflow
from benchmarks.contest import BenchmarkError, Contestant, Round, alternate, per_operation, race
from benchmarks.programs.activations import activations, grid
from benchmarks.report import Row, rate_row

BATCHES = 10


def run(pairs: int) -> Iterator[Row]:
    with (
        tensorflow.start("tensorflow_calibration") as peer,
        launch.byway("calibration", workers=1, devices=1) as byway,
    ):
        for work, values in activations().items():
            # TensorFlow subtracts the lower bound in float32, which moves a few values by a bin.
            ours = partial(checked, byway, work, count(values.astype(np.float64)))
            theirs = partial(checked, peer, work, count(values))
            times = per_operation(alternate(ours, theirs, pairs), BATCHES)
            yield rate_row(f"Histogram of 2^24 values, {work}", peer.name, times, at_least=3)

        expected = peer.run("brute_force", 1).value
        times = race(byway, peer, "brute_force", 1, pairs, expected)
        yield rate_row(f"Brute-force MSE range, {expected[0]} bins", peer.name, times, at_least=50)


def count(values: NDArray[np.floating]) -> list[int]:
    """A direct count, in the precision of the values."""
    lower, width = grid(float(values.min()), float(values.max()))
    counts: list[int] = np.bincount(np.floor((values - lower) / width).astype(np.int32)).tolist()
    return counts


def checked(contestant: Contestant, work: str, expected: list[int]) -> Round:
    result = contestant.run(work, BATCHES)
    if result.value != expected:
        raise BenchmarkError(f"the {work} histogram of {contestant.name} is not NumPy's")
    return result
