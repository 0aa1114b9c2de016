"""The script, the controller and two workers on a host each, with the peers on the same links."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from benchmarks import collectives, launch, network, training, transfers
from benchmarks.contest import Contestant, race, start
from benchmarks.network import Host
from benchmarks.report import Row, rate_row


def run(pairs: int) -> Iterator[Row]:
    with credentials() as file:
        for measure in (host_io, moves, all_reduce, demo):
            # All processes of a host end with it.
            with network.connected(4) as hosts:
                for row in measure(hosts, file, pairs):
                    yield replace(row, work=f"Across hosts: {row.work}")


def host_io(hosts: Sequence[Host], credentials: str, pairs: int) -> Iterator[Row]:
    with byway("host_io", hosts, credentials) as ours, tls_stream(hosts, credentials) as peer:
        for work in ("upload", "download"):
            times = race(ours, peer, work, 1, pairs, transfers.HOST_ELEMENTS)
            yield rate_row(f"{work.capitalize()} of 256 MiB", peer.name, times, at_least=0.7)


def moves(hosts: Sequence[Host], credentials: str, pairs: int) -> Iterator[Row]:
    with byway("moves", hosts, credentials) as ours, launch.on_hosts("moves", hosts[2:]) as peer:
        yield from transfers.moves(ours, peer, pairs)


def all_reduce(hosts: Sequence[Host], credentials: str, pairs: int) -> Iterator[Row]:
    with (
        byway("collectives", hosts, credentials) as ours,
        launch.on_hosts("psum", hosts[2:]) as peer,
    ):
        times = collectives.race(ours, peer, "large", "large", pairs)
        yield rate_row("All-reduce, 16 x 4 MiB", collectives.PSUM, times, at_least=2)


def demo(hosts: Sequence[Host], credentials: str, pairs: int) -> Iterator[Row]:
    with byway("models", hosts, credentials) as ours, launch.on_hosts("models", hosts[2:]) as peer:
        title, steps = training.MODELS["demo"]
        yield training.compare(title, ours, peer, "demo", steps, pairs, at_least=0.95)


@contextmanager
def credentials() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(launch.BYWAY), "credentials", "create", file := f"{folder}/cluster"]
        subprocess.run(command, check=True, capture_output=True)
        yield file


@contextmanager
def byway(program: str, hosts: Sequence[Host], credentials: str) -> Iterator[Contestant]:
    """Start `program` on the first host, the controller on the second, and workers on the rest."""
    (laptop, head, *nodes), env = hosts, {"BYWAY_CREDENTIALS": credentials, "BYWAY_LOG": "error"}
    with ExitStack() as stack:

        def serve(host: Host, *words: str) -> "subprocess.Popen[str]":
            command = host.command(str(launch.BYWAY), *words)
            return stack.enter_context(launch.background(command, env, subprocess.DEVNULL))

        controller = serve(head, "controller", "--listen=0.0.0.0", f"--workers={len(nodes)}")
        for slot, node in enumerate(nodes):
            serve(node, "worker", f"--join={head.ip}", f"--share={slot}/{len(nodes)}")
        launch.announced(controller)
        run = laptop.command(str(launch.BYWAY), "run", f"--connect={head.ip}", "--")
        yield stack.enter_context(start("byway", [*run, *launch.python(program)], env))


@contextmanager
def tls_stream(hosts: Sequence[Host], credentials: str) -> Iterator[Contestant]:
    """Start a stream along byway's way: over loopback, and with TLS to the head and to a node."""
    laptop, head, node = hosts[:3]
    program, target = launch.idle_binary("tls-stream"), list[str]()
    with ExitStack() as stack:
        for host, ip in ((node, node.ip), (head, head.ip), (laptop, "127.0.0.1")):
            command = host.command(program, credentials, f"--listen={ip}:0", *target)
            target = [
                f"--connect={launch.announced(stack.enter_context(launch.background(command)))}"
            ]
        command = laptop.command(program, credentials, *target)
        yield stack.enter_context(start("bare TLS stream", command, {}))
