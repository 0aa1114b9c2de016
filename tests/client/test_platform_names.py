"""A platform's name leads to the cluster's devices, and `byway.local_cpu` to the script's own."""

import sys

import byway
import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from harness import BYWAY, code, run
from jax import devices, local_devices

pytestmark = pytest.mark.usefixtures("cluster")


def test_cpu_names_the_cluster():
    every = jax.devices()
    assert len(every) == jax.device_count("cpu") == 4 and jax.default_backend() == "cpu"
    assert devices("cpu") == local_devices(backend="cpu") == every
    assert jax.extend.backend.get_backend("cpu").devices() == every
    with jax.default_device("cpu"):
        assert jnp.ones(2).devices() == {every[0]}
    assert jnp.from_dlpack(np.ones(2)).devices() == {every[0]}


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_callbacks_compute_on_the_local_cpu(wrap):
    seen, taken_earlier = [], devices("cpu")[0]

    def note(x):
        placed = jax.device_put(np.ones(2), devices("cpu")[0])
        seen.extend([x.devices(), jnp.ones(2).devices(), placed.devices()])
        with jax.default_device("cpu"):
            seen.extend([jnp.ones(2).devices(), jax.device_put(x, taken_earlier).devices()])

    wrap(lambda x: jax.debug.callback(note, x))(jnp.ones(2))
    jax.effects_barrier()
    assert seen == [{byway.local_cpu()}] * 5 and byway.local_cpu() not in jax.devices()
    with jax.default_device("cpu"):
        assert jnp.ones(2).devices() == {taken_earlier}


@pytest.mark.parametrize(
    "choice",
    [
        "import os; os.environ['JAX_PLATFORMS'] = 'cpu'; import jax",
        "import jax; jax.config.update('jax_platforms', 'cpu')",
        "import jax; jax.config.update('jax_platform_name', 'cpu')",
        (
            "import jax, jax.extend; jax.devices(); jax.extend.backend.clear_backends(); "
            "jax.config.update('jax_platforms', 'cpu')"
        ),
    ],
)
def test_a_script_that_asks_for_cpus_gets_the_cluster(cluster, choice):
    script = code(f"{choice}; print(jax.device_count(), jax.numpy.arange(3).sum())")
    done = run([BYWAY, "run", "--connect", cluster.address, "--", sys.executable, *script])
    assert (done.stdout, done.stderr) == ("4 3\n", "")


def test_a_child_that_keeps_off_the_cluster_says_so(cluster):
    script = """
        import subprocess, sys, jax
        jax.devices()
        subprocess.run([sys.executable, "-c", "import jax; print(jax.device_count())"])
    """
    done = run([BYWAY, "run", "--connect", cluster.address, "--", sys.executable, *code(script)])
    assert done.stdout == "1\n" and "gets its own CPU and not the cluster" in done.stderr
