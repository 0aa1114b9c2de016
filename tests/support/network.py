"""Hosts in network namespaces of their own, around a router that can cut them off.

Each namespace is held by a process and has no name, so nothing outlives the tests. None has a way
to the real network.
"""

import contextlib
import sys

from harness import background, run

# Names the machine, says so, and lives until its stdin closes.
HOLD = "import socket, sys; socket.sethostname(sys.argv[1]); print(flush=True); sys.stdin.read()"


class Host:
    def __init__(self, stack, name, number):
        holder = stack.enter_context(
            background(["unshare", "--net", "--uts", sys.executable, "-c", HOLD, name])
        )
        assert holder.stdout.readline(), "this machine allows no network namespaces"
        self.pid, self.name = holder.pid, name
        self.ip, self.ipv6 = f"10.0.{number}.2", f"fd00:{number}::2"
        self.configure("link set lo up")

    def command(self, *args):
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--", *args]

    def run(self, *args, **options):
        return run(self.command(*args), **options)

    def configure(self, *lines):
        self.run("ip", "-batch", "-", input="\n".join(lines))


class Network:
    def __init__(self, stack, names):
        self._router = Host(stack, "router", 0)
        forward = (
            "echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding"
        )
        self._router.run("sh", "-c", forward)
        self.hosts = [Host(stack, name, number) for number, name in enumerate(names, 1)]
        for number, host in enumerate(self.hosts, 1):
            gateway, gateway6 = f"10.0.{number}.1", f"fd00:{number}::1"
            self._router.configure(
                f"link add {host.name} type veth peer name eth0 netns {host.pid}",
                f"address add {gateway}/24 dev {host.name}",
                f"address add {gateway6}/64 dev {host.name} nodad",
                f"link set {host.name} up",
            )
            host.configure(
                f"address add {host.ip}/24 dev eth0",
                f"address add {host.ipv6}/64 dev eth0 nodad",
                "link set eth0 up",
                f"route add default via {gateway}",
                f"route add ::/0 via {gateway6}",
            )

    @contextlib.contextmanager
    def cut(self, host, others=None):
        """Drops every packet between a host and these others, or all, without telling anyone."""
        names = "{ " + ", ".join(f'"{other.name}"' for other in others or self.hosts) + " }"
        rules = f"""
            table inet cut {{
                chain between {{
                    type filter hook forward priority 0;
                    iifname "{host.name}" oifname {names} drop
                    oifname "{host.name}" iifname {names} drop
                }}
            }}
        """
        self._router.run("nft", "-f", "/dev/stdin", input=rules)
        try:
            yield
        finally:
            self._router.run("nft", "delete table inet cut")
