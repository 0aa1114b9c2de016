"""Saves, restores, loaders, reductions and profiles through a lost worker."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import profiles
import pytest
from byway import calibration, safetensors
from byway.collectives import all_reduce
from byway.data import WorkerIterator
from checkpoint_trees import restore, save
from harness import BYWAY, eventually, run
from losses import await_snapshot, kill, on, recovery, settle, workers
from stalled_storage import stalling_cluster

VALUES = np.arange(4096, dtype=np.float32).reshape(4, -1)


@pytest.fixture(scope="module")
def stalls(tmp_path_factory):
    with stalling_cluster(tmp_path_factory.mktemp("stalls")) as folder:
        yield folder


@pytest.fixture(autouse=True)
def whole(stalls):
    settle()


def interrupt(stall, has_come, victim, write):
    """Kills a worker while `write` is stalled at the point that `has_come` looks for."""
    stall.touch()
    with ThreadPoolExecutor() as pool:
        try:
            written = pool.submit(write)
            eventually(lambda: written.done() or has_come(), 60)
            assert not written.done()
            kill(victim)
        finally:
            stall.unlink()
        written.result()


@pytest.mark.parametrize(
    ("stall", "sign", "victim", "ocdbt"),
    [
        ("data", "d/*-1-0", 1, True),
        ("commit", "ocdbt.process_*/manifest.ocdbt", 0, True),
        ("commit", "ocdbt.process_*/manifest.ocdbt", 1, True),
        ("folder", ".zarray", 0, False),
    ],
)
def test_an_interrupted_save_is_made_again(stalls, tmp_path, stall, sign, victim, ocdbt):
    tree = {"x": jax.device_put(VALUES, on(0, 2)) + 1}
    path = tmp_path / "c"
    interrupt(
        stalls / stall, lambda: list(tmp_path.rglob(sign)), victim, lambda: save(path, tree, ocdbt)
    )
    assert np.array_equal(restore(path, tree)["x"], VALUES + 1)
    run([BYWAY, "checkpoint", "verify", path])
    attempts = {file.name.split("-")[0] for file in path.rglob("d/*-*")}
    assert len(attempts) == ocdbt and not list(path.rglob(".byway-*"))


def test_an_interrupted_save_of_safetensors_is_made_again_but_replaces_nothing(stalls, tmp_path):
    def write(value):
        safetensors.save(tmp_path, {"x": jax.device_put(value, on(0, 2))})

    interrupt(stalls / "folder", (tmp_path / "model.safetensors").exists, 0, lambda: write(VALUES))
    # The first attempt never starts, so the second cannot know that it would have been refused.
    os.kill(workers()[0]["pid"], signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        x = jax.device_put(VALUES + 1, jax.devices()[2])
        refused = pool.submit(safetensors.save, tmp_path, {"x": jax.device_put(x, on(0, 2))})
        eventually(lambda: workers()[0]["queued"] > 1)
        kill(0)
        with pytest.raises(jax.errors.JaxRuntimeError, match="already there"):
            refused.result()
    assert np.array_equal(safetensors.load(tmp_path)["x"], VALUES)


def test_a_finished_save_is_not_repeated_and_a_restore_outlives_its_files(tmp_path):
    tree = {"x": jax.device_put(VALUES, on(0, 2))}
    save(tmp_path / "c", tree)
    restored = restore(tmp_path / "c", tree)["x"]
    eventually(lambda: not any(worker["queued"] for worker in workers()))
    shutil.rmtree(tmp_path / "c")
    kill(1)
    assert np.array_equal(restored, VALUES) and not list(tmp_path.iterdir())


def test_a_worker_iterator_yields_each_batch_once():
    def numbers(index, count):
        for batch in range(8):
            yield np.array([2 * batch + index])

    total, batches = jnp.zeros(2, int, device=on(0, 2)), []
    for number, batch in enumerate(WorkerIterator(numbers, on(0, 2))):
        total += batch
        batches.append(batch)
        if number in (2, 5):
            kill(number % 2)
    assert np.concatenate(batches).tolist() == list(range(16)) and total.tolist() == [56, 64]


def test_a_reduction_is_replayed():
    groups = [jax.device_put(VALUES, device) for device in jax.devices()[::2]]
    earlier = jax.block_until_ready(all_reduce(groups, "sum"))
    kill(1)
    assert np.array_equal(all_reduce(earlier, "sum")[1], 4 * VALUES)


def test_a_snapshot_takes_no_memory_of_a_device():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    # Each shard is 40 MiB, and each device has 64.
    x = step(jax.jit(lambda: jnp.ones((2, 10 << 20)), out_shardings=on(0, 2))())
    await_snapshot()
    x = step(x).block_until_ready()
    kill(0)
    assert float(step(x).min()) == 4 and recovery()["protection"] == "worker"


def test_a_profile_shows_snapshots_and_the_recovery(tmp_path):
    with jax.profiler.trace(tmp_path):
        x = jax.device_put(VALUES, on(0, 2)) + 1
        await_snapshot()
        kill(1)
        x.block_until_ready()
        settle()

    def names(process):
        return {event.name for event in profiles.events(profiles.only_run(tmp_path), process)}

    assert "recovery" in names("byway_controller")
    assert {"snapshot", "mirror snapshot", "restore snapshot"} <= names("byway_worker_0")


def test_a_calibration_counts_each_batch_once():
    model = jax.jit(lambda x: calibration.observe(x, "x") + 1, donate_argnums=0)

    def calibrate(disturb):
        x = jax.device_put(VALUES, on(0, 2))
        with calibration.Calibration() as run:
            for batch in range(6):
                x = model(x).block_until_ready()
                disturb(batch, run)
        return run.statistics()

    def disturb(batch, run):
        # These counts are collected, and their programs still run again to make `x`.
        if batch == 1:
            run.statistics()
        elif batch in (2, 5):
            kill(batch % 2)

    disturbed = calibrate(disturb)
    assert disturbed == calibrate(lambda *_: None) and disturbed["x"].count == 6 * VALUES.size
    eventually(lambda: not any(worker["calibrations"] for worker in workers()))
