"""Other builds of XLA than the one in .venv, none of which needs a GPU. `make test-platforms`."""

import json
import sys

import numpy as np
import pytest
from harness import BYWAY, ROOT, byway_run, code, native_run, run
from jax._src import hardware_utils
from plugins import CPU_PLUGIN, simulated_gpus

pytestmark = pytest.mark.timeout(900)

OLD_JAXLIB, CUDA_CLIENT = ROOT / ".venv/jax-0.11.2", ROOT / ".venv/cuda-client"
OLD_WORKERS = f"--worker-env=PYTHONPATH={OLD_JAXLIB}"
DEMO = [ROOT / "examples/train_lm.py", "--steps=40", "--losses"]


@pytest.mark.parametrize("client", [{}, {"PYTHONPATH": str(OLD_JAXLIB)}], ids=["new", "old"])
def test_the_demo_has_the_native_losses_with_workers_on_the_old_jaxlib(client, tmp_path):
    script = """
        import pathlib, runpy, sys
        import byway, jax
        jax.devices()
        for worker in byway.status()["workers"]:
            assert "jax-0.11.2" in pathlib.Path(f"/proc/{worker['pid']}/maps").read_text()
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
    """
    byway_run([*code(script), *DEMO, tmp_path / "byway"], flags=[OLD_WORKERS], env=client)
    native_run([*DEMO, tmp_path / "native"], env=client)
    own, theirs = (json.loads((tmp_path / name).read_text()) for name in ("byway", "native"))
    np.testing.assert_allclose(own, theirs, rtol=1e-3, equal_nan=False)


@pytest.mark.parametrize("platform", ["cpu", CPU_PLUGIN], ids=["cpu", "plugin"])
def test_workers_on_the_old_jaxlib_call_back_and_outlive_a_loss(platform):
    script = """
        import os, sys
        import byway, jax, numpy as np
        pair = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), "x"), jax.P("x"))
        kept = (jax.device_put(np.arange(4), pair) + 1).block_until_ready()
        doomed = jax.device_put(kept, jax.devices()[2]).block_until_ready()
        if sys.argv[1] == "cpu":
            assert jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(doomed)[0] == -1
        os.kill(byway.status()["workers"][1]["pid"], 9)
        try:
            np.asarray(doomed)
        except jax.errors.JaxRuntimeError:
            print(kept.sum())
    """
    done = byway_run(
        [*code(script), platform], flags=[OLD_WORKERS, f"--platform={platform}", "--recovery=off"]
    )
    assert done.stdout == "10\n" and "has not aborted" not in done.stderr


def test_a_client_without_a_gpu_lowers_cudnn_attention_and_pallas(tmp_path):
    script = """
        import jax.numpy as jnp
        from gpu_cases import attend, on_each_device, rows, softmax
        print(on_each_device(attend).lower(rows(2, 128, 4, 64, dtype=jnp.bfloat16)).as_text())
        print(on_each_device(softmax).lower(rows(16, 64)).as_text())
    """
    flags = [f"--worker-env={name}={value}" for name, value in simulated_gpus(tmp_path).items()]
    client = {"PYTHONPATH": f"{CUDA_CLIENT}:{ROOT / 'tests/support'}"}
    done = byway_run(code(script), flags=["--platform=cuda", *flags], env=client)
    assert "__cudnn$fmha" in done.stdout and "triton" in done.stdout


@pytest.mark.skipif(hardware_utils.has_visible_nvidia_gpu(), reason="this machine has a GPU")
@pytest.mark.parametrize("skip_check", ["", "1"])
def test_the_cuda_plugin_without_a_gpu_never_falls_back(skip_check):
    variables = {"PYTHONPATH": str(CUDA_CLIENT), "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": skip_check}
    script = code("import jax; print(jax.devices())")
    command = [BYWAY, "run", "--platform=cuda", "--", sys.executable, *script]
    done = run(command, env=variables, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "needs an NVIDIA GPU, and this machine has none" in done.stderr
