"""`byway doctor`. `tests/long/hosts.py` has it examine a broken network."""

import contextlib
import os
import signal
import subprocess

import byway
import pytest
from byway._doctor import report
from harness import BYWAY, background, byway_run, byway_up, run
from plugins import simulated_gpus


def doctor(*args, before=(), **options):
    """Gives the exit code, and each finding with its advice as one line."""
    done = run([*before, BYWAY, "doctor", *args], 300, check=False, **options)
    assert "Traceback" not in done.stdout + done.stderr
    return done.returncode, done.stdout.replace("\n      ", " ").splitlines()


def only(findings, start):
    matching = [finding for finding in findings if finding.startswith(start)]
    assert len(matching) == 1, findings
    return matching[0]


@contextlib.contextmanager
def controller(workers):
    command = [BYWAY, "controller", "--listen=127.0.0.1:0", f"--workers={workers}"]
    with background(command, stderr=subprocess.PIPE) as process:
        yield process, process.stderr.readline().split()[3]


def test_a_sound_machine_passes_and_nothing_is_left_in_the_folder(tmp_path):
    code, findings = doctor("--platform=cpu", f"--folder={tmp_path}")
    assert code == 0 and findings[-1].endswith(" 0 failed")
    for check in "versions", "open files", "threads", "devices: 2 x cpu", "reach", "collectives":
        only(findings, f"ok    {check}")
    only(findings, f"ok    shared folder of workers 0-1: can write to {tmp_path}")
    assert list(tmp_path.iterdir()) == []


def test_the_plugin_and_its_devices_are_named(tmp_path):
    code, findings = doctor("--platform=cuda", env=simulated_gpus(tmp_path))
    assert code == 0 and "4 x NVIDIA H100" in only(findings, "ok    devices")
    only(findings, "ok    collectives")


def test_low_limits_and_a_missing_plugin_say_what_to_do():
    code, findings = doctor("--platform=abacus", before=["prlimit", "--nofile=200"])
    assert code == 1 and "ulimit -Hn" in only(findings, "FAIL  open files: at most 200")
    assert "--platform abacus is none of" in only(findings, "FAIL  devices")


def test_under_byway_run_it_waits_for_that_cluster(tmp_path):
    before = [BYWAY, "run", "--workers=3", "--"]
    code, findings = doctor(f"--folder={tmp_path}/absent", before=before)
    only(findings, "ok    workers: all 3 are up")
    only(findings, "ok    versions of workers 0-2")
    assert code == 1 and "Make the folder" in only(findings, "FAIL")


def test_a_script_that_has_filled_its_devices_can_have_its_cluster_checked():
    script = f"""
import subprocess, jax.numpy as jnp
ballast = jnp.zeros(30 << 20, jnp.uint8).block_until_ready()
raise SystemExit(subprocess.run([{BYWAY!r}, "doctor"]).returncode)"""
    done = byway_run(["-c", script], devices=1, flags=["--memory-per-worker=40MiB"])
    for finding in "ok    devices: 2 x cpu", "skip  speed", "ok    collectives":
        only(done.stdout.splitlines(), finding)


@pytest.mark.skipif(os.geteuid() != 0, reason="a mount namespace takes root")
def test_a_cluster_names_the_worker_with_low_limits_or_without_the_folder(tmp_path):
    hide = 'mount -t tmpfs none "$0" && exec prlimit --nproc=100 "$@"'
    with controller(2) as (process, address):
        join = [BYWAY, "worker", f"--join={address}"]
        with background([*join, "--slot=0"]):
            code, findings = doctor(address)
            assert code == 1 and "byway worker --join" in only(findings, "FAIL  workers: missing")
            with background(["unshare", "-m", "sh", "-c", hide, tmp_path, *join, "--slot=1"]):
                assert process.stdout.readline().startswith("ready")
                code, findings = doctor(address, f"--folder={tmp_path}")
    assert code == 1 and findings[-1].endswith(" 2 failed")
    assert "ulimit -u" in only(findings, "FAIL  threads of worker 1: at most 100")
    assert "Mount the same storage" in only(findings, "FAIL  shared folder of worker 1")
    only(findings, "ok    shared folder of worker 0")


def test_a_frozen_worker_fails_a_check_instead_of_hanging_it():
    with byway_up(devices=1, flags=["--heartbeat-timeout=600"]) as up:
        frozen = byway.status(up.target)["workers"][1]["pid"]
        os.kill(frozen, signal.SIGSTOP)
        try:
            code, findings = doctor(up.target, "--timeout=5")
        finally:
            os.kill(frozen, signal.SIGCONT)
    assert code == 1 and "no answer in 5 s (--timeout)" in only(findings, "FAIL")


def test_an_address_without_a_controller_fails():
    with controller(1) as (_, address):
        pass
    code, findings = doctor(address)
    assert code == 1 and "Connection refused" in only(findings, "FAIL  controller")


@pytest.mark.parametrize(
    ("args", "message"),
    [("--folder=s3://bucket", "not a bucket"), (":1 --platform=cpu", "cannot be used with")],
)
def test_bad_flags_name_the_cause(args, message):
    done = run([BYWAY, "doctor", *args.split()], check=False)
    assert done.returncode == 2 and message in done.stderr


def test_runs_of_workers_are_shown_as_ranges():
    assert (report.name([0, 3, 4, 5, 7]), report.name([2])) == ("workers 0, 3-5, 7", "worker 2")
