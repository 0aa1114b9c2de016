"""Trees of small arrays on a mesh of 2 x 2 devices, to and from the host."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.programs.serve import Stopwatch, serve

ARRAYS, SCALARS = 200, 50

mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
tiles = NamedSharding(mesh, P("a", "b"))
values = {f"w{n:03}": np.arange(256, dtype=np.float32).reshape(16, 16) + n for n in range(ARRAYS)}


@jax.jit(out_shardings=NamedSharding(mesh, P()))
def step(x: jax.Array) -> dict[str, jax.Array]:
    return {f"m{n:02}": jnp.min(x) + n for n in range(SCALARS)}


def put(count: int) -> tuple[float, int]:
    with Stopwatch() as watch:
        for _ in range(count):
            tree = jax.block_until_ready(jax.device_put(values, tiles))
    return watch.seconds, count_equal(jax.device_get(tree))


def get(count: int) -> tuple[float, int]:
    seconds = 0.0
    for _ in range(count):
        tree = jax.block_until_ready(jax.device_put(values, tiles))
        with Stopwatch() as watch:
            fetched = jax.device_get(tree)
        seconds += watch.seconds
    return seconds, count_equal(fetched)


def metrics(count: int) -> tuple[float, float]:
    seconds, x = 0.0, jax.device_put(values["w000"], tiles)
    for _ in range(count):
        results = jax.block_until_ready(step(x))
        with Stopwatch() as watch:
            floats = jax.tree.map(float, results)
        seconds += watch.seconds
    return seconds, sum(floats.values())


def count_equal(tree: dict[str, np.typing.NDArray[np.float32]]) -> int:
    return sum(np.array_equal(tree[name], value) for name, value in values.items())


if __name__ == "__main__":
    serve(put=put, get=get, metrics=metrics)
