"""Spares, which take lost slots, and drains, which move a worker that has notice."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import byway
import pytest
from harness import BYWAY, ROOT, Up, background, byway_run, byway_up, code, eventually, is_gone, run
from plugins import Events, simulated_gpus

# Takes steps until its stdin has a line, and then compares them with NumPy's.
TRAINING = """
    import select, sys
    import jax, numpy as np
    from jax.experimental.multihost_utils import reached_preemption_sync_point as reached
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    step = lambda x: (x * 3 + x.sum()) % 1009
    compiled = jax.jit(step, donate_argnums=0, out_shardings=rows)
    expected = np.arange(8)
    x, count, told = jax.device_put(expected, rows), 0, 0
    exec(sys.argv[1])
    while not select.select([sys.stdin], [], [], 0.002)[0]:
        x, expected, count = compiled(x), step(expected), count + 1
        if reached(count):
            told += 1
            print("told", flush=True)
        if count == 3:
            x.block_until_ready()
            print("training", flush=True)
    print(np.array_equal(x, expected), told)
"""

COLOCATED_CALL = """
from jax.experimental.colocated_python import colocated_python
colocated_python(lambda x: x)(x).block_until_ready()
"""

STARTING = 120


@contextlib.contextmanager
def training(up, prelude=""):
    with background(up.command([*code(TRAINING), prelude])) as script:
        assert script.stdout.readline() == "training\n"
        yield script


def finish(script):
    """Whether its values are right, and how often it was told of a preemption."""
    return script.communicate("\n")[0].splitlines()[-1]


def spares(up, count=1):
    def waiting():
        found = [spare["pid"] for spare in up.status()["spares"]]
        return len(found) == count and found

    return eventually(waiting, STARTING)


def replaced(up, number, old):
    """The process that is up in a slot after this one."""

    def current():
        worker = up.status()["workers"][number]
        return worker["state"] == "up" and worker["pid"] != old and worker["pid"]

    return eventually(current, STARTING)


def pid_of(up, number):
    return up.status()["workers"][number]["pid"]


def drain(up, number):
    return run([BYWAY, "drain", number, up.target], check=False)


def test_a_spare_takes_a_lost_or_drained_slot_and_another_starts_behind_it():
    with byway_up(2, 1, ["--spares=1", "--heartbeat-timeout=5"]) as up, training(up) as script:
        (spare,), old = spares(up), pid_of(up, 1)
        os.kill(old, signal.SIGKILL)
        assert replaced(up, 1, old) == spare

        (frozen,) = spares(up)
        os.kill(frozen, signal.SIGSTOP)
        eventually(lambda: is_gone(frozen))

        (spare,), old = spares(up), pid_of(up, 0)
        assert drain(up, 0).stdout.endswith(f"(pid {spare})\n")
        eventually(lambda: is_gone(old))
        eventually(lambda: "paused" in up.status()["timeline"][0]["message"])
        status = up.status()
        assert finish(script) == "True 0"
        assert status["clients"][0]["recovery"]["recoveries"] == len(status["failures"]) == 1
        kinds = [event["kind"] for event in reversed(status["timeline"])]
        assert kinds == ["loss", "replacement", "recovery", "notice", "drain", "drain"]
        assert [worker["drains"] for worker in status["workers"]] == [1, 0]

        unknown = drain(up, 2)
        assert unknown.returncode == 1
        assert unknown.stderr == "byway: there is no worker 2: the cluster has workers 0 to 1\n"


@pytest.mark.slow
def test_sigterm_moves_an_only_worker_even_under_a_script_that_handles_losses_itself():
    own = "from byway._patches import backend as b; b.session_of(b.current()).disable_recovery()"
    with byway_up(1, 2) as up, training(up) as protected, training(up, own) as elastic:
        os.kill(old := pid_of(up, 0), signal.SIGTERM)
        replaced(up, 0, old)
        eventually(lambda: is_gone(old))
        eventually(lambda: up.status()["clients"][1]["recovery"]["protection"] == "none")
        assert up.status()["failures"] == []
        assert finish(protected) == finish(elastic) == "True 0"


@pytest.mark.slow
def test_workers_that_hold_each_others_copies_move_in_turns_and_the_jobs_notice_moves_none():
    with byway_up(2, 1, ["--spares=2"]) as up, training(up) as script:
        waiting, old = spares(up, 2), [pid_of(up, 0), pid_of(up, 1)]
        for pid in old:
            os.kill(pid, signal.SIGTERM)
        new = [replaced(up, number, pid) for number, pid in enumerate(old)]
        assert sorted(new) == sorted(waiting)

        spares(up, 2)
        for pid in (*new, up.process.pid):
            os.kill(pid, signal.SIGTERM)
        assert script.stdout.readline() == "told\n"
        why = "it cannot be moved: the whole job has notice"
        eventually(lambda: all(worker["notice"] == why for worker in up.status()["workers"]))
        assert [pid_of(up, 0), pid_of(up, 1)] == new
        assert finish(script) == "True 1"


def test_a_script_is_told_once_until_a_spare_is_started_by_hand():
    flags = "--listen=127.0.0.1:0", "--workers=2"
    with background([BYWAY, "controller", *flags], stderr=subprocess.PIPE) as head:
        join = [BYWAY, "worker", f"--join={head.stderr.readline().split()[3]}"]
        with (
            background([*join, "--slot=0"]) as first,
            background([*join, "--slot=1"]) as second,
            training(up := Up(head)) as script,
        ):
            refused = drain(up, 1)
            assert refused.returncode == 1 and "no spare can take its slot" in refused.stderr
            assert script.stdout.readline() == "told\n"
            with background(join) as spare:
                assert second.wait(STARTING) == 0
                assert replaced(up, 1, second.pid) == spare.pid
                assert finish(script) == "True 1"

                first.terminate()
                assert first.wait() == 0
                assert "no process is in its slot" in drain(up, 0).stderr


def test_a_spare_of_another_version_is_refused_and_harms_nothing():
    other = """
        import runpy, jaxlib.version
        jaxlib.version.__version__ += ".dev1"
        runpy.run_module("byway", run_name="__main__")
    """
    with byway_up(1, 1) as up:
        done = run([sys.executable, *code(other), "worker", f"--join={up.target}"], check=False)
        assert done.returncode == 1 and re.search("this worker jaxlib [0-9.]*dev1", done.stderr)
        status = up.status()
        assert status["spares"] == status["failures"] == []


@pytest.mark.parametrize(
    ("flags", "prelude", "why"),
    [
        (["--recovery=off"], "", "recovery is off"),
        ([], COLOCATED_CALL, "colocated Python may have kept state"),
    ],
)
def test_a_worker_stays_for_a_script_that_would_not_survive_its_drain(flags, prelude, why):
    with byway_up(1, 1, flags) as up, training(up, prelude) as script:
        os.kill(old := pid_of(up, 0), signal.SIGTERM)
        assert script.stdout.readline() == "told\n"
        worker = up.status()["workers"][0]
        assert worker["pid"] == old and why in worker["notice"]
        assert finish(script) == "True 1"
        replaced(up, 0, old)


def test_a_spare_without_gpus_takes_those_of_the_worker_that_it_follows(tmp_path):
    variables = simulated_gpus(tmp_path)
    flags = [f"--worker-env={name}={value}" for name, value in variables.items()]
    script = [ROOT / "tests/support/replacements.py", "SIGTERM", "SIGKILL"]
    done = byway_run(script, flags=["--platform=cuda", "--spares=1", *flags], env={"SPARES": "1"})
    assert done.stdout == "1 lost, 1 drained\n"
    clients = [start["visible"] for start in Events(variables, since_start=True)["start"]]
    assert sorted(clients) == ["0,1", "2,3", "2,3", "2,3"]


def test_spares_need_restarts():
    with pytest.raises(byway.ClusterError, match="--max-restarts 0 forbids"):
        byway.start(spares=1, max_restarts=0)
