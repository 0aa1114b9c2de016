"""An ordinary training script, which knows nothing of byway or of lost workers.

Its state is fully sharded and donated, each step has a fresh batch and two callbacks, and Orbax
saves in the background. It prints each loss, each callback, and at last a hash of its state.
"""

import argparse
import hashlib
import itertools
import sys
from collections import deque
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

WIDTH, BATCH, SAVE_EVERY, DECAY_EVERY, LOSS_LAG = 384, 96, 50, 130, 3

type Layers = dict[str, jax.Array]
type State = dict[str, Layers]

mesh = Mesh(np.array(jax.devices()), "x")
rows, columns = NamedSharding(mesh, P("x")), NamedSharding(mesh, P(None, "x"))
calls = itertools.count()


def say(*words: object) -> None:
    """Writes the line in one piece, since callbacks run on other threads."""
    sys.stdout.write(" ".join(map(str, words)) + "\n")
    sys.stdout.flush()


def learning_rate(number: jax.Array, loss: jax.Array) -> np.float32:
    """Depends on how often it was called, so that a repeated call would change the weights."""
    say("io_callback", int(number), float(loss).hex())
    return np.float32(0.1 + 0.01 * (next(calls) % 7))


def log_norm(number: jax.Array, norm: jax.Array) -> None:
    say("debug_callback", int(number), float(norm).hex())


@jax.jit(donate_argnums=0, out_shardings=(rows, None))
def step(state: State, x: jax.Array, number: int) -> tuple[State, jax.Array]:
    def mean_square(layers: Layers) -> jax.Array:
        return jnp.square(jnp.tanh(x @ layers["in"]) @ layers["out"] - jnp.sin(x)).mean()

    loss, grads = jax.value_and_grad(mean_square)(state["weights"])
    rate = io_callback(learning_rate, jax.ShapeDtypeStruct((), jnp.float32), number, loss)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, state["momentum"], grads)
    weights = jax.tree.map(lambda w, m: w - rate * m, state["weights"], momentum)
    jax.debug.callback(log_norm, number, jnp.linalg.norm(weights["out"]))
    return {"weights": weights, "momentum": momentum}, loss


def decay(weights: Layers, number: int) -> Layers:
    """A new program each time, so that faults also meet compilations."""
    scale = jax.jit(lambda w: w * (1 - 0.1 / number), out_shardings=rows)
    return {name: scale(layer) for name, layer in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path)
    parser.add_argument("--steps", type=int, default=sys.maxsize)
    parser.add_argument("--stop-file", type=Path, help="end as soon as this exists")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    weights = {n: rng.standard_normal((WIDTH, WIDTH), np.float32) / 20 for n in ("in", "out")}
    start = {"weights": weights, "momentum": jax.tree.map(np.zeros_like, weights)}
    state: State = jax.device_put(start, rows)
    pending: deque[tuple[int, jax.Array]] = deque()

    def read_losses(leave: int) -> None:
        while len(pending) > leave:
            number, loss = pending.popleft()
            say("loss", number, float(loss).hex())

    with ocp.CheckpointManager(args.checkpoints) as manager:
        for number in range(1, args.steps + 1):
            # The second placement is a transfer between the workers.
            batch = jax.device_put(rng.standard_normal((BATCH, WIDTH), np.float32), columns)
            state, loss = step(state, jax.device_put(batch, rows), number)
            pending.append((number, loss))
            read_losses(leave=LOSS_LAG)
            if number % DECAY_EVERY == 0:
                state["weights"] = decay(state["weights"], number)
            if number % SAVE_EVERY == 0:
                manager.save(number, args=ocp.args.StandardSave(state))
            if args.stop_file and args.stop_file.exists():
                break
        read_losses(leave=0)
    jax.effects_barrier()
    say("final", number, digest(state))


def digest(state: State) -> str:
    return hashlib.sha256(np.stack(jax.tree.leaves(jax.device_get(state))).tobytes()).hexdigest()


if __name__ == "__main__":
    main()
