"""A script written for multi-controller JAX, which runs unchanged under byway.

    python examples/multi_controller.py --processes 2 --process 0 &
    python examples/multi_controller.py --processes 2 --process 1

    byway run --workers 2 --devices-per-worker 2 -- python examples/multi_controller.py

It fixes the global batch and derives each process's part from that, so both give the same losses.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

FEATURES, HIDDEN, GLOBAL_BATCH = 16, 32, 64

type Weights = dict[str, jax.Array]


@jax.jit
def train(weights: Weights, x: jax.Array, y: jax.Array) -> tuple[Weights, jax.Array]:
    def mean_square(weights: Weights) -> jax.Array:
        return jnp.square(jnp.tanh(x @ weights["in"]) @ weights["out"] - y).mean()

    loss, gradient = jax.value_and_grad(mean_square)(weights)
    return jax.tree.map(lambda w, g: w - 0.05 * g, weights, gradient), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", default="127.0.0.1:29500")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--process", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,
    )

    mesh = Mesh(np.array(jax.devices()), "batch")
    rows, everywhere = NamedSharding(mesh, P("batch")), NamedSharding(mesh, P())
    own = np.random.default_rng(jax.process_index())
    start = {
        "in": own.normal(size=(FEATURES, HIDDEN)).astype(np.float32) / 4,
        "out": own.normal(size=HIDDEN).astype(np.float32) / 4,
    }
    weights = jax.tree.map(
        lambda leaf: jax.make_array_from_process_local_data(everywhere, leaf),
        multihost_utils.broadcast_one_to_all(start),
    )

    local_batch = GLOBAL_BATCH // jax.process_count()
    first_row = jax.process_index() * local_batch
    for step in range(args.steps):
        batch = np.random.default_rng(step).normal(size=(GLOBAL_BATCH, FEATURES)).astype(np.float32)
        local = batch[first_row : first_row + local_batch]
        x = jax.make_array_from_process_local_data(rows, local)
        y = jax.make_array_from_process_local_data(rows, np.sin(local.sum(axis=1) / 4))
        weights, loss = train(weights, x, y)
        if jax.process_index() == 0:
            print(f"step {step}: loss {float(loss):.8f}")

    seen = multihost_utils.process_allgather(np.int32(args.steps * local_batch))
    multihost_utils.sync_global_devices("end")
    if jax.process_index() == 0:
        print(f"{seen.sum()} examples")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
