"""byway beside native JAX on this machine's GPUs. `make test-gpu` runs it.

With `TEST_PLATFORM=cpu` it runs on two CPU devices, without cuDNN, to check the suite itself.
"""

import json
import os
import sys

import numpy as np
import pytest
from gpu_cases import CASES
from harness import BYWAY, ROOT, code, run

pytestmark = pytest.mark.timeout(1800)

PLATFORM = os.environ.get("TEST_PLATFORM", "cuda")
NATIVE = {"JAX_PLATFORMS": f"{PLATFORM},cpu".removeprefix("cpu,"), "JAX_NUM_CPU_DEVICES": "2"}
SUITE = ROOT / "tests/support/gpu_cases.py"
DEMO = [ROOT / "examples/train_lm.py", "--steps=50", "--losses"]
PRECISE = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}


def natively(args, **variables):
    return run([sys.executable, *args], timeout=900, env=NATIVE | variables)


def on_cluster(workers, devices, args, **variables):
    flags = [f"--platform={PLATFORM}", f"--workers={workers}", f"--devices-per-worker={devices}"]
    return run([BYWAY, "run", *flags, "--", sys.executable, *args], timeout=900, env=variables)


@pytest.fixture(scope="module")
def count():
    return int(natively(code("import jax; print(jax.device_count())")).stdout)


@pytest.fixture(scope="module", params=["one worker", "a worker for each device"])
def layout(request, count):
    if request.param == "one worker":
        return 1, count
    if count == 1:
        pytest.skip("there is one device")
    return count, 1


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "results.npz"
    natively([SUITE, path])
    return dict(np.load(path))


@pytest.fixture(scope="module")
def ours(layout, tmp_path_factory):
    path = tmp_path_factory.mktemp("byway") / "results.npz"
    on_cluster(*layout, [SUITE, path])
    return dict(np.load(path))


def numbers(results, name):
    assert results[name].dtype == np.float64, str(results[name])
    return results[name]


def test_the_client_sees_the_real_devices(native, ours):
    assert ours["device"].tolist() == native["device"].tolist()


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_results_match_native_jax(native, ours, name):
    expected = numbers(native, name)
    # cuDNN adds up bfloat16 gradients in any order.
    tolerance = 2e-2 if name == "cudnn_attention" else 1e-5
    scale = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(numbers(ours, name), expected, tolerance, scale, equal_nan=False)


def test_a_training_step_runs_and_its_time_is_shown(native, ours, layout, capsys):
    theirs, own = (1e3 * numbers(results, "step_seconds") for results in (native, ours))
    with capsys.disabled():
        print(
            f"\n{layout[0]} x {layout[1]} {native['device'][1]}: a step takes {own:.2f} ms, "
            f"and {theirs:.2f} ms natively ({own / theirs:.2f} times as long)"
        )


def test_the_demo_has_the_losses_of_native_jax(layout, count, tmp_path):
    if count & (count - 1):
        pytest.skip("the demo takes a power of two of devices")
    natively([*DEMO, tmp_path / "native"], **PRECISE)
    on_cluster(*layout, [*DEMO, tmp_path / "byway"], **PRECISE)
    own, theirs = (json.loads((tmp_path / name).read_text()) for name in ("byway", "native"))
    np.testing.assert_allclose(own, theirs, rtol=1e-3, equal_nan=False)


def test_a_profile_has_the_workers_devices(tmp_path):
    script = f"""
        import jax, jax.numpy as jnp
        with jax.profiler.trace({str(tmp_path)!r}):
            (jnp.ones((512, 512)) @ jnp.ones((512, 512))).block_until_ready()
    """
    on_cluster(1, 1, code(script))
    (trace,) = tmp_path.rglob("*worker*.xplane.pb")
    assert (b"/device:GPU:0" if PLATFORM == "cuda" else b"/host:CPU") in trace.read_bytes()


def test_collectives_work_again_after_a_worker_is_killed_in_one(count):
    if count == 1:
        pytest.skip("there is one device")
    script = """
        import os, threading, time
        import byway, jax, numpy as np
        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        ones = lambda: jax.device_put(np.ones((jax.device_count(), 1 << 20), np.float32), rows)
        step = jax.jit(lambda x: x * 0 + x.mean(axis=0), out_shardings=rows)
        kept = jax.device_put(np.arange(4), jax.devices()[-1]) + 1
        x, victim = step(ones()).block_until_ready(), byway.status()["workers"][0]["pid"]
        threading.Timer(0.5, os.kill, [victim, 9]).start()
        try:
            while True:
                x = step(x).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            assert "DATA_LOSS" in str(error), error
        while (first := byway.status()["workers"][0])["pid"] == victim or first["state"] != "up":
            time.sleep(0.1)
        print(step(ones()).mean(), kept + 1)
    """
    assert on_cluster(count, 1, code(script)).stdout == "1.0 [2 3 4 5]\n"
