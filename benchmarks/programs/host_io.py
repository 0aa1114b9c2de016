"""Moving 256 MiB between the host and the default device."""

import jax
import numpy as np

from benchmarks.programs.serve import Stopwatch, serve

ELEMENTS = 64 << 20

# The do-nothing server downloads ones, whatever it was sent.
ones = np.ones(ELEMENTS, np.float32)


def upload(count: int) -> tuple[float, int]:
    with Stopwatch() as watch:
        for _ in range(count):
            x = jax.device_put(ones).block_until_ready()
    return watch.seconds, count_ones(np.asarray(x))


def download(count: int) -> tuple[float, int]:
    seconds = 0.0
    for _ in range(count):
        x = jax.device_put(ones).block_until_ready()
        with Stopwatch() as watch:
            value = np.asarray(x)
        seconds += watch.seconds
    return seconds, count_ones(value)


def count_ones(value: np.typing.NDArray[np.float32]) -> int:
    return int(np.count_nonzero(value == 1))


if __name__ == "__main__":
    serve(upload=upload, download=download)
