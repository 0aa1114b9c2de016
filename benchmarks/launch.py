"""How to start a module of `benchmarks.programs` under byway and under each peer."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks import isolation
from benchmarks.contest import ROOT, BenchmarkError, Contestant, Restless, start

BYWAY = Path(sys.executable).with_name("byway")
ON_CPU = {"JAX_PLATFORMS": "cpu"}
RECOVERY_OFF = ("--recovery=off",)


def byway(
    program: str, workers: int, devices: int, flags: Sequence[str] = ()
) -> AbstractContextManager[Contestant]:
    """Start `program` on a private cluster that has `devices` on each worker."""
    name = " ".join(flags) or "byway"
    return start(name, byway_run(workers, devices, flags) + _python(program), {})


class Cluster(NamedTuple):
    """A running `byway up`."""

    address: str
    pid: int


@contextmanager
def cluster(
    workers: int, devices: int, env: Mapping[str, str] | None = None, flags: Sequence[str] = ()
) -> Iterator[Cluster]:
    """Start a cluster that several programs can be `connected` to."""
    flags = ["--port=0", f"--workers={workers}", f"--devices-per-worker={devices}", *flags]
    with background([str(BYWAY), "up", *flags], env) as process:
        yield Cluster(_address(process), process.pid)


def connected(program: str, address: str) -> AbstractContextManager[Contestant]:
    """Start `program` on a cluster that is up."""
    return start("byway", [str(BYWAY), "run", "--connect", address, "--", *_python(program)], {})


@contextmanager
def do_nothing(program: str, *, is_stock: bool = False) -> Iterator[Contestant]:
    """Start `program` on a server that answers at once.

    Unless the client `is_stock`, its flusher sleeps as long as under byway.
    """
    command = _python(program) if is_stock else [*_python("with_slack"), program]
    with background([idle_binary("idle-server")]) as server:
        env = {
            "JAX_PLATFORMS": "proxy",
            "JAX_BACKEND_TARGET": _address(server),
            "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true",
            "no_grpc_proxy": "127.0.0.1",
        }
        with start("do-nothing server", command, env, Restless) as contestant:
            yield contestant


def native(program: str, devices: int = 1) -> AbstractContextManager[Contestant]:
    """Start `program` on native CPU devices."""
    return start("native JAX", _python(program), ON_CPU | {"JAX_NUM_CPU_DEVICES": str(devices)})


def multi_controller(program: str, processes: int) -> AbstractContextManager[Contestant]:
    """Start a copy of `program` in each of `processes`, with one device each, joined by Gloo."""
    command = [*_python("multi_controller"), str(processes), f"benchmarks.programs.{program}"]
    return start("multi-controller JAX", isolation.wrap(command), ON_CPU | {"HF_HUB_OFFLINE": "1"})


@contextmanager
def ray(program: str) -> Iterator[Contestant]:
    """Start `program`, which uses Ray, keeping Ray's token and logs in a temporary folder."""
    # Ray puts Unix sockets here, and under a long TMPDIR their paths would pass the limit.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        env = {**ON_CPU, "HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        with start("Ray actor", isolation.wrap(_python(program)), env) as contestant:
            yield contestant


def byway_run(workers: int, devices: int, flags: Sequence[str] = ()) -> list[str]:
    """The words that go before a command to run it under byway."""
    if not BYWAY.exists():
        raise BenchmarkError(f"byway is not installed beside {sys.executable}")
    cluster = ["--workers", str(workers), "--devices-per-worker", str(devices)]
    return [str(BYWAY), "run", *cluster, *flags, "--"]


def idle_binary(name: str) -> str:
    """One of the programs of `crates/idle`."""
    if not (path := ROOT / "target" / "release" / name).exists():
        raise BenchmarkError(f"there is no {path}; `make idle` builds it")
    return str(path)


@contextmanager
def background(
    command: Sequence[str], env: Mapping[str, str] | None = None, stderr: int | None = None
) -> Iterator["subprocess.Popen[str]"]:
    """A process with piped stdin and stdout, which is ended afterwards."""
    pipe, variables = subprocess.PIPE, {**os.environ, **(env or {})}
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=stderr, text=True, env=variables
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def _address(server: "subprocess.Popen[str]") -> str:
    assert server.stdout
    if not (words := server.stdout.readline().split()):
        raise BenchmarkError(f"{server.args!r} did not start")
    return words[-1]


def _python(program: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.programs.{program}"]
