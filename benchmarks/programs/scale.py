"""Steps with 1,000 arrays on all devices of simulated workers, which read a function's name."""

from collections.abc import Callable
from typing import Any

import byway
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.programs.serve import Stopwatch, serve

ARRAYS = 1000


def program(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    function.__name__ = f"idle_{name}"
    return jax.jit(function, out_shardings=NamedSharding(Mesh(np.array(jax.devices()), "x"), P()))


init = program(lambda: [jnp.zeros(4)] * ARRAYS, f"0_to_{ARRAYS}")
step = program(lambda arrays: [x + 1 for x in arrays], f"{ARRAYS}_to_{ARRAYS}")
state = jax.block_until_ready(step(init()))


def steps(count: int) -> tuple[float, int]:
    """Waits for each step, so that no two share a message, as with steps of any real length."""
    global state
    with Stopwatch() as watch:
        for _ in range(count):
            state = step(state)
            state[0].block_until_ready()
    return watch.seconds, len(state[0].sharding.device_set)


def large(code_bytes: int) -> tuple[float, int]:
    """Compiles and runs a program that has this much machine code."""
    with Stopwatch() as watch:
        result = program(lambda: jnp.zeros(4), f"0_to_1_in_{code_bytes}")().block_until_ready()
    return watch.seconds, len(result.sharding.device_set)


def recoveries(_: int) -> tuple[float, int]:
    (client,) = byway.status()["clients"]
    return 0, client["recovery"]["recoveries"]


if __name__ == "__main__":
    serve(steps=steps, large=large, recoveries=recoveries)
