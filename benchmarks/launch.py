"""How to start a module of `benchmarks.programs` under byway and under each peer."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks import isolation, network
from benchmarks.contest import ROOT, BenchmarkError, Contestant, Restless, start

BYWAY = Path(sys.executable).with_name("byway")
ON_CPU = {"JAX_PLATFORMS": "cpu"}
RECOVERY_OFF = ("--recovery=off",)


def byway(
    program: str, workers: int, devices: int, flags: Sequence[str] = ()
) -> AbstractContextManager[Contestant]:
    """Start `program` on a private cluster that has `devices` on each worker."""
    name = " ".join(flags) or "byway"
    return start(name, byway_run(workers, devices, flags) + python(program), {})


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
        yield Cluster(announced(process), process.pid)


def connected(program: str, address: str) -> AbstractContextManager[Contestant]:
    """Start `program` on a cluster that is up."""
    return start("byway", [str(BYWAY), "run", "--connect", address, "--", *python(program)], {})


@contextmanager
def do_nothing(program: str, *, is_stock: bool = False) -> Iterator[Contestant]:
    """Start `program` on a server that answers at once.

    Unless the client `is_stock`, its flusher sleeps as long as under byway.
    """
    command = python(program) if is_stock else [*python("with_slack"), program]
    with background([idle_binary("idle-server")]) as server:
        env = {
            "JAX_PLATFORMS": "proxy",
            "JAX_BACKEND_TARGET": announced(server),
            "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true",
            "no_grpc_proxy": "127.0.0.1",
        }
        with start("do-nothing server", command, env, Restless) as contestant:
            yield contestant


def native(program: str, devices: int = 1) -> AbstractContextManager[Contestant]:
    """Start `program` on native CPU devices."""
    return start("native JAX", python(program), ON_CPU | {"JAX_NUM_CPU_DEVICES": str(devices)})


@contextmanager
def multi_controller(program: str, processes: int) -> Iterator[Contestant]:
    """Start a copy of `program` in each of `processes`, with one device each, joined by Gloo."""
    with network.alone() as host, on_hosts(program, [host] * processes) as contestant:
        yield contestant


@contextmanager
def on_hosts(program: str, hosts: Sequence[network.Host]) -> Iterator[Contestant]:
    """Like `multi_controller`, with a process on each host. Only the first one's replies count."""
    words, ips = [*python("multi_controller"), python(program)[-1]], [host.ip for host in hosts]
    first, *others = (host.command(*words, str(rank), *ips) for rank, host in enumerate(hosts))
    env = ON_CPU | {"HF_HUB_OFFLINE": "1"}
    with ExitStack() as stack:
        followers = [stack.enter_context(background(it, env, subprocess.DEVNULL)) for it in others]
        contestant = stack.enter_context(start("multi-controller JAX", first, env))
        for follower in followers:
            assert follower.stdin
            contestant.copies.append(follower.stdin)
            # No process ends before the others have begun to.
            stack.callback(follower.stdin.close)
        yield contestant


@contextmanager
def ray(program: str) -> Iterator[Contestant]:
    """Start `program`, which uses Ray, keeping Ray's token and logs in a temporary folder."""
    # Ray puts Unix sockets here, and under a long TMPDIR their paths would pass the limit.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        env = {**ON_CPU, "HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        with start("Ray actor", isolation.wrap(python(program)), env) as contestant:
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
        command, stdin=pipe, stdout=pipe, stderr=stderr, text=True, env=variables, process_group=0
    ) as process:
        try:
            yield process
        finally:
            # `nsenter` passes no signal on to its command.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def announced(server: "subprocess.Popen[str]") -> str:
    """The address with which a server says that it is ready."""
    assert server.stdout
    if not (words := server.stdout.readline().split()):
        raise BenchmarkError(f"{server.args!r} did not start")
    return words[-1]


def python(program: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.programs.{program}"]
