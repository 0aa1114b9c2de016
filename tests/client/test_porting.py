"""What a script brings along: multi-controller calls, flags, settings and child processes."""

import os
import re
import signal
import socket
import sys
import textwrap
import warnings

import byway
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    BYWAY,
    ROOT,
    background,
    bytes_in_use,
    eventually,
    is_gone,
    run,
)
from jax.experimental.colocated_python import colocated_python

WORKER_ENV = {"GLOO_LOG_LEVEL": "WARN", "XLA_FLAGS": "--xla_backend_optimization_level=1"}


@pytest.fixture(scope="module")
def cluster():
    with byway.start(workers=2, devices_per_worker=2, worker_env=WORKER_ENV) as started:
        yield started


def connected(cluster, *command):
    return [BYWAY, "run", "--connect", cluster.address, "--", *command]


def test_a_multi_controller_script_gives_the_same_losses(cluster):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    script = [sys.executable, ROOT / "examples/multi_controller.py", coordinator]
    with background([*script, "--process=1"]) as second:
        native = run(script).stdout
        assert second.wait() == 0
    done = run(connected(cluster, *script))
    theirs, ours = (re.findall(r"loss (\S+)", text) for text in (native, done.stdout))
    assert len(ours) == 20 and float(ours[-1]) < float(ours[0]) / 2
    np.testing.assert_allclose(np.double(ours), np.double(theirs), rtol=1e-5)
    assert "1280 examples" in native and "1280 examples" in done.stdout
    (notice,) = done.stderr.splitlines()
    assert "jax.distributed.initialize() does nothing" in notice
    assert "process_count() is now 1" in notice and "global batch" in notice


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        ("GLOO_LOG_LEVEL", "INFO", "GLOO_LOG_LEVEL=INFO"),
        ("XLA_FLAGS", "--xla_cpu_collective_timeout_seconds=9", "--xla_cpu_collective_timeout"),
        ("XLA_FLAGS", "--xla_force_host_platform_device_count=8", "--xla_force_host_platform"),
        ("XLA_FLAGS", "--xla_no_such_flag=1", "--xla_no_such_flag"),
    ],
)
def test_a_variable_that_comes_too_late_is_named_once(cluster, monkeypatch, name, value, named):
    monkeypatch.setenv(name, value)
    with pytest.warns(RuntimeWarning, match=f"{named}.*--worker-env") as caught:
        assert [jax.jit(lambda n=n: n * 1.5)() for n in (1, 2)] == [1.5, 3]
    assert len(caught) == 1


def test_variables_of_other_platforms_give_no_warning(cluster, monkeypatch):
    for name in ("LIBTPU_INIT_ARGS", "NCCL_DEBUG", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.setenv(name, "1")
    flags = "--xla_gpu_cuda_data_dir=/cuda --xla_force_host_platform_device_count=4"
    monkeypatch.setenv("XLA_FLAGS", flags)
    with warnings.catch_warnings(action="error"):
        assert jax.jit(lambda: 2.5)() == 2.5


def test_late_flags_take_effect_and_dumps_appear_here(cluster, monkeypatch, tmp_path):
    def dump(folder, flags=""):
        monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path / folder} {flags}")
        compiled = jax.jit(lambda x: jnp.sin(x) * x).lower(np.ones(3, np.float32)).compile()
        (text,) = (tmp_path / folder).glob("*jit__lambda*after_optimizations.txt")
        is_fused = "fused_computation" in compiled.as_text()
        assert ("fused_computation" in text.read_text()) == is_fused
        return is_fused, {path.suffix for path in text.parent.iterdir()}

    monkeypatch.setenv("GLOO_LOG_LEVEL", "WARN")
    with warnings.catch_warnings(action="error"):
        is_fused, kinds = dump("first")
        assert is_fused and ".pb" not in kinds
        assert ".pb" in dump("cached", "--xla_dump_hlo_as_proto --xla_dump_hlo_as_text")[1]
        assert not dump("late", "--xla_cpu_enable_fast_math --xla_disable_hlo_passes=fusion")[0]
    (options,) = (tmp_path / "first").glob("*.debug_options")
    assert "xla_backend_optimization_level: 1" in options.read_text()


def test_the_clients_settings_follow_each_call_into_colocated_python(cluster):
    @colocated_python
    def settings(x):
        is_highest = jax.config.jax_default_matmul_precision == "highest"
        return jax.device_put(np.int32([jnp.zeros(()).dtype.itemsize, is_highest]), x.sharding)

    x = jax.device_put(np.int32([0, 0]), jax.devices()[3])
    assert settings(x).tolist() == settings(x).tolist() == [4, 0]
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        assert settings(x).tolist() == [8, 1]
    assert settings(x).tolist() == [4, 0]


CHILDREN = """
    import multiprocessing, os, subprocess, sys, time
    import jax, jax.numpy as jnp, numpy as np

    def devices(_=None):
        return jax.device_count(), int(jnp.arange(4).sum())

    def in_child(method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(devices)

    def in_loader():
        import absl.flags, grain
        absl.flags.FLAGS.mark_as_parsed()
        dataset = grain.MapDataset.range(1).map(devices).to_iter_dataset()
        return list(dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=1)))

    if __name__ == "__main__":
        print(in_child("spawn"), in_loader())
        early = multiprocessing.get_context("spawn").Pool(1)
        x = jnp.arange(1 << 18) + 1
        print(devices(), in_child("fork"), early.apply(devices))
        early.terminate()
        if os.fork() == 0:
            refused, many = 0, [x] * 9
            for use, what in (np.asarray, x), (jax.device_get, many), (jax.block_until_ready, many):
                try:
                    use(what)
                except RuntimeError as error:
                    refused += "forked process" in str(error)
            del x, many, what
            sys.exit(refused != 3)
        print(os.wait()[1], int(x[-1]), flush=True)
        subprocess.run([sys.executable, "-c", "import jax; print(jax.device_count())"], check=True)
        if (child := os.fork()) != 0:
            print(os.getpid(), child, flush=True)
        time.sleep(600)
"""


def test_children_get_the_local_cpu_and_neither_disturb_the_session_nor_keep_it(cluster, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(CHILDREN))
    (tmp_path / "train.sh").write_text(f"export PYTHONPATH=.\n{sys.executable} -u train.py\ntrue")
    before = cluster.status()
    with background(connected(cluster, "bash", "train.sh"), cwd=tmp_path) as launcher:
        *lines, last = (launcher.stdout.readline() for _ in range(5))
        script, child = map(int, last.split())
        try:
            assert lines == ["(4, 6) [(1, 6)]\n", "(4, 6) (1, 6) (1, 6)\n", "0 262144\n", "1\n"]
            assert bytes_in_use(cluster.status()) >= 1 << 20
            os.kill(script, signal.SIGKILL)
            eventually(lambda: len(cluster.status()["clients"]) == len(before["clients"]))
            eventually(lambda: bytes_in_use(cluster.status()) < 1 << 20)
            assert not is_gone(child)
        finally:
            for pid in (script, child):
                if not is_gone(pid):
                    os.kill(pid, signal.SIGKILL)
