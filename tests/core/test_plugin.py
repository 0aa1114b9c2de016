"""Workers whose engine is OpenXLA's CPU plugin, through the PJRT C API."""

import os
import signal
from pathlib import Path

import byway
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from byway import collectives
from harness import BYWAY, run
from jax._src import hardware_utils
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from plugins import CPU_PLUGIN

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture(scope="module")
def rows():
    """For each of two workers, a sharding of rows over its two devices."""
    with byway.start(workers=2, devices_per_worker=2, platform=CPU_PLUGIN, recovery="off"):
        groups = np.array(jax.devices()).reshape(2, 2)
        yield [NamedSharding(Mesh(group, "x"), P("x")) for group in groups]


def test_a_program_runs_through_the_plugin(rows):
    for worker in byway.status()["workers"]:
        assert "xla_cpu_pjrt.so" in Path(f"/proc/{worker['pid']}/maps").read_text()
    for sharding in rows:
        result = jax.jit(lambda x: x @ x.T - x.sum())(jax.device_put(VALUES, sharding))
        np.testing.assert_array_equal(result, VALUES @ VALUES.T - VALUES.sum())


@pytest.mark.parametrize("dtype", [bool, np.int8, ml_dtypes.bfloat16, ml_dtypes.int4, np.complex64])
def test_values_come_back_from_the_device(rows, dtype):
    value = (VALUES % 5).astype(dtype)
    on_device = jax.device_put(value, rows[0])
    np.testing.assert_array_equal(jax.jit(lambda x: x[:, ::-1])(on_device), value[:, ::-1])
    np.testing.assert_array_equal(jax.device_put(on_device, rows[1]), value)


def test_a_copy_keeps_its_value_when_the_original_is_donated(rows):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x, copies = jax.device_put(VALUES, rows[0]), []
    for _ in range(20):
        x = step(x)
        copies.append(jax.device_put(x, rows[1]))
    for count, copy in enumerate(copies, 1):
        np.testing.assert_array_equal(copy, VALUES + count)


def test_a_column_major_array_keeps_its_value(rows):
    columns = Format(Layout((1, 0)), NamedSharding(Mesh(jax.devices()[:1], "x"), P()))
    double = jax.jit(lambda x: x * 2, in_shardings=columns, out_shardings=columns)
    np.testing.assert_array_equal(double(double(VALUES)), VALUES * 4)


def test_workers_reduce_without_the_plugins_help(rows):
    parts = [jax.jit(jnp.negative)(jax.device_put(VALUES, sharding)) for sharding in rows]
    for total in collectives.all_reduce(parts, "sum"):
        np.testing.assert_array_equal(total, -2 * VALUES)


def test_a_program_across_workers_that_the_plugin_cannot_join_says_so(rows):
    everywhere = NamedSharding(Mesh(np.array(jax.devices()), "x"), P("x"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="one program on several workers"):
        jax.device_put(VALUES, everywhere).sum()


def test_a_survivor_keeps_its_client_through_an_epoch(rows, capfd):
    kept = jax.device_put(VALUES, rows[0]) + 1
    kept.block_until_ready()
    doomed = jax.device_put(VALUES, rows[1]).block_until_ready()
    os.kill(byway.status()["workers"][1]["pid"], signal.SIGKILL)
    with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_LOSS"):
        np.asarray(doomed)
    assert kept.sum() == (VALUES + 1).sum()
    assert "has not aborted" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--platform=./abacus.so"], "abacus.so: there is no such file"),
        ([f"--platform={__file__}"], "does not load as a PJRT plugin"),
        pytest.param(
            ["--platform=cuda"],
            "needs an NVIDIA GPU, and this machine has none",
            marks=pytest.mark.skipif(hardware_utils.has_visible_nvidia_gpu(), reason="it has one"),
        ),
    ],
)
def test_a_platform_that_is_not_there_is_refused(flags, message):
    done = run([BYWAY, "worker", "--join=127.0.0.1:1", *flags], check=False)
    assert done.returncode == 1
    assert message in done.stderr and "Traceback" not in done.stderr
