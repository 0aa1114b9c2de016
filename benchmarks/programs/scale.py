"""Steps with 1,000 arrays on all devices of simulated workers, which read a function's name."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.programs.serve import Stopwatch, serve

ARRAYS = 1000
PATIENCE_SECONDS = 60


def program(function: Callable[..., Any], parameters: int) -> Callable[..., Any]:
    function.__name__ = f"idle_{parameters}_to_{ARRAYS}"
    return jax.jit(function, out_shardings=NamedSharding(Mesh(np.array(jax.devices()), "x"), P()))


init = program(lambda: [jnp.zeros(4)] * ARRAYS, 0)
step = program(lambda arrays: [x + 1 for x in arrays], ARRAYS)
state = jax.block_until_ready(step(init()))


def steps(count: int) -> tuple[float, int]:
    """Waits for each step, so that no two share a message, as with steps of any real length."""
    global state
    with Stopwatch() as watch:
        for _ in range(count):
            state = step(state)
            state[0].block_until_ready()
    return watch.seconds, len(state[0].sharding.device_set)


def recover(_: int) -> tuple[float, int]:
    """Steps until that fails for a lost worker, then starts afresh until a step succeeds."""
    global state
    failures, deadline = 0, time.monotonic() + PATIENCE_SECONDS
    with Stopwatch() as watch:
        while time.monotonic() < deadline:
            try:
                state = step(init() if failures else state)
                state[0].block_until_ready()
                if failures:
                    break
            except jax.errors.JaxRuntimeError:
                failures += 1
        else:
            raise TimeoutError(f"no recovery after {failures} failures")
    return watch.seconds, len(state[0].sharding.device_set)


if __name__ == "__main__":
    serve(steps=steps, recover=recover)
