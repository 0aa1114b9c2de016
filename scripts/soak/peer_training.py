"""One process of multi-controller JAX: `peer_training RANK PORT [CHECKPOINTS]`.

With a folder, it resumes from there, saves in the background, and also saves at a preemption.
"""

import importlib
import itertools
import sys

import jax
import orbax.checkpoint as ocp

from benchmarks import isolation
from scripts.chaos.cluster import WORKERS

from .faults import TIMEOUT_SECONDS
from .model import Training

# About three seconds. That is near the best interval, the root of twice a save's cost times the
# time between two faults.
SAVE_EVERY = 15


def main() -> None:
    isolation.require()
    rank, coordinator = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
    importlib.import_module("scripts.soak.device_time")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator,
        num_processes=WORKERS,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=TIMEOUT_SECONDS,
    )
    training = Training(is_printing=rank == 0)
    if len(sys.argv) < 4:
        for number in itertools.count(1):
            training.step(number)
    options = ocp.CheckpointManagerOptions(save_interval_steps=SAVE_EVERY, max_to_keep=2)
    with ocp.CheckpointManager(sys.argv[3], options=options) as manager:
        if (saved := manager.latest_step()) is not None:
            training.state = manager.restore(saved, args=ocp.args.StandardRestore(training.state))
        for number in itertools.count((saved or 0) + 1):
            training.step(number)
            manager.save(number, args=ocp.args.StandardSave(training.state))
            if manager.reached_preemption(number):
                training.read_losses()
                break


if __name__ == "__main__":
    main()
