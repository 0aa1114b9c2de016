"""Feeds a training run from Grain on the workers, and resumes it when one of them is lost.

    byway run --workers 2 --devices-per-worker 2 -- python examples/grain_loading.py --kill-at 20

The iterator's position is saved with the weights, so the run sees each example exactly once.
"""

import argparse
import os
import signal
import tempfile
import time
from typing import Any

import byway
import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from byway.data import WorkerIterator
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

EXAMPLES, FEATURES, BATCH, SAVE_EVERY = 2048, 1024, 64, 8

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
    types = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)

    with (
        tempfile.TemporaryDirectory() as folder,
        ocp.CheckpointManager(folder, options=options) as saves,
    ):
        step, has_saved = 0, False
        while True:
            try:
                if step % SAVE_EVERY == 0 and not has_saved:
                    position = ocp.args.JsonSave(batches.get_state())
                    both = ocp.args.Composite(state=ocp.args.StandardSave(state), data=position)
                    saves.save(step, args=both)
                if step == args.kill_at:
                    args.kill_at = None
                    os.kill(byway.status()["workers"][-1]["pid"], signal.SIGKILL)
                if (batch := next(batches, None)) is None:
                    break
                state, loss = train(state, batch)
                print(f"step {step}: loss {float(loss):.4f}")
                step, has_saved = step + 1, False
            except jax.errors.JaxRuntimeError as error:
                if "DATA_LOSS" not in str(error):
                    raise
                while any(worker["state"] != "up" for worker in byway.status()["workers"]):
                    time.sleep(0.1)
                both = ocp.args.Composite(
                    state=ocp.args.StandardRestore(types), data=ocp.args.JsonRestore()
                )
                step, has_saved = saves.latest_step(), True
                restored = saves.restore(step, args=both)
                state = restored.state
                batches.set_state(restored.data)
                print(f"a worker was lost: resuming at step {step}")

    seen = np.asarray(state["seen"])
    print(f"{np.sum(seen == 1)} of {EXAMPLES} examples were seen exactly once")
    relayed = byway.status()["controller"]["relayed_bytes"]
    print(f"{relayed} bytes passed through the controller, for {EXAMPLES * FEATURES * 4} of data")


if __name__ == "__main__":
    main()
