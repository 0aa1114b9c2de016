"""Calibrations in processes of their own: on plain JAX, side by side, and losing a worker."""

import os
import signal

import byway
import jax
import numpy as np
import pytest
from byway import calibration
from harness import ROOT, background, byway_run, byway_up, code, eventually, native_run
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def test_plain_jax_needs_no_cluster():
    script = """
        import jax, numpy as np
        from byway.calibration import Calibration, observe

        mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
        x = np.arange(64, dtype=np.float32).reshape(8, 8)
        x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a")))
        model = jax.jit(lambda x: observe(x, "x") + 1)
        with Calibration(num_bins=5) as run:
            model(model(x))
        statistics = run.statistics()
        print(statistics["x"].histogram.counts, *statistics.range("x", "average_min_max"))
    """
    assert native_run(code(script)).stdout == "[31. 32. 32. 32.  1.] 0.5 63.5\n"


def test_importing_byway_imports_no_jax():
    assert native_run(code("import byway, sys; print('jax' in sys.modules)")).stdout == "False\n"


def test_two_clients_never_mix_and_a_dead_one_leaves_nothing():
    script = """
        import sys, jax, numpy as np
        from byway.calibration import Calibration, observe

        with Calibration() as run:
            jax.jit(lambda x: observe(x, "x"))(np.float32([sys.argv[1]]))
            run.flush()
            print(flush=True)
            input()
        print(run.statistics()["x"].count, *run.statistics().range("x"))
    """
    with (
        byway_up(workers=1, devices=1) as up,
        background(up.command([*code(script), "1"])) as first,
        background(up.command([*code(script), "2"])) as second,
    ):
        first.stdout.readline(), second.stdout.readline()
        assert up.status()["controller"]["calibrations"] == 2
        assert first.communicate("\n")[0] == "1 1.0 1.0\n"
        second.terminate()
        eventually(lambda: up.status()["controller"]["calibrations"] == 0)
        eventually(lambda: up.status()["workers"][0]["calibrations"] == 0)


def test_a_lost_worker_or_a_failed_batch_fails_the_calibration(tmp_path):
    path, model = tmp_path / "stats.pb", jax.jit(lambda x: calibration.observe(x, "x"))

    def batch():
        mesh = jax.make_mesh((2,), ("w",))
        return jax.device_put(np.arange(8, dtype=np.float32), NamedSharding(mesh, P("w")))

    def is_replaced():
        worker = cluster.status()["workers"][1]
        return worker["pid"] != victim and worker["state"] == "up"

    with byway.start(workers=2, recovery="off") as cluster:
        victim, doomed = cluster.status()["workers"][1]["pid"], batch()
        with (
            pytest.raises(calibration.CalibrationError, match="worker 1 .*was lost"),
            calibration.Calibration(path) as run,
        ):
            model(batch())
            flushed = run.flush()
            os.kill(victim, signal.SIGKILL)
            eventually(is_replaced)
            model(batch()).block_until_ready()
        assert calibration.load(path) == flushed
        with pytest.raises(calibration.CalibrationError, match="ended with an error"):
            run.statistics()

        # Nobody looks at the result of the batch that fails, and it is not the last.
        with (
            pytest.raises(calibration.CalibrationError, match="a batch failed.*was lost"),
            calibration.Calibration(path),
        ):
            model(batch()), model(doomed), model(batch())
        assert calibration.load(path) == flushed

        with calibration.Calibration(path):
            model(batch()), model(batch())
        assert calibration.load(path)["x"].count == 16


@pytest.mark.slow
def test_the_example_quantizes_gpt2(tmp_path):
    example = [ROOT / "examples" / "quantize_gpt2.py", "--batches=1"]
    lines = byway_run(example, workers=2, devices=1, cwd=tmp_path).stdout.splitlines()
    table = {label: float(value) for label, value in map(str.split, lines[-8:])}
    exact = table.pop("float32")
    assert tuple(table) == calibration.METHODS
    assert exact not in table.values()
    assert min(table.values()) < 1.5 * exact < 300
    statistics = calibration.load(tmp_path / "gpt2_stats.pb")
    assert len(statistics) == 24
    assert statistics["h.5.mlp.c_proj"].count == 4 * 64 * 3072
