"""Trains on four devices, saves and traces, and restores after a loss. Prints the result as JSON.

With `wait`, it says `saved` after the checkpoint, and then needs a line to go on.
"""

import json
import sys
import time
from pathlib import Path

import byway
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

STEPS = 20

folder = Path(sys.argv[1])
mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)


def put(value, *axes):
    return jax.device_put(value, jax.NamedSharding(mesh, jax.P(*axes)))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def initial():
    return {
        "in": put(normal(0, 32, 256) / 6, None, "model"),
        "out": put(normal(1, 256, 32) / 16, "model"),
    }


@jax.jit
def step(params, x):
    def loss(params):
        return jnp.mean((jnp.tanh(x @ params["in"]) @ params["out"] - jnp.sin(x)) ** 2)

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), value


def train(params, first):
    losses = []
    for number in range(first, first + STEPS):
        params, loss = step(params, put(normal(number + 2, 64, 32), "data"))
        losses.append(float(loss))
    return params, losses


params = initial()
with jax.profiler.trace(folder / "trace"):
    params, early = train(params, 0)
checkpointer = ocp.StandardCheckpointer()
checkpointer.save(folder / "checkpoint", params)
checkpointer.wait_until_finished()
if "wait" in sys.argv:
    print("saved", flush=True)
    input()
try:
    params, late = train(params, STEPS)
except jax.errors.JaxRuntimeError as error:
    print(json.dumps(str(error)), flush=True)
    while any(worker["state"] != "up" for worker in byway.status()["workers"]):
        time.sleep(0.1)
    params, late = train(checkpointer.restore(folder / "checkpoint", initial()), STEPS)
# On a cluster this goes from worker to worker.
weights = np.asarray(jax.device_put(params["out"], jax.devices()[0]))
print(json.dumps({"losses": early + late, "weights": weights.tolist()}))
