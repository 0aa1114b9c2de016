"""`--snapshot-dir`: all workers leave after a notice, and the scripts wait for others."""

import contextlib
import resource
import signal
import stat
import time

import pytest
from harness import BYWAY, eventually, run
from spot_machines import machines, preempt, shares

TIMEOUT = 0.5


def count_large(files):
    with contextlib.suppress(FileNotFoundError):
        return sum(file.stat().st_size > 1000 for file in files)


@pytest.mark.slow
def test_scripts_wait_for_new_workers_and_never_use_a_damaged_snapshot(tmp_path):
    folder = tmp_path / "snapshots"
    flags = [f"--snapshot-dir={folder}", f"--recovery-timeout={TIMEOUT}"]
    with machines(tmp_path, 2, flags) as spot:
        workers = [spot.worker(), spot.worker()]
        scripts = [spot.script(seed) for seed in (3, 5)]
        for script in scripts:
            script.advance()
        spot.wait_for_all_clients("snapshots")
        assert not shares(folder)

        for worker in workers:
            preempt(worker)
            time.sleep(2 * TIMEOUT)
        spot.wait_for_all_clients("is_suspended")
        assert {stat.S_IMODE(file.stat().st_mode) for file in shares(folder)} == {0o600}
        assert [stat.S_IMODE(own.stat().st_mode) for own in folder.iterdir()] == [0o700]
        lost_again = spot.worker()
        spot.wait_until_up(1)
        lost_again.kill()
        spot.wait_until_up(0)
        workers = [spot.worker(), spot.worker()]
        for script in scripts:
            script.advance()
        eventually(lambda: not shares(folder))
        assert spot.log().count("the cluster is suspended") == 1

        preempt(*workers)
        spot.wait_for_all_clients("is_suspended")
        # The files of the older snapshots go in the background. Each script holds two large arrays
        # of two shares, and a number of scalars that depends on where it was stopped.
        eventually(lambda: count_large(shares(folder)) == 2 * (2 + 2))
        damaged = max(shares(folder), key=lambda file: file.stat().st_size)
        contents = bytearray(damaged.read_bytes())
        contents[-1] ^= 1
        damaged.write_bytes(contents)
        spot.worker(), spot.worker()
        hit = eventually(lambda: [s for s in scripts if s.process.poll() is not None], 180)[0]
        message = f"the snapshot is damaged: {damaged} does not match its checksum"
        status, errors = hit.ending()
        assert status == 1 and "DATA_LOSS" in errors and message in errors
        scripts.remove(hit)
        scripts[0].finish()
        assert spot.log().count(message) == 1

        spot.controller.send_signal(signal.SIGINT)
        assert spot.controller.wait() == 0 and not list(folder.iterdir())


@pytest.mark.slow
def test_a_lone_worker_whose_arrays_do_not_fit_the_controller_and_ctrl_c(tmp_path):
    folder = tmp_path / "snapshots"
    with machines(tmp_path, 1, [f"--snapshot-dir={folder}", "--recovery-memory=1KiB"]) as spot:
        worker, script = spot.worker(), spot.script(3)
        script.advance()
        spot.wait_for_all_clients("unprotected_because")
        preempt(worker)

        hidden = folder.rename(tmp_path / "hidden")
        worker = spot.worker()
        eventually(lambda: "cannot resume until all workers can read" in spot.log(), 180)
        hidden.rename(folder)
        script.advance()
        assert spot.log().count("cannot resume") == spot.log().count("cannot use --snap") == 1

        preempt(worker)
        spot.wait_for_all_clients("is_suspended")

        def interrupt():
            script.process.send_signal(signal.SIGINT)
            time.sleep(1)
            return script.process.poll() is not None

        eventually(interrupt)
        status, errors = script.ending()
        assert status != 0 and "KeyboardInterrupt" in errors
        eventually(lambda: not shares(folder))


def test_a_script_is_told_of_the_notice_if_its_snapshot_cannot_be_written(tmp_path):
    folder = tmp_path / "snapshots"
    with machines(tmp_path, 1, [f"--snapshot-dir={folder}"]) as spot:
        worker, script = spot.worker(), spot.script(3)
        script.advance()
        resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (4096, 4096))
        preempt(worker)
        status, errors = script.ending()
        assert status == 1 and errors.endswith("told of a preemption\n")
        (line,) = (line for line in spot.log().splitlines() if "--snapshot-dir" in line)
        assert "cannot be suspended" in line and "worker 0" in line and "File too large" in line
        eventually(lambda: not shares(folder))


def test_a_script_can_save_if_the_controller_has_its_notice_a_moment_after_the_workers(tmp_path):
    with machines(tmp_path, 1, [f"--snapshot-dir={tmp_path / 'snapshots'}"]) as spot:
        worker, script = spot.worker(), spot.script(3)
        script.advance()
        worker.terminate()
        eventually(lambda: shares(tmp_path / "snapshots"))
        time.sleep(0.5)
        spot.controller.terminate()
        status, errors = script.ending()
        assert status == 1 and errors.endswith("told of a preemption\n")


def test_a_worker_whose_launch_does_not_end_leaves_after_the_timeout(tmp_path):
    endless = "import jax; jax.lax.while_loop(lambda x: x > 0, abs, 1).block_until_ready()"
    flags = [f"--snapshot-dir={tmp_path / 'snapshots'}", f"--recovery-timeout={TIMEOUT}"]
    with machines(tmp_path, 1, flags) as spot:
        worker, _ = spot.worker(), spot.run(["-c", endless], "script")
        eventually(lambda: spot.status()["workers"][0]["running"] == "jit_while", 120)
        preempt(worker)
        spot.wait_for_all_clients("is_suspended")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--snapshot-dir=/dev/null/snapshots"], "cannot use --snapshot-dir: cannot open"),
        (["--snapshot-dir=ftp://snapshots"], "byway has no storage for ftp://"),
        (["--snapshot-dir=snapshots", "--recovery=off"], "of no use with --recovery off"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused_at_the_start(flags, message, tmp_path):
    done = run([BYWAY, "run", *flags, "--", "echo", "ran"], check=False, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr
