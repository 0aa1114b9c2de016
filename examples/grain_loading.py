"""Feeds a training run from Grain on the workers, and goes on when one of them is lost.

    byway run --workers 2 --devices-per-worker 2 -- python examples/grain_loading.py --kill-at 20

byway makes the lost arrays again, and the iterator restarts its loaders where they were, so the run
sees each example exactly once.
"""

import argparse
import os
import signal
from typing import Any

import byway
import grain
import jax
import jax.numpy as jnp
import numpy as np
from byway.data import WorkerIterator
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

EXAMPLES, FEATURES, BATCH = 2048, 1024, 64

type Tree = dict[str, jax.Array]


def read_example(number: int) -> dict[str, Any]:
    x = np.random.default_rng(number).normal(size=FEATURES).astype(np.float32)
    return {"number": number, "x": x, "y": x[:8].sum()}


def make_loader(index: int, count: int) -> Any:
    """Runs on each worker."""
    numbers = grain.MapDataset.range(EXAMPLES).shuffle(seed=0)[index::count]
    batches = numbers.map(read_example).batch(BATCH // count, drop_remainder=True)
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=2))


@jax.jit
def train(state: Tree, batch: Tree) -> tuple[Tree, jax.Array]:
    def mean_square(weights: jax.Array) -> jax.Array:
        return jnp.square(batch["x"] @ weights - batch["y"]).mean()

    loss, gradient = jax.value_and_grad(mean_square)(state["weights"])
    seen = state["seen"].at[batch["number"]].add(1)
    return {"weights": state["weights"] - 0.02 * gradient, "seen": seen}, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill the last worker once")
    args = parser.parse_args()
    if BATCH % jax.device_count():
        parser.error(f"cannot cut a batch of {BATCH} over {jax.device_count()} devices")
    mesh = Mesh(np.array(jax.devices()), "batch")
    batches = WorkerIterator(make_loader, NamedSharding(mesh, P("batch")))
    start = {"weights": np.zeros(FEATURES, np.float32), "seen": np.zeros(EXAMPLES, np.int32)}
    state = jax.device_put(start, NamedSharding(mesh, P()))

    for step, batch in enumerate(batches):
        if step == args.kill_at:
            print(f"killing the last worker at step {step}", flush=True)
            os.kill(byway.status()["workers"][-1]["pid"], signal.SIGKILL)
        state, loss = train(state, batch)
        print(f"step {step}: loss {float(loss):.4f}")

    seen = np.asarray(state["seen"])
    print(f"{np.sum(seen == 1)} of {EXAMPLES} examples were seen exactly once")
    relayed = byway.status()["controller"]["relayed_bytes"]
    print(f"{relayed} bytes passed through the controller, for {EXAMPLES * FEATURES * 4} of data")


if __name__ == "__main__":
    main()
