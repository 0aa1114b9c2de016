"""Device ids and slices, for workers that join from hosts with names of their own."""

import contextlib
import json
import os
import subprocess
import sys

import byway
import pytest
from harness import BYWAY, background, code, eventually, run
from plugins import simulated_gpus

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="a host name of its own takes root")

# XLA numbers the hosts in the order of their first workers, and gives each a slice.
SLICE_OF_HOST = """
import socket
def initialize():
    import jax
    jax.Device.slice_index = ["node2", "node10"].index(socket.gethostname())
"""

MESHES = """
    import json, jax, numpy as np
    from jax.experimental import mesh_utils
    def ids(make, *args, **options):
        try:
            mesh = make(*args, **options)
        except ValueError as error:
            return str(error)
        return np.vectorize(lambda device: device.id)(getattr(mesh, "devices", mesh)).tolist()
    print(json.dumps([
        ids(mesh_utils.create_hybrid_device_mesh, (1, 2), (2, 1)),
        ids(jax.make_mesh, (2,), ("tensor",), devices=jax.devices()[2:]),
        ids(jax.make_mesh, (2, 2), ("data", "tensor")),
    ]))
"""


class Site:
    def __init__(self, stack, *flags):
        self._stack = stack
        command = [BYWAY, "controller", "--listen=127.0.0.1:0", *flags]
        self.controller = stack.enter_context(background(command, stderr=subprocess.PIPE))
        self.address = self.controller.stderr.readline().split()[3]

    def join(self, host, *flags, env=None):
        """Returns once the worker has a slot."""
        named = "unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host
        command = [*named, BYWAY, "worker", f"--join={self.address}", *flags]
        worker = self._stack.enter_context(background(command, env))
        eventually(lambda: worker.pid in self.workers("pid"), 120)
        return worker

    def workers(self, field):
        return [worker[field] for worker in byway.status(self.address)["workers"]]

    def wait_for(self, *states):
        eventually(lambda: self.workers("state") == list(states), 120)

    def run(self, script):
        return run(
            [BYWAY, "run", f"--connect={self.address}", sys.executable, *code(script)]
        ).stdout


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def test_a_hosts_devices_are_consecutive_and_its_workers_are_known_by_their_new_ids(stack):
    site = Site(stack, "--workers=3")
    first, second, third = (
        site.join(host, f"--devices={devices}")
        for host, devices in [("node10", 1), ("node2", 2), ("node10", 1)]
    )
    site.wait_for("up", "up", "up")
    assert site.workers("pid") == [second.pid, first.pid, third.pid]
    assert site.workers("device_ids") == [[0, 1], [2], [3]]
    assert site.workers("incarnation") == [1, 1, 1]
    script = """
        import jax, numpy as np
        mesh = jax.make_mesh((2, 2), ("data", "tensor"))
        rows = jax.NamedSharding(mesh, jax.P(("data", "tensor")))
        print(mesh.device_ids.tolist(), jax.device_put(np.arange(4), rows).sum())
    """
    assert site.run(script) == "[[0, 1], [2, 3]] 6\n"
    first.kill()
    site.wait_for("up", "lost", "up")
    site.join("node10")
    site.wait_for("up", "up", "up")
    assert site.run(script) == "[[0, 1], [2, 3]] 6\n"


@pytest.mark.parametrize("flags", [[], ["--slices=1"]])
def test_each_host_of_gpus_is_a_slice_unless_slices_are_given(stack, tmp_path, flags):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/slice_of_host.py").write_text(SLICE_OF_HOST)
    env = simulated_gpus(tmp_path)
    env["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    site = Site(stack, "--workers=2", *flags)
    for host in "node10", "node2":
        site.join(host, "--platform=cuda", "--devices=2", env=env)
    hybrid, of_one_host, of_all = json.loads(site.run(MESHES))
    assert site.workers("host") == ["node2", "node10"] and of_one_host == [2, 3]
    if flags:
        assert site.workers("slice") == [0, 0] and of_all == [[0, 1], [2, 3]]
    else:
        assert site.workers("slice") == [0, 1] and hybrid == [[0, 1], [2, 3]]
        assert "does not support multi-slice topologies" in of_all


def test_workers_that_share_a_hosts_gpus_get_their_slots_back_in_any_order(stack, tmp_path):
    site, env = Site(stack, "--workers=2"), simulated_gpus(tmp_path)

    def join(part):
        return site.join("node", "--platform=cuda", f"--share={part}/2", env=env)

    for order in (0, 1), (1, 0):
        workers = {part: join(part) for part in order}
        site.wait_for("up", "up")
        assert site.workers("pid") == [workers[0].pid, workers[1].pid]
        for worker in workers.values():
            worker.kill()
        site.wait_for("lost", "lost")
