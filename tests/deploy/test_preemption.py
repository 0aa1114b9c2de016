"""SIGTERM to every process at once, as a scheduler sends it."""

import json
import os
import signal
import subprocess

import pytest
from harness import (
    BYWAY,
    Up,
    background,
    byway_command,
    byway_run,
    byway_up,
    code,
    is_gone,
    pids,
)
from relay import Relay

TRAINING = """
    import itertools, json, os, sys, time
    import byway, jax, numpy as np, orbax.checkpoint as ocp
    options = ocp.CheckpointManagerOptions(save_interval_steps=10**9)
    with ocp.CheckpointManager(sys.argv[1], options=options) as manager:
        state, first = {"count": jax.numpy.zeros(4)}, manager.latest_step()
        if first is not None:
            state = manager.restore(first, args=ocp.args.StandardRestore(state))
            print(first, state["count"].tolist())
            sys.exit()
        for step in itertools.count(1):
            state = jax.tree.map(lambda x: x + 1, state)
            manager.save(step, args=ocp.args.StandardSave(state))
            if manager.reached_preemption(step):
                break
            if step == 3:
                print(json.dumps([os.getpid(), byway.status()]), flush=True)
            time.sleep(0.01)
    print(step)
"""

ASKING = """
    import itertools, sys, time
    from jax.experimental import multihost_utils
    import jax
    jax.devices()
    for step in itertools.count():
        if multihost_utils.reached_preemption_sync_point(step):
            break
        if step == 0:
            print("asking", flush=True)
        time.sleep(0.01)
    print("preempted", jax.numpy.arange(3).sum(), flush=True)
    sys.stdin.read()
"""


def test_orbax_saves_at_the_signal_and_the_next_run_resumes(tmp_path):
    command = byway_command([*code(TRAINING), tmp_path], workers=1, devices=1)
    with background(command) as run:
        script, status = json.loads(run.stdout.readline())
        for pid in (*pids(status), script, run.pid):
            os.kill(pid, signal.SIGTERM)
        last = int(run.stdout.readline())
        assert run.wait() == 0 and last > 3
    assert all(map(is_gone, pids(status)))
    with background(command) as run:
        assert run.stdout.readline() == f"{last} {[float(last)] * 4}\n"
        assert run.wait() == 0


def test_a_signalled_worker_warns_the_script_and_stays_until_it_has_left():
    with background([BYWAY, "controller", "--listen=127.0.0.1:0"], stderr=subprocess.PIPE) as head:
        address = head.stderr.readline().split()[3]
        with (
            background([BYWAY, "worker", f"--join={address}"]) as worker,
            background(Up(head).command(code(ASKING))) as script,
        ):
            assert script.stdout.readline() == "asking\n"
            worker.terminate()
            assert script.stdout.readline() == "preempted 3\n"
            head.terminate()
            assert "the clients have 300 s" in next(line for line in head.stderr if "TERM" in line)
            script.stdin.close()
            assert (script.wait(), worker.wait(), head.wait()) == (0, 0, 0)


def test_a_signalled_worker_waits_for_the_clients_without_troubling_the_other_workers():
    # Without heartbeats, nothing else is sent to a worker.
    flags = "--listen=127.0.0.1:0", "--workers=2", "--heartbeat-timeout=36000"
    script = "import jax; print(jax.device_count(), flush=True); input()"
    with background([BYWAY, "controller", *flags], stderr=subprocess.PIPE) as head:
        address = head.stderr.readline().split()[3]
        with (
            Relay(address) as own,
            Relay(address) as other,
            background(
                [BYWAY, "worker", f"--join={own.address}"], stderr=subprocess.PIPE
            ) as worker,
            background([BYWAY, "worker", f"--join={other.address}"]),
            background(Up(head).command(code(script))) as client,
        ):
            assert client.stdout.readline() == "2\n"
            worker.terminate()
            assert "while needed" in next(line for line in worker.stderr if "TERM" in line)
            polls, asked = own.writes["up"], other.writes["down"]
            with pytest.raises(subprocess.TimeoutExpired):
                worker.wait(2)
            # The notice, and the log forwarder's greeting and line.
            assert own.writes["up"] - polls <= 3 and other.writes["down"] - asked <= 1
            client.communicate("\n")
            assert worker.wait() == 0


def test_the_grace_period_ends_a_cluster_and_a_script_that_stay():
    with (
        byway_up(workers=1, devices=1, flags=["--grace-period=0.5"]) as up,
        background(up.command(code(ASKING)), env={"BYWAY_GRACE_PERIOD": "0.5"}) as script,
    ):
        assert script.stdout.readline() == "asking\n"
        up.process.terminate()
        assert up.process.wait() == 0
        assert script.poll() is None or script.returncode == 1
    with background(byway_command(code(ASKING), 1, 1, ["--grace-period=2"])) as run:
        assert run.stdout.readline() == "asking\n"
        run.terminate()
        assert run.wait() == 128 + signal.SIGTERM


def test_each_notice_is_true_at_one_step_and_old_checkpoints_stay(tmp_path):
    script = """
        from jax.experimental.multihost_utils import reached_preemption_sync_point as reached
        import os, signal, sys, time
        import jax, orbax.checkpoint as ocp
        options = ocp.CheckpointManagerOptions(save_interval_steps=10, max_to_keep=4)
        with ocp.CheckpointManager(sys.argv[1], options=options) as manager:
            for step in range(1, 30):
                manager.save(step, args=ocp.args.StandardSave({"step": jax.numpy.int32(step)}))
                if reached(step):
                    print(step, manager.reached_preemption(step))
                if step in (21, 25):
                    time.sleep(0.6)
                    os.kill(os.getpid(), signal.SIGTERM)
                    os.kill(os.getpid(), signal.SIGTERM)
                    assert not reached(step)
    """
    assert byway_run([*code(script), tmp_path], 1, 1).stdout == "22 True\n26 True\n"
    assert sorted(os.listdir(tmp_path)) == ["10", "20", "22", "26"]


def test_signals_to_all_processes_are_one_notice():
    script = """
        import os, signal, time
        import byway, jax
        from jax.experimental.multihost_utils import reached_preemption_sync_point as reached
        jax.devices(), reached(0)
        for pid in (byway.status()["controller"]["pid"], os.getpid()):
            os.kill(pid, signal.SIGTERM)
        print([step for step in range(1, 30) if time.sleep(0.1) or reached(step)])
    """
    assert byway_run(code(script), 1, 1).stdout == "[1]\n"
