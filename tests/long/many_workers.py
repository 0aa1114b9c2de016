"""Sixteen real workers give the results of native JAX, and outlive the loss of one."""

import json

import harness
import numpy as np
import pytest

WORKERS = 16


@pytest.fixture(scope="module")
def up():
    # Sixteen interpreters that start at once on a small machine keep each other waiting.
    with harness.byway_up(WORKERS, 1, ["--slices=4", "--heartbeat-timeout=60"]) as started:
        yield started


def test_the_demo_has_the_losses_of_native_jax(up, tmp_path):
    demo = [str(harness.ROOT / "examples/train_lm.py"), "--steps=10", "--losses"]
    up.run([*demo, tmp_path / "byway.json"], timeout=280)
    harness.native_run([*demo, tmp_path / "native.json"], devices=WORKERS)
    ours, theirs = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("byway", "native"))
    assert len(ours) == 10
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_reshards_reductions_checkpoints_and_a_loss(up, tmp_path):
    script = """
        import os, signal, sys
        import byway, jax, numpy as np, orbax.checkpoint as ocp
        from byway import collectives
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        devices = np.array(jax.devices())
        value = np.arange(2048 * 2048, dtype=np.int32).reshape(2048, 2048)
        rows = jax.device_put(value, NamedSharding(Mesh(devices, "x"), P("x")))
        grid = NamedSharding(Mesh(devices[::-1].reshape(4, 4), ("x", "y")), P("y", "x"))
        np.testing.assert_array_equal(jax.device_put(rows, grid), value)

        slices = [NamedSharding(Mesh(four, "x"), P(None, "x")) for four in devices.reshape(4, 4)]
        for total in collectives.all_reduce([jax.device_put(rows, s) for s in slices], "sum"):
            np.testing.assert_array_equal(total, 4 * value)

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(sys.argv[1], {"x": rows})
            checkpointer.wait_until_finished()
            os.kill(byway.status()["workers"][11]["pid"], signal.SIGKILL)
            assert rows.sum() == value.sum(dtype=np.int32)
            target = jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=grid)
            restored = checkpointer.restore(sys.argv[1], {"x": target})["x"]
        np.testing.assert_array_equal(restored.max(axis=0), value.max(axis=0))
    """
    up.run([*harness.code(script), tmp_path / "saved"], timeout=280)
