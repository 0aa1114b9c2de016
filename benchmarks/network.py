"""Hosts that are namespaces of this machine, on a switch that leads nowhere else.

A host has its own network, name and process ids. So processes on two hosts cannot read each other's
memory, and byway uses TLS between them. Each namespace is held by a process and ends with it.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from benchmarks import isolation
from benchmarks.contest import ROOT, BenchmarkError

# Names the host, says so, and lives until its stdin closes.
HOLD = "import socket, sys; socket.sethostname(sys.argv[1]); print(flush=True); sys.stdin.read()"

NAMESPACES = ("--uts", "--pid", "--fork", "--mount-proc")


class Host(NamedTuple):
    """Its name is its address, from which Gloo learns where to listen."""

    ip: str
    holder: int

    def command(self, *words: str) -> list[str]:
        """A command that runs these words on the host."""
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        pids = f"--pid=/proc/{self.holder}/ns/pid_for_children"
        enter = ["nsenter", f"--target={self.holder}", *user, "--net", "--uts", "--mount", pids]
        return [*enter, f"--wd={ROOT}", "--", *words]


@contextmanager
def alone() -> Iterator[Host]:
    """A host that has only loopback."""
    with _hold("127.0.0.1", isolation.wrap(["unshare", *NAMESPACES])) as host:
        yield host


@contextmanager
def connected(count: int) -> Iterator[list[Host]]:
    """Hosts with a link each to one switch."""
    if (ip := shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")) is None:
        raise BenchmarkError("connecting hosts takes `ip`, from the package iproute2")

    def configure(host: Host, *lines: str) -> None:
        subprocess.run(host.command(ip, "-batch", "-"), input="\n".join(lines).encode(), check=True)

    with alone() as switch, ExitStack() as stack:
        configure(switch, "link add name switch type bridge", "link set switch up")
        # The hosts are made outside the switch's process ids, so that `ip` can name them.
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        inside = ["nsenter", f"--target={switch.holder}", *user, "--net", "--"]
        hosts = []
        for number in range(1, count + 1):
            unshare = [*inside, "unshare", "--net", *NAMESPACES]
            hosts.append(host := stack.enter_context(_hold(f"10.0.0.{number}", unshare)))
            link = f"port{number} master switch up type veth peer name {isolation.LINK}"
            plug = [ip, "link", "add", "name", *link.split(), "netns", str(host.holder)]
            subprocess.run([*inside, *plug], check=True)
            address = f"address add {host.ip}/24 dev {isolation.LINK}"
            configure(host, address, f"link set {isolation.LINK} up", "link set lo up")
        yield hosts


@contextmanager
def _hold(ip: str, unshare: Sequence[str]) -> Iterator[Host]:
    command, pipe = [*unshare, sys.executable, "-c", HOLD, ip], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise BenchmarkError("this machine does not allow the namespaces of a host")
        yield Host(ip, holder.pid)
