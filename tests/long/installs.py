"""byway as users get it, and clients that do not have it. `make test-packaging` runs these."""

import json
import os
import shutil
import subprocess
import sys

import doors
import pytest
from harness import ROOT, Up, background, byway_up, code, run

pytestmark = pytest.mark.timeout(1800)

OUTSIDE = {"PYTHONPATH": ""}


def environment(folder, *requirements):
    run([sys.executable, "-m", "venv", folder])
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet"]
    run([*pip, *requirements], timeout=1500, env=OUTSIDE)
    return folder / "bin"


def newest_wheel():
    return max((ROOT / "dist").glob("byway-*.whl"), key=lambda wheel: wheel.stat().st_mtime)


def demo_environment(folder, package):
    pins = ["--constraint", ROOT / "requirements/demo.txt"]
    return environment(folder, *pins, package, "flax", "optax", "tqdm")


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    return demo_environment(tmp_path_factory.mktemp("wheel"), newest_wheel())


@pytest.fixture
def from_git(tmp_path):
    return demo_environment(tmp_path / "env", f"git+{ROOT.resolve().as_uri()}")


def test_the_wheel_needs_no_more_than_glibc_2_28():
    assert "-cp312-abi3-manylinux_2_28_" in newest_wheel().name
    audit = run([sys.executable, "-m", "auditwheel", "show", "--json", newest_wheel()])
    report = json.loads(audit.stdout)
    assert report["overall_tag"].startswith("manylinux_2_")
    assert int(report["overall_tag"].split("_")[2]) <= 28
    assert report["external_libs"] == {}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_the_wheels_workers_turn_another_user_away_at_gloos_ports(from_wheel):
    command = [from_wheel / "byway", "up", "--port=0", "--workers=2"]
    with background(command, OUTSIDE, stderr=subprocess.DEVNULL) as process:
        up = Up(process)
        ports = [doors.gloo_of(worker) for worker in up.status()["workers"]]
        visit = doors.as_user(doors.NOBODY, "    print(*map(doors.gloo, sys.argv[1:]))", *ports)
        assert run(**visit).stdout == "out out\n"
        script = (
            "import jax; print(jax.pmap(lambda x: jax.lax.psum(x, 'd'), 'd')(jax.numpy.ones(2)))"
        )
        assert up.run(code(script)).stdout == "[2. 2.]\n"
        refusal = f"refused a connection from uid {doors.NOBODY}"
        assert refusal in run([from_wheel / "byway", "logs", up.target]).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_trains_outside_the_checkout(request, tmp_path, source):
    tools = request.getfixturevalue(f"from_{source}")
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
