"""Runs scripts and clusters in real processes."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import byway
import psutil

ROOT = Path(__file__).parents[2]
BYWAY = str(Path(sys.executable).parent / "byway")

# What `byway.connect` may have set in this process.
_CLIENT_VARIABLES = ("IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS", "no_grpc_proxy")


def environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if k not in _CLIENT_VARIABLES}
    return inherited | extra


def run(command, timeout=120, env=None, check=True, **options):
    done = subprocess.run(
        [str(part) for part in command],
        check=False,
        capture_output=True,
        text=True,
        timeout=timeout,
        env=environment(**env or {}),
        **options,
    )
    assert not check or done.returncode == 0, f"exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def code(source):
    """Arguments that make Python run this indented source."""
    return ["-c", textwrap.dedent(source)]


def byway_command(args, workers=2, devices=2, flags=()):
    cluster = [f"--workers={workers}", f"--devices-per-worker={devices}", *flags]
    return [BYWAY, "run", *cluster, "--", sys.executable, *map(str, args)]


def byway_run(args, workers=2, devices=2, timeout=300, flags=(), **options):
    return run(byway_command(args, workers, devices, flags), timeout, **options)


def native_run(args, devices=4, timeout=300, env=None, **options):
    flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    return run([sys.executable, *args], timeout, flags | (env or {}), **options)


@contextlib.contextmanager
def background(command, env=None, **options):
    """A process with piped stdin and stdout, which is killed at the end if it still runs."""
    with subprocess.Popen(
        [str(part) for part in command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment(**env or {}),
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


class Up:
    """A running `byway up`."""

    def __init__(self, process):
        self.process = process
        word, self.target = process.stdout.readline().split()
        assert word == "ready"

    def status(self):
        return byway.status(self.target)

    def command(self, args):
        return [BYWAY, "run", "--connect", self.target, "--", sys.executable, *args]

    def run(self, args, **options):
        return run(self.command(args), **options)


@contextlib.contextmanager
def byway_up(workers=2, devices=2, flags=(), **options):
    cluster = [f"--workers={workers}", f"--devices-per-worker={devices}", *flags]
    with background([BYWAY, "up", "--port=0", *cluster], **options) as process:
        yield Up(process)


def eventually(condition, seconds=30):
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pids(status):
    return [status["controller"]["pid"], *(worker["pid"] for worker in status["workers"])]


def bytes_in_use(status):
    return sum(worker["bytes_in_use"] for worker in status["workers"])
