"""Suspensions of a real minute, to a bucket, to a full disk and to a folder that is not shared."""

import contextlib
import json
import os
import signal
import time
from textwrap import dedent

import byway
import pytest
import stores
from harness import ROOT, background, byway_command, byway_run, eventually, run
from spot_machines import TRAINING, Script, machines, preempt, shares

from benchmarks import simulated_s3

# Longer than the default of --recovery-timeout.
GAP_SECONDS = 62


def finished_ops(spot):
    return spot.status()["workers"][0]["finished_ops"]


def test_the_example_ends_with_the_same_bits_after_a_minute_without_workers(tmp_path):
    folder, ours, theirs = (tmp_path / name for name in ("snapshots", "ours.json", "theirs.json"))
    example = [ROOT / "examples" / "train_lm.py", "--steps=80", "--losses"]
    with machines(tmp_path, 2, [f"--snapshot-dir={folder}"]) as spot:
        workers = [spot.worker("--devices=2", "--grace-period=30") for _ in range(2)]
        script = spot.run([*example, ours], "script")
        next(line for line in script.stdout if line.startswith("mesh:"))
        before = finished_ops(spot)
        eventually(lambda: finished_ops(spot) > before + 30, 300)
        preempt(*workers)
        time.sleep(GAP_SECONDS)
        (client,) = spot.status()["clients"]
        assert client["recovery"]["is_suspended"] and shares(folder) and not ours.exists()
        spot.worker("--devices=2"), spot.worker("--devices=2")
        output = script.stdout.read()
        assert script.wait() == 0
        eventually(lambda: not shares(folder))
    undisturbed = byway_run([*example, theirs], flags=["--recovery=off"]).stdout
    assert json.loads(ours.read_text()) == json.loads(theirs.read_text())
    assert output.split("sample, following")[1] == undisturbed.split("sample, following")[1]


def test_a_bucket_and_workers_that_go_before_their_last_snapshot_is_stored(tmp_path):
    def names():
        return [name for name in list(server.objects) if "byway-snapshots" not in name]

    with (
        simulated_s3.serve("spot") as server,
        stores.environment(tmp_path, AWS_ENDPOINT_URL=server.endpoint, **stores.KEYS),
        machines(tmp_path, 2, ["--snapshot-dir=s3://spot/snapshots"]) as spot,
    ):
        workers, script = [spot.worker(), spot.worker()], spot.script(3)
        script.advance()
        spot.wait_for_all_clients("snapshots")
        preempt(*workers)
        assert names()
        workers = [spot.worker(), spot.worker()]
        script.advance()
        eventually(lambda: not names())

        # The last snapshot begins once the one before it is stored. Its files have higher numbers.
        def kill_at_the_last_snapshot(request):
            if request.command == "PUT":
                numbers.add(request.path.split("?")[0].rsplit("-", 1)[1])
                if len(numbers) > 1:
                    time.sleep(2)
                    for worker in workers:
                        worker.kill()
                    raise simulated_s3.Refusal(503, "SlowDown")

        numbers, server.observe = set(), kill_at_the_last_snapshot
        for worker in workers:
            worker.terminate()
        assert [worker.wait(120) for worker in workers] == [-9, -9]
        server.observe = lambda _: None
        spot.worker(), spot.worker()
        script.finish()
        spot.controller.terminate()
        assert spot.controller.wait() == 0 and not server.objects


def test_byway_run_replaces_all_its_workers_and_waits_for_one_that_is_killed_early(tmp_path):
    folder, errors = tmp_path / "snapshots", tmp_path / "errors"
    flags = [f"--snapshot-dir={folder}", "--recovery-timeout=0.5"]
    source = "import os; print(os.environ['BYWAY_ADDRESS'], flush=True)\n" + dedent(TRAINING)
    command = byway_command(["-c", source, 3], 2, 1, flags)
    with errors.open("w") as stderr, background(command, stderr=stderr) as process:
        address = process.stdout.readline().strip()
        script = Script(process, 3, errors)

        def workers():
            return byway.status(address)["workers"]

        script.advance()
        for worker in workers():
            os.kill(worker["pid"], signal.SIGTERM)
        eventually(lambda: [worker["incarnation"] for worker in workers()] == [2, 2], 180)
        script.advance(20)
        assert errors.read_text().count("the cluster is suspended") == 1

        # Its replacement takes longer to start than the timeout allows.
        os.kill(pid := workers()[0]["pid"], signal.SIGTERM)
        eventually(lambda: workers()[0]["preempted"] or workers()[0]["pid"] != pid)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: workers()[0]["incarnation"] == 3, 180)
        script.finish()
    assert not list(folder.iterdir())


def test_a_script_with_colocated_python_is_told_and_another_is_suspended(tmp_path):
    colocated = """
        import jax, numpy as np
        from jax.experimental.colocated_python import colocated_python
        colocated_python(lambda x: x)(jax.device_put(np.zeros(1), jax.devices()[0]))
    """
    with machines(tmp_path, 1, [f"--snapshot-dir={tmp_path / 'snapshots'}"]) as spot:
        worker, plain = spot.worker(), spot.script(3)
        process = spot.run(["-c", dedent(colocated) + dedent(TRAINING), 5], "stateful")
        stateful = Script(process, 5, tmp_path / "stateful")
        plain.advance(), stateful.advance()
        preempt(worker)
        assert stateful.ending()[1].endswith("told of a preemption\n")
        spot.worker()
        plain.finish()


@pytest.fixture
def small_disk(tmp_path):
    """`make test-suspend` gives the tests a mount namespace."""
    (disk := tmp_path / "disk").mkdir()
    run(["mount", "-t", "tmpfs", "-o", "size=128k", "tmpfs", disk])
    yield disk
    run(["umount", disk])


def test_a_full_disk_leaves_the_script_to_save(tmp_path, small_disk):
    with machines(tmp_path, 2, [f"--snapshot-dir={small_disk}"]) as spot:
        workers, script = [spot.worker(), spot.worker()], spot.script(3)
        script.advance()
        preempt(*workers)
        assert script.ending()[1].endswith("told of a preemption\n")
        (line,) = (line for line in spot.log().splitlines() if "--snapshot-dir" in line)
        assert "cannot be suspended" in line and "No space left on device" in line
        eventually(lambda: not shares(small_disk))


def test_a_worker_that_has_another_folder_is_named_and_the_script_waits_for_a_better(tmp_path):
    (folder := tmp_path / "snapshots").mkdir()
    apart = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs tmpfs {folder} && exec "$@"', "sh"]
    with machines(tmp_path, 2, [f"--snapshot-dir={folder}"]) as spot:
        workers, script = [spot.worker(), spot.worker()], spot.script(3)
        script.advance()
        preempt(*workers)
        good, bad = spot.worker("--slot=0"), spot.worker("--slot=1", wrapper=apart)
        eventually(lambda: "cannot resume" in spot.log(), 180)
        time.sleep(5)
        (line,) = (line for line in spot.log().splitlines() if "cannot resume" in line)
        assert "worker 1: this worker sees no folder" in line
        preempt(bad)
        other = spot.worker()
        script.advance()

        # Such a worker does no harm until the folder is needed. Then the script is told.
        other.kill()
        spot.wait_until_up(1)
        bad = spot.worker(wrapper=apart)
        spot.wait_until_up(2)
        script.advance(50)
        preempt(good, bad)
        assert script.ending()[1].endswith("told of a preemption\n")
        assert spot.log().count("cannot be suspended") == 1
        assert spot.log().count("cannot use --snapshot-dir") == 1
