"""Moving 64 MiB a device between two devices, the same under one controller or several."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.programs.serve import Stopwatch, serve

ROWS, COLUMNS = 8192, 4096

devices = np.array(jax.devices())
rows = NamedSharding(Mesh(devices, ("x",)), P("x"))
columns = NamedSharding(Mesh(devices, ("x",)), P(None, "x"))


def numbered(shape: tuple[int, int]) -> jax.Array:
    return jnp.arange(shape[0] * shape[1], dtype=jnp.int32).reshape(shape)


@jax.jit
def count_right(x: jax.Array) -> jax.Array:
    return jnp.sum(x == numbered((x.shape[0], x.shape[1])))


def move(make: Callable[[], jax.Array], to: NamedSharding, count: int) -> tuple[float, int]:
    """Each move takes a new result of a program. The first device, where it ends, checks it."""
    seconds = 0.0
    for _ in range(count):
        x = make().block_until_ready()
        # Under several controllers, this holds the timer back until the other has made its part.
        meet().block_until_ready()
        with Stopwatch() as watch:
            moved = jax.device_put(x, to).block_until_ready()
        seconds += watch.seconds
    return seconds, int(count_right(moved)) if moved.addressable_shards else 0


def alone(device: int) -> NamedSharding:
    return NamedSharding(Mesh(devices[device : device + 1], ("x",)), P())


meet = partial(jax.jit(jnp.sum), jax.jit(partial(jnp.ones, 2), out_shardings=rows)())

if __name__ == "__main__":
    by_rows = jax.jit(partial(numbered, (ROWS, COLUMNS)), out_shardings=rows)
    on_second = jax.jit(partial(numbered, (ROWS // 2, COLUMNS)), out_shardings=alone(1))
    serve(reshard=partial(move, by_rows, columns), copy=partial(move, on_second, alone(0)))
