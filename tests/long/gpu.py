"""byway beside native JAX on this machine's GPUs. `make test-gpu` runs it, and ends with a table.

To check the suite itself, `TEST_PLATFORM=cpu` runs it on two CPU devices, without cuDNN. With
`TEST_PLATFORM=simulated` byway has two simulated GPUs instead, and native JAX those CPU devices.
"""

import json
import os
import sys
from importlib.metadata import version

import numpy as np
import pytest
from gpu_cases import CASES, NEED_CUDA, TIMINGS
from gpu_table import NATIVE, Table
from harness import BYWAY, ROOT, code, run
from plugins import simulated_gpus

pytestmark = pytest.mark.timeout(1800)

PLATFORM = os.environ.get("TEST_PLATFORM", "cuda")
IS_SIMULATED = PLATFORM == "simulated"
IS_GPU = PLATFORM not in ("cpu", "simulated")
ON_DEVICES = {"JAX_PLATFORMS": f"{PLATFORM},cpu" if IS_GPU else "cpu", "JAX_NUM_CPU_DEVICES": "2"}
SUITE = ROOT / "tests/support/gpu_cases.py"
DEMO = [ROOT / "examples/train_lm.py", "--steps=50", "--losses"]
PRECISE = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}

# XLA then has so little of each GPU that the host can hold a copy of most of it.
SMALL_POOL = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05"}

ONE_WORKER, MANY_WORKERS = "byway, one worker", "byway, a worker for each device"


def natively(args, **variables):
    return run([sys.executable, *args], timeout=900, env=ON_DEVICES | variables)


def call(function, *args):
    """Arguments that make Python call a function of the suite."""
    path = f"import sys; sys.path.insert(0, {str(SUITE.parent)!r})"
    return code(f"{path}; import gpu_cases; gpu_cases.{function}(*{args!r})")


@pytest.fixture(scope="module")
def table(pytestconfig):
    pytestconfig.pluginmanager.register(table := Table())
    return table


@pytest.fixture(autouse=True)
def cell(request, table, record_property):
    """Names the test's cell in the table before anything else can fail."""
    params = request.node.callspec.params
    case = params.get("case")
    row = request.function.__doc__.format(**params, name=getattr(case, "__name__", ""))
    record_property("row", row.replace("_", " "))
    record_property("column", params["column"])


@pytest.fixture(scope="module")
def count(table):
    script = "import jax; print(jax.device_count(), jax.devices()[0].device_kind)"
    count, kind = natively(code(script)).stdout.strip().split(maxsplit=1)
    devices = "simulated GPUs, and CPU devices for native JAX" if IS_SIMULATED else kind
    table.title = f"byway {version('byway')} and jax {version('jax')} on {count} x {devices}"
    return int(count)


@pytest.fixture(scope="module", params=[ONE_WORKER, MANY_WORKERS])
def column(request):
    return request.param


@pytest.fixture(scope="module")
def on_cluster(column, count, tmp_path_factory):
    if column == MANY_WORKERS and count == 1:
        pytest.skip("there is one device")
    workers, devices = (1, count) if column == ONE_WORKER else (count, 1)
    cluster = [f"--workers={workers}", f"--devices-per-worker={devices}"]
    cluster.append(f"--platform={'cuda' if IS_SIMULATED else PLATFORM}")
    if IS_SIMULATED:
        simulation = simulated_gpus(tmp_path_factory.mktemp("driver"))
        cluster += [f"--worker-env={name}={value}" for name, value in simulation.items()]

    def on_cluster(args, flags=(), **variables):
        command = [BYWAY, "run", *cluster, *flags, "--", sys.executable, *args]
        return run(command, timeout=900, env=variables)

    return on_cluster


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    """Runs a script whose last argument is the file for its results."""

    def results_of(runner, script, **options):
        path = tmp_path_factory.mktemp("results") / "results.npz"
        runner(script(str(path)), **options)
        return dict(np.load(path))

    return results_of


@pytest.fixture(scope="module")
def native(results_of):
    return results_of(natively, lambda path: [SUITE, path])


@pytest.fixture(scope="module")
def ours(results_of, on_cluster):
    return results_of(on_cluster, lambda path: [SUITE, path])


@pytest.fixture(scope="module")
def undisturbed(results_of):
    return results_of(natively, lambda path: call("train_through_a_kill", None, path), **PRECISE)


@pytest.fixture
def fetch(request):
    """Gets a fixture within the test, whose cell then shows if that fails."""
    return request.getfixturevalue


def numbers(results, name):
    assert results[name].dtype == np.float64, str(results[name])
    return results[name]


def assert_close(own, expected, tolerance=1e-5):
    scale = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(own, expected, tolerance, scale, equal_nan=False)


def test_the_client_sees_the_real_devices(column, fetch):
    """the devices' kind and version"""
    expected = ["gpu", "NVIDIA H100 80GB HBM3", "9.0", "simulated cuda 13000"]
    if not IS_SIMULATED:
        expected = fetch("native")["device"].tolist()
    assert fetch("ours")["device"].tolist() == expected


@pytest.mark.parametrize("case", CASES)
def test_results_match_native_jax(column, case, fetch, record_property):
    """{name}"""
    if IS_SIMULATED and case in NEED_CUDA:
        pytest.skip("a simulated GPU lacks the kernels")
    record_property(NATIVE, "FAILED")
    expected = numbers(fetch("native"), case.__name__)
    record_property(NATIVE, "ok")
    # cuDNN adds up bfloat16 gradients in any order.
    tolerance = 2e-2 if case.__name__ == "cudnn_attention" else 1e-5
    assert_close(numbers(fetch("ours"), case.__name__), expected, tolerance)


@pytest.mark.parametrize("case", TIMINGS)
def test_work_runs_and_is_timed(column, case, fetch, record_property):
    """{name}"""
    theirs = 1e3 * numbers(fetch("native"), case.__name__)
    record_property(NATIVE, f"{theirs:.2f} ms")
    own = 1e3 * numbers(fetch("ours"), case.__name__)
    record_property("text", f"{own:.2f} ms ({own / theirs:.2f} x)")


def test_the_demo_has_the_losses_of_native_jax(column, fetch, tmp_path, record_property):
    """the demo's losses"""
    if fetch("count").bit_count() != 1:
        pytest.skip("the demo takes a power of two of devices")
    fetch("on_cluster")([*DEMO, tmp_path / "byway"], **PRECISE)
    natively([*DEMO, tmp_path / "native"], **PRECISE)
    record_property(NATIVE, "ok")
    own, theirs = (json.loads((tmp_path / name).read_text()) for name in ("byway", "native"))
    np.testing.assert_allclose(own, theirs, rtol=1e-3, equal_nan=False)


def test_state_that_fills_most_of_the_memory_is_saved(column, fetch, record_property):
    """a save with 60% of the memory in use"""
    on_cluster, limit = fetch("on_cluster"), 64 << 20
    if IS_GPU:
        script = "import jax; print(jax.devices()[0].memory_stats()['bytes_limit'])"
        limit = int(natively(code(script), **SMALL_POOL).stdout)
    script = call("save_beside_a_donating_step", int(0.6 * limit))
    record_property(NATIVE, "FAILED")
    assert natively(script, **SMALL_POOL).stdout == "4.0 2.0 2.0\n"
    record_property(NATIVE, "ok")
    assert on_cluster(script, **SMALL_POOL).stdout == "4.0 2.0 2.0\n"


def test_a_profile_has_the_workers_devices(column, fetch, tmp_path):
    """a profile"""
    script = f"""
        import jax, jax.numpy as jnp
        with jax.profiler.trace({str(tmp_path)!r}):
            (jnp.ones((512, 512)) @ jnp.ones((512, 512))).block_until_ready()
    """
    fetch("on_cluster")(code(script))
    plane = b"/device:GPU:0" if IS_GPU else b"/host:CPU"
    assert any(plane in trace.read_bytes() for trace in tmp_path.rglob("*worker*.xplane.pb"))


@pytest.mark.parametrize("recovery", ["off", "exact"])
@pytest.mark.parametrize("step", [1, 10])
@pytest.mark.parametrize("column", [MANY_WORKERS], indirect=True)
def test_training_gets_past_a_kill(column, step, recovery, fetch, results_of, record_property):
    """a kill in step {step}, recovery {recovery}"""
    results = results_of(
        fetch("on_cluster"),
        lambda path: call("train_through_a_kill", step - 1, path),
        flags=[f"--recovery={recovery}"],
        **PRECISE,
    )
    assert_close(results["value"], fetch("undisturbed")["value"])
    assert (len(results["errors"]) > 0) == (recovery == "off"), results["errors"]
    record_property("text", f"ok, done after {results['seconds']:.1f} s")


@pytest.mark.parametrize("column", [MANY_WORKERS], indirect=True)
def test_collectives_work_again_after_a_worker_is_killed_in_one(column, fetch):
    """a survivor keeps its arrays"""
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
                x = step(step(step(x))).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            assert "DATA_LOSS" in str(error), error
        while (first := byway.status()["workers"][0])["pid"] == victim or first["state"] != "up":
            time.sleep(0.1)
        print(step(ones()).mean(), kept + 1)
    """
    done = fetch("on_cluster")(code(script), flags=["--recovery=off"])
    assert done.stdout == "1.0 [2 3 4 5]\n"
