"""`byway controller` and `byway worker`, started by hand."""

import contextlib
import os
import platform
import re
import signal
import socket
import subprocess
import sys

import byway
import psutil
import pytest
from harness import BYWAY, background, code, eventually, run

SUM = """
    import jax, numpy as np
    sharding = jax.NamedSharding(jax.make_mesh((3,), ("d",)), jax.P("d"))
    print(jax.device_put(np.arange(6), sharding).sum())
"""


@pytest.fixture
def address():
    """Bound but not listening, so that nothing else takes the port."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def workers(address, *fields):
    return [tuple(worker[f] for f in fields) for worker in byway.status(address)["workers"]]


def line_with(stream, text):
    return next(line for line in stream if text in line).strip()


def test_workers_outlive_their_controller_and_replace_each_other(address, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import jaxlib.version\njaxlib.version.__version__ += '.post7'\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    join = [BYWAY, "worker", f"--join={address}"]
    control = [BYWAY, "controller", f"--listen={address}", "--workers=2"]
    total = [BYWAY, "run", f"--connect={address}", sys.executable, *code(SUM)]
    with contextlib.ExitStack() as stack:

        def start(*command, **options):
            return stack.enter_context(background(command, stderr=subprocess.PIPE, **options))

        controller = start(*control)
        # One that came first and has left again must not decide the cluster's jaxlib.
        odd = start(*join, env={"PYTHONPATH": path})
        assert line_with(controller.stderr, "joined").endswith("1 of 2 missing: worker 1")
        refused = run(join, check=False)
        assert refused.returncode == 1
        assert re.search(r"runs jaxlib \S+post7 .* and this worker jaxlib", refused.stderr)
        odd.kill()
        assert line_with(controller.stderr, "has left").endswith("2 of 2 missing: workers 0-1")

        small, large = start(*join, "--devices=1"), start(*join, "--devices=2")
        assert controller.stdout.readline().startswith("ready")
        before = workers(address, "pid", "device_ids", "state")
        assert run(total).stdout == "15\n"

        # The other slot's worker is back first, and must leave this one free.
        first = psutil.Process(before[0][0])
        first.suspend()
        controller.kill()
        controller.wait()
        controller = start(*control, "--heartbeat-timeout=3")
        assert line_with(controller.stderr, "joined").endswith("1 of 2 missing: worker 0")
        first.resume()
        assert controller.stdout.readline().startswith("ready")
        assert workers(address, "pid", "device_ids", "state") == before
        assert run(total).stdout == "15\n"
        # Nothing is left of the old engine: these are the peers' port and Gloo's.
        assert sum(socket.status == "LISTEN" for socket in first.net_connections()) == 2

        # Its successor may come before or after it has been missed.
        small.send_signal(signal.SIGSTOP)
        successor = start(*join, "--no-rejoin")
        eventually(lambda: (successor.pid, "up") in workers(address, "pid", "state"), 120)
        controller.terminate()
        assert successor.wait() == 1 and "lost the controller" in successor.stderr.read()
        assert "starting afresh" in line_with(large.stderr, "lost the controller")


def test_a_worker_says_once_that_it_waits_and_then_gives_up(address):
    done = run([BYWAY, "worker", f"--join=grpc://{address}/", "--join-timeout=1.2"], check=False)
    waiting, last = done.stderr.splitlines()
    assert done.returncode == 1 and waiting.endswith("trying again for 1.2 s")
    assert last.startswith(f"byway: cannot connect to {address}: Connection refused")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs two instruction sets")
def test_a_worker_that_could_not_run_the_others_code_is_refused(address):
    join = [BYWAY, "worker", f"--join={address}"]
    control = [BYWAY, "controller", f"--listen={address}", "--workers=2"]
    with (
        background(control, stderr=subprocess.PIPE) as controller,
        background(join, {"XLA_FLAGS": "--xla_cpu_max_isa=AVX"}),
    ):
        line_with(controller.stderr, "has joined")
        older = run(join, env={"XLA_FLAGS": "--xla_cpu_max_isa=sse4_2"}, check=False)
    assert older.returncode == 1
    assert re.search(r"isa=AVX\), and this worker .*isa=SSE4_2\)$", older.stderr)


@pytest.mark.skipif(os.geteuid() != 0, reason="a mount namespace takes root")
def test_large_arrays_reach_and_leave_a_worker_that_shares_no_memory_with_the_controller(address):
    script = """
        import jax, numpy as np
        mesh = jax.make_mesh((2,), ("d",))
        value = np.arange(3_000_002, dtype=np.int32)
        for spec in jax.P(), jax.P("d"), jax.P():
            for shard in jax.device_put(value, jax.NamedSharding(mesh, spec)).addressable_shards:
                np.testing.assert_array_equal(shard.data, value[shard.index])
    """
    join = [BYWAY, "worker", f"--join={address}"]
    # Without the id of the boot, it cannot tell that it is on the controller's machine.
    hide = 'mount -t tmpfs none /proc/sys/kernel/random && exec "$@"'
    with (
        background([BYWAY, "controller", f"--listen={address}", "--workers=2"]) as controller,
        background(join),
        background(["unshare", "-m", "sh", "-c", hide, "sh", *join]),
    ):
        line_with(controller.stdout, "ready")
        run([BYWAY, "run", f"--connect={address}", sys.executable, *code(script)])
