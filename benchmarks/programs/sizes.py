"""The same small work at any size. Each kind says what it has left on the cluster."""

import jax
import numpy as np

from benchmarks.programs.serve import Stopwatch, serve

CALLS = 100

increment = jax.jit(lambda x: x + 1)
increment_all = jax.jit(lambda arrays: [x + 1 for x in arrays])

# It stays until the next round, so that its memory can be measured.
kept: list[jax.Array] = []


def zeros() -> jax.Array:
    kept.clear()
    x: jax.Array = jax.device_put(np.zeros(4, np.float32))
    return x.block_until_ready()


def live_arrays(count: int) -> tuple[float, float]:
    x = zeros()
    with Stopwatch() as watch:
        for _ in range(count):
            kept.append(x := increment(x))
        x.block_until_ready()
    return watch.seconds, float(np.asarray(x)[0])


def leaves(count: int) -> tuple[float, float]:
    arrays = jax.block_until_ready(increment_all([zeros()] * count))
    with Stopwatch() as watch:
        for _ in range(CALLS):
            arrays = increment_all(arrays)
        arrays[-1].block_until_ready()
    return watch.seconds, sum(float(np.asarray(x)[0]) for x in arrays) / (CALLS + 1)


def queued_calls(count: int) -> tuple[float, float]:
    x = zeros()
    with Stopwatch() as watch:
        for _ in range(count):
            x = increment(x)
        x.block_until_ready()
    return watch.seconds, float(np.asarray(x)[0])


if __name__ == "__main__":
    serve(live_arrays=live_arrays, leaves=leaves, queued_calls=queued_calls)
