"""Training steps whose time is all in handling arrays, for devices that add a set time to each."""

import functools
from typing import Any

import byway
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.programs.serve import Stopwatch, serve

ARRAYS = 500
BATCH = np.ones((64, 1024), np.float32)


@functools.partial(jax.jit, donate_argnums=0)
def step(state: list[jax.Array], batch: jax.Array) -> list[jax.Array]:
    mean = batch.mean()
    return [leaf + mean for leaf in state]


def train(groups: list[Any], arrays: int, count: int) -> tuple[float, list[float]]:
    """Trains a model on each group of devices, and gives how far the last leaf of each has come."""
    meshes = [Mesh(np.array(group), "x") for group in groups]
    zeros = [np.zeros(16, np.float32)] * arrays
    states = [jax.device_put(zeros, NamedSharding(mesh, P())) for mesh in meshes]
    rows = [NamedSharding(mesh, P("x")) for mesh in meshes]
    jax.block_until_ready(states)
    with Stopwatch() as watch:
        for _ in range(count):
            states = [
                step(s, jax.device_put(BATCH, to)) for s, to in zip(states, rows, strict=True)
            ]
        jax.block_until_ready([state[-1] for state in states])
    return watch.seconds, [float(np.asarray(state[-1])[0]) for state in states]


if __name__ == "__main__":
    devices = jax.devices()
    serve(
        steps=functools.partial(train, [devices], ARRAYS),
        snapshots=lambda _: (0, byway.status()["clients"][0]["recovery"]["snapshots"]),
        one_mesh=functools.partial(train, [devices[:2]], 10),
        two_meshes=functools.partial(train, [devices[:2], devices[2:]], 10),
    )
