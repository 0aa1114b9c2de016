"""Snapshots and recovery on devices that queue their work. The GPUs are simulated."""

import time

import byway
import checkpoint_trees
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from harness import eventually
from losses import await_snapshot, kill, on, recovery, settle, workers
from plugins import Events, simulated_gpus

VALUES = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    variables = simulated_gpus(tmp_path_factory.mktemp("driver"))
    with byway.start(workers=2, platform="cuda", worker_env=variables, recovery_timeout=250):
        yield variables


@jax.jit(donate_argnums=0)
def step(state):
    top = state[0].max()
    return [leaf + top for leaf in state]


def test_a_snapshot_holds_up_no_launch_and_has_the_values_from_before_it(variables):
    expected = [VALUES + n for n in range(20)]
    state = step([jax.device_put(leaf, on(0, 1, 2, 3)) for leaf in expected])
    await_snapshot()
    events, before = Events(variables), recovery()
    with events.held():
        state = step(state)
        # Beside the launch, each worker then has the task that keeps its results.
        eventually(lambda: all(worker["queued"] == 2 for worker in workers()), 120)
        state = step(state)
        eventually(lambda: len(events["launch"]) == 4)
    eventually(lambda: recovery()["snapshots"] > before["snapshots"])
    assert events["copy"] == []
    kill(1)
    np.testing.assert_array_equal(step(state), np.add(expected, 31 * 15))
    settle()
    assert recovery()["recoveries"] == before["recoveries"] + 1


def test_state_that_fills_most_of_the_devices_is_kept_and_restored(variables):
    # 40 MiB on each device, of which no two shards are equal.
    spread = jax.jit(lambda column: jnp.tile(column, 5 << 19), out_shardings=on(0, 1, 2, 3))
    state, steps = [spread(c) for c in np.arange(16, dtype=np.float32).reshape(4, 4, 1)], 0
    add = jax.jit(lambda state: [leaf + 1 for leaf in state], donate_argnums=0)
    events = Events(variables)

    def train_until(condition):
        def advance():
            nonlocal state, steps
            state, steps = add(state), steps + 1
            time.sleep(0.2)
            return condition()

        eventually(advance, 120)

    train_until(lambda: sum(worker["snapshot_bytes"] for worker in workers()) >= 320 << 20)
    train_until(lambda: recovery()["logged_ops"] < steps)
    kill(0)
    train_until(lambda: not recovery()["is_recovering"])
    ends = np.concatenate([np.asarray(leaf)[:, [0, -1]] for leaf in state])
    np.testing.assert_array_equal(ends.T, [np.arange(16) + steps] * 2)
    assert events["copy"] == [] and recovery()["unprotected_because"] is None


def test_orbax_saves_through_colocated_python_beside_a_donating_step(variables, tmp_path):
    state = step([jax.device_put(VALUES, on(0, 1, 2, 3))])
    with ocp.AsyncCheckpointer(checkpoint_trees.colocated_handler()) as checkpointer:
        checkpointer.save(tmp_path / "saved", state)
        state = jax.block_until_ready(step(state))
        checkpointer.wait_until_finished()
        args = ocp.args.PyTreeRestore(
            restore_args=ocp.checkpoint_utils.construct_restore_args(state)
        )
        np.testing.assert_array_equal(checkpointer.restore(tmp_path / "saved", args), [VALUES + 31])
