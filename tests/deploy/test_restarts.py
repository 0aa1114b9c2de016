"""`byway run --restarts`."""

import signal
import subprocess

import pytest
from harness import BYWAY, background, byway_run, code, eventually, is_gone
from spot_machines import machines


def test_each_attempt_gets_a_whole_cluster_and_the_last_gives_the_exit_code():
    script = """
        import os, signal, subprocess, sys, time
        import byway
        attempt = int(os.environ["BYWAY_ATTEMPT"])
        while (status := byway.status())["workers"][0]["state"] != "up":
            time.sleep(0.05)
        left = subprocess.Popen(["sleep", "600"]).pid if attempt == 1 else 0
        print(attempt, status["controller"]["pid"], left, flush=True)
        if attempt < 3:
            victim = status["workers"][0] if attempt == 1 else status["controller"]
            os.kill(victim["pid"], signal.SIGKILL)
        sys.exit(10 + attempt)
    """
    flags = ["--restarts=2", "--max-restarts=0"]
    done = byway_run(code(script), 1, 1, flags=flags, check=False, start_new_session=True)
    lines = [map(int, line.split()) for line in done.stdout.splitlines()]
    attempts, controllers, left = zip(*lines, strict=True)
    assert (done.returncode, attempts, len(set(controllers))) == (13, (1, 2, 3), 3)
    assert "the command exited with code 11; attempt 2 of 3 starts in 1 s" in done.stderr
    assert "the command exited with code 12; attempt 3 of 3 starts in 2 s" in done.stderr
    assert all(map(is_gone, [left[0], *controllers]))


@pytest.fixture
def spot(tmp_path):
    with machines(tmp_path, 1, []) as started:
        yield started


def restarting(spot, shell):
    command = [BYWAY, "run", "--restarts=5", "--connect", spot.address, "--", "sh", "-c", shell]
    return background(command, stderr=subprocess.PIPE, start_new_session=True)


def test_it_waits_for_the_workers_and_stops_at_success_or_at_a_signal(spot):
    second_succeeds = "echo $BYWAY_ATTEMPT; test $BYWAY_ATTEMPT = 2 || exit 7"
    with restarting(spot, second_succeeds) as waiting, restarting(spot, second_succeeds) as ended:
        for run in waiting, ended:
            assert "attempt 2 of 6" in run.stderr.readline()
            assert run.stderr.readline() == "byway: waiting for a whole cluster\n"
        ended.terminate()
        assert (ended.wait(), ended.stdout.read()) == (7, "1\n")
        assert waiting.poll() is None
        spot.worker()
        assert (waiting.wait(180), waiting.stdout.read()) == (0, "1\n2\n")

    for number in signal.SIGINT, signal.SIGTERM:
        with restarting(spot, "trap 'exit 9' INT TERM; echo ran; read line") as run:
            assert run.stdout.readline() == "ran\n"
            run.send_signal(number)
            eventually(lambda run=run: run.poll() is not None)
            assert (run.returncode, run.stdout.read(), run.stderr.read()) == (9, "", "")
