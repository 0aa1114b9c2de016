"""Saves that meet lost workers, full disks, missing rights and folders that are not shared."""

import contextlib
import datetime
import json
import os
import shutil
import signal
import socket
import threading
import time

import byway
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from harness import BYWAY, ROOT, background, byway_command, byway_run, code, eventually, run
from jax.errors import JaxRuntimeError
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from pathwaysutils.persistence import helper

MOMENTS = 20


def rows():
    return NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x"))


@pytest.mark.parametrize("recovery", ["off", "exact"])
def test_the_latest_step_restores_whenever_a_worker_is_killed(tmp_path, recovery):
    def is_whole():
        return all(worker["state"] == "up" for worker in cluster.status()["workers"])

    def state(step):
        tree = {name: jnp.full((1024, 2048), step, device=rows()) for name in "abcdefgh"}
        return jax.block_until_ready(tree)

    def save(step, tree):
        with ocp.CheckpointManager(
            tmp_path, options=ocp.CheckpointManagerOptions(max_to_keep=2)
        ) as manager:
            manager.save(step, args=ocp.args.StandardSave(tree))

    with byway.start(workers=2, recovery=recovery) as cluster:
        save(0, state(0))
        tree, start = state(1), time.monotonic()
        save(1, tree)
        duration, failures = time.monotonic() - start, 0
        for moment in range(MOMENTS):
            step, victim = moment + 2, cluster.status()["workers"][moment % 2]
            tree = state(step)
            kill = threading.Timer(
                duration * moment / MOMENTS, os.kill, (victim["pid"], signal.SIGKILL)
            )
            kill.start()
            try:
                save(step, tree)
                committed = True
            except JaxRuntimeError as error:
                assert f"worker {victim['id']}" in str(error) and str(tmp_path) in str(error)
                committed, failures = False, failures + 1
            kill.join()
            eventually(
                lambda old=victim: (
                    cluster.status()["workers"][old["id"]]["pid"] != old["pid"] and is_whole()
                )
            )
            with ocp.CheckpointManager(tmp_path) as manager:
                latest = manager.latest_step()
                assert (latest == step) == committed
                restored = manager.restore(latest, args=ocp.args.StandardRestore(state(-1)))
            assert all((np.asarray(array) == latest).all() for array in restored.values())
    print(f"{failures} of {MOMENTS} saves were cut short")
    assert (failures > 0) == (recovery == "off")


def test_a_full_disk_fails_the_save_and_spares_earlier_steps(tmp_path):
    script = f"""
        import jax, orbax.checkpoint as ocp, pytest
        with ocp.CheckpointManager("{tmp_path}") as manager:
            manager.save(0, args=ocp.args.StandardSave({{"x": jax.numpy.arange(9)}}))
            with pytest.raises(Exception, match="worker 0: cannot write {tmp_path}/1.*No space"):
                manager.save(1, args=ocp.args.StandardSave({{"x": jax.numpy.arange(1 << 22)}}))
                manager.wait_until_finished()
        with ocp.CheckpointManager("{tmp_path}") as manager:
            restored = manager.restore(0, args=ocp.args.StandardRestore())
            print(manager.all_steps(), restored["x"].sum())
    """
    mount = f'mount -t tmpfs -o size=8m tmpfs {tmp_path} && exec "$@"'
    command = byway_command(code(script), workers=1, devices=1)
    assert run(["unshare", "-rm", "sh", "-c", mount, "sh", *command]).stdout == "[0] 36\n"


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """Two workers without root's rights, each in a working folder of its own."""
    homes = [tmp_path_factory.mktemp("worker") for _ in range(2)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        controller = stack.enter_context(
            background([BYWAY, "controller", "--workers=2", "--listen", address])
        )
        for slot, home in enumerate(homes):
            worker = ["unshare", "--user", BYWAY, "worker", "--join", address, f"--slot={slot}"]
            stack.enter_context(background(worker, cwd=home))
        assert controller.stdout.readline().startswith("ready")
        with byway.connect(address):
            yield homes


def write(location):
    x = jax.device_put(np.arange(8), rows())
    helper.write_arrays(location, ["x"], [x], datetime.timedelta(minutes=1)).result()


def test_a_folder_that_is_not_shared_is_reported_as_that(apart):
    (apart[0] / "c").mkdir()
    with pytest.raises(JaxRuntimeError, match="worker 1: this worker sees no folder c: .* share"):
        write("c")
    (apart[1] / "c").mkdir()
    with pytest.raises(JaxRuntimeError, match="worker 0: .* as worker 1 wrote it: .* share"):
        write("c")
    eventually(lambda: not any(any((home / "c").iterdir()) for home in apart))


def test_a_missing_permission_names_the_worker_and_the_path(apart):
    (apart[0] / "locked").mkdir()
    (apart[1] / "locked").mkdir(mode=0o555)
    with pytest.raises(JaxRuntimeError, match="worker 1: cannot create locked/.*Permission denied"):
        write("locked")


def test_the_demo_resumes_with_the_same_losses_on_other_devices(tmp_path):
    def losses(**cluster):
        demo = [
            ROOT / "examples/train_lm.py",
            "--steps=7",
            "--save-every=4",
            "--checkpoint=run",
            "--losses=losses",
        ]
        byway_run(demo, cwd=tmp_path, **cluster)
        return json.loads((tmp_path / "losses").read_text())

    whole = losses(workers=1, devices=1)
    shutil.rmtree(tmp_path / "run/7")
    np.testing.assert_allclose(losses(workers=2, devices=1), whole[4:], rtol=1e-3, strict=True)
