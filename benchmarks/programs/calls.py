"""Small calls on the default device. A round ends only once a result has reached the host."""

import time

import jax
import numpy as np

from benchmarks.programs.serve import Stopwatch, serve

increment = jax.jit(lambda x: x + 1)
increment_all = jax.jit(lambda arrays: [x + 1 for x in arrays])


def chain(count: int) -> tuple[float, list[float]]:
    x = filled(0)
    with Stopwatch() as watch:
        for _ in range(count):
            x = increment(x)
        value = np.asarray(x)
    return watch.seconds, value.tolist()


def round_trip(count: int) -> tuple[float, float]:
    x, total = filled(0), 0.0
    with Stopwatch() as watch:
        for _ in range(count):
            x = increment(x)
            total += float(np.asarray(x)[0])
    return watch.seconds, total


def total(count: int) -> tuple[float, float]:
    x, sums = filled(1), 0.0
    with Stopwatch() as watch:
        for _ in range(count):
            sums += float(x.sum())
    return watch.seconds, sums


def wide_chain(count: int) -> tuple[float, list[list[float]]]:
    arrays = [filled(index) for index in range(100)]
    with Stopwatch() as watch:
        for _ in range(count):
            arrays = increment_all(arrays)
        np.asarray(arrays[-1])
    return watch.seconds, [x.tolist() for x in arrays]


def rest(seconds: int) -> tuple[float, int]:
    """Gives the processor time that the process takes while its script sleeps."""
    filled(0)
    before = time.process_time()
    time.sleep(seconds)
    return time.process_time() - before, seconds


def filled(value: int) -> jax.Array:
    x: jax.Array = jax.device_put(np.full(4, value, np.float32))
    return x.block_until_ready()


if __name__ == "__main__":
    serve(chain=chain, round_trip=round_trip, total=total, wide_chain=wide_chain, rest=rest)
