"""byway's side of `--platform cuda`, on the CPU devices of `simulated_gpu`.

`make test-gpu` is the test of real ones.
"""

import os
import signal
import sys

import byway
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest
from byway import calibration
from byway.data import WorkerIterator
from harness import BYWAY, eventually, is_gone, run
from jax.experimental import colocated_python
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from plugins import Events, simulated_gpus

VALUES = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    return simulated_gpus(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def rows(variables):
    with byway.start(workers=2, platform="cuda", worker_env=variables, recovery="off"):
        yield NamedSharding(Mesh(np.array(jax.devices()), "x"), P("x"))


def test_the_client_sees_the_workers_gpus(rows):
    assert [worker["device_ids"] for worker in byway.status()["workers"]] == [[0, 1], [2, 3]]
    assert jax.devices("gpu") == jax.devices("cuda") == jax.devices()
    device = jax.devices()[3]
    assert (jax.default_backend(), device.platform, str(device)) == ("gpu", "gpu", "cuda:3")
    assert device.device_kind == "NVIDIA H100 80GB HBM3"
    assert (device.compute_capability, device.core_count) == ("9.0", 132)
    assert device.client.platform_version == "simulated cuda 13000"
    assert device.memory_stats()["bytes_limit"] == 64 << 20


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5"),
        ("NCCL_DEBUG", "INFO"),
        ("XLA_FLAGS", "--xla_gpu_cuda_data_dir=/cuda"),
    ],
)
def test_a_variable_for_gpus_that_comes_too_late_is_named_once(rows, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.warns(RuntimeWarning, match=f"{value}.*--worker-env") as caught:
        assert [jax.jit(lambda n=n: n * 1.5)() for n in (1, 2)] == [1.5, 3]
    assert len(caught) == 1


@pytest.mark.parametrize(("asked", "count"), [("cuda", 4), ("gpu,cpu", 4), ("", 4), ("cpu", 1)])
def test_a_script_that_names_another_platform_is_told_that_it_leaves(rows, asked, count):
    script = f"import jax; jax.config.update('jax_platforms', '{asked}'); print(jax.device_count())"
    address = jax.config.read("jax_backend_target")
    done = run([BYWAY, "run", "--connect", address, "--", sys.executable, "-c", script])
    assert int(done.stdout) == count
    assert ("does not use the cluster" in done.stderr) == (count == 1)
    assert jax.devices("cpu") == [byway.local_cpu()]


def test_loaders_on_the_workers_feed_the_gpus(rows):
    (batch,) = WorkerIterator(lambda index, count: [np.float32([index, count])], rows)
    assert (batch.sharding, (batch + 1).tolist()) == (rows, [1, 3, 2, 3])


def test_programs_are_lowered_for_cuda(rows):
    assert "cusolver" in jax.jit(jnp.linalg.qr).lower(VALUES).as_text()
    printing = jax.jit(lambda x: jax.debug.print("{}", x))
    assert "python_gpu_callback" in printing.lower(VALUES).as_text()
    assert jax.export.export(jax.jit(jnp.sin))(VALUES).platforms == ("cuda",)


def test_the_budget_is_the_devices_memory_and_leaves_out_what_is_offloaded(rows):
    part = np.zeros(48 << 20, np.uint8)
    device = NamedSharding(Mesh(jax.devices()[:1], "x"), P())
    host = device.with_memory_kind("pinned_host")
    places = host, device, jax.devices()[1]
    held = [jax.device_put(part, place).block_until_ready() for place in places]
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED.*--memory-per-worker"):
        jax.device_put(part, device).block_until_ready()
    del held


def test_an_upload_that_its_own_device_has_no_room_for_fails_at_once(rows):
    eventually(lambda: not any(w["bytes_in_use"] >> 20 for w in byway.status()["workers"]))
    part = np.zeros(40 << 20, np.uint8)
    held = jax.device_put(part, jax.devices()[0]).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED.*trying to allocate"):
        jax.device_put(part, jax.devices()[0]).block_until_ready()
    del held


def test_xla_waits_for_a_late_peer_and_can_abort_its_collectives(rows, variables):
    assert jax.device_put(VALUES, rows).max() == 31
    events = Events(variables, since_start=True)
    for start in events["start"]:
        assert "--xla_gpu_nccl_blocking_communicators=false" in start["flags"]
        assert "--xla_gpu_first_collective_call_terminate_timeout_seconds=604800" in start["flags"]
    limit = "xla_gpu_executable_terminate_timeout_seconds"
    assert {program["overrides"][limit] for program in events["compile"]} == {604800}


def test_a_checkpoint_has_the_values_from_before_a_donation(rows, tmp_path):
    step = jax.jit(lambda x: x + x.sum(), donate_argnums=0)
    x = step(jax.device_put(VALUES, rows))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"x": x})
        x = step(x)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", {"x": x})["x"]
    np.testing.assert_array_equal(restored, VALUES + VALUES.sum())
    np.testing.assert_array_equal(step(restored), x)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_calibration_counts_copies_on_the_host(rows, dtype):
    model = jax.jit(lambda x: calibration.observe(x - 3, "x"))
    with calibration.Calibration() as counting:
        x = jax.device_put(VALUES.astype(dtype), rows)
        assert "byway_calibration_staged_count" in model.lower(x).as_text()
        model(x), model(x + 2)
    assert counting.statistics().range("x", "min_max") == (-3, 30)
    assert counting.statistics().range("x", "average_min_max") == (-2, 29)


def test_colocated_python_runs_on_the_workers(rows):
    @colocated_python.colocated_python
    def where(x):
        import os

        shards = [jax.device_put(np.array([os.getpid()]), s.device) for s in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)

    on_hosts = NamedSharding(colocated_python.colocated_cpu_devices(rows.mesh), P("x"))
    names = np.array(["a", "b", "c", "d"], np.dtypes.StringDType())
    pids = jax.device_put(where(jax.device_put(names, on_hosts)), rows) + 0
    workers = byway.status()["workers"]
    assert pids.tolist() == [worker["pid"] for worker in workers for _ in range(2)]


def test_a_replacement_for_the_first_worker_learns_the_devices(rows):
    survivors = NamedSharding(Mesh(np.array(jax.devices()[2:]), "x"), P("x"))
    kept = (jax.device_put(VALUES, survivors) * 2).block_until_ready()
    pid = byway.status()["workers"][0]["pid"]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: (now := byway.status()["workers"][0])["pid"] != pid and now["state"] == "up")
    assert jax.device_put(kept, rows).sum() == 2 * VALUES.sum()


def test_a_worker_whose_aborted_program_does_not_end_is_replaced(rows):
    mixed = NamedSharding(Mesh(np.array(jax.devices())[[1, 2]], "x"), P("x"))
    spin = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: jnp.sin(x), x).sum())
    x = jax.device_put(VALUES, mixed)
    spin(x, 1).block_until_ready()
    first, second = (psutil.Process(worker["pid"]) for worker in byway.status()["workers"])
    idle = second.cpu_times().user
    endless = spin(x, 2**31 - 1)
    eventually(lambda: second.cpu_times().user > idle + 0.3)
    first.kill()
    with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_LOSS"):
        endless.block_until_ready()
    eventually(lambda: is_gone(second.pid))


def test_more_gpus_than_there_are_is_refused(variables):
    flags = ["--join=127.0.0.1:1", "--platform=cuda", "--share=0/2", "--devices=3"]
    done = run([BYWAY, "worker", *flags], env=variables, check=False)
    assert done.returncode == 1
    assert "2 x 3 GPUs are needed on this machine, and CUDA sees 4" in done.stderr
