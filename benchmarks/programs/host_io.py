"""Moving 256 MiB between the host and the default device."""

import os

import jax
import numpy as np

from benchmarks import usage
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


def download_growth(shards: int) -> tuple[float, int]:
    """Gives no time, but the growth of this process's peak memory, as a multiple of the array."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:shards]), "x")
    x = jax.device_put(ones.reshape(1024, -1), jax.NamedSharding(mesh, jax.P(None, "x")))
    x.block_until_ready()
    usage.reset_peak()
    before = usage.peak_bytes(os.getpid())
    value = jax.device_get([x, 0])[0] if shards > 1 else np.asarray(x)
    return (usage.peak_bytes(os.getpid()) - before) / x.nbytes, count_ones(value)


def count_ones(value: np.typing.NDArray[np.float32]) -> int:
    return int(np.count_nonzero(value == 1))


if __name__ == "__main__":
    serve(upload=upload, download=download, download_growth=download_growth)
