"""byway as users get it, and clients that do not have it. `make test-packaging` runs these."""

import json
import shutil
import sys

import pytest
from harness import ROOT, byway_up, code, run

pytestmark = pytest.mark.timeout(1800)

OUTSIDE = {"PYTHONPATH": ""}


def environment(folder, *requirements):
    run([sys.executable, "-m", "venv", folder])
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet"]
    run([*pip, *requirements], timeout=1500, env=OUTSIDE)
    return folder / "bin"


def newest_wheel():
    return max((ROOT / "dist").glob("byway-*.whl"), key=lambda wheel: wheel.stat().st_mtime)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_trains_outside_the_checkout(tmp_path, source):
    package = newest_wheel() if source == "wheel" else f"git+{ROOT.resolve().as_uri()}"
    pins = ["--constraint", ROOT / "requirements/demo.txt"]
    tools = environment(tmp_path / "env", *pins, package, "flax", "optax", "tqdm")
    shutil.copy(ROOT / "examples/train_lm.py", tmp_path / "train.py")
    cluster = [tools / "byway", "run", "--workers", "2", "--devices-per-worker", "2", "--"]
    script = [tools / "python", "train.py", "--steps=20", "--losses=losses.json"]
    run([*cluster, *script], timeout=600, cwd=tmp_path, env=OUTSIDE)
    losses = json.loads((tmp_path / "losses.json").read_text())
    assert len(losses) == 20 and losses[-1] < losses[0]


def test_an_old_client_with_pathwaysutils_and_without_byway_runs_a_sharded_program(tmp_path):
    tools = environment(tmp_path / "env", "--requirement", ROOT / "requirements/old-client.txt")
    script = """
        import importlib.util, jax, jax.numpy as jnp, numpy as np, pathwaysutils
        assert importlib.util.find_spec("byway") is None
        pathwaysutils.initialize()
        mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
        value = np.arange(16, dtype=np.float32).reshape(4, 4)
        x = jax.device_put(value, jax.NamedSharding(mesh, jax.P("a", "b")))
        product = jax.jit(lambda x: x @ x.T, donate_argnums=0)(x)
        print(jax.__version__, jax.device_count(), np.array_equal(product, value @ value.T))
    """
    with byway_up() as up:
        variables = OUTSIDE | {
            "JAX_PLATFORMS": "proxy",
            "JAX_BACKEND_TARGET": up.target,
            "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true",
        }
        done = run([tools / "python", *code(script)], env=variables, cwd=tmp_path)
    assert done.stdout == "0.10.2 4 True\n"
