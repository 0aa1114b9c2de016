"""Runs a command in a network namespace that has only loopback.

Ray and multi-process JAX listen on every interface and may ask cloud metadata addresses. In here
they can neither reach nor be reached by anything else.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.contest import BenchmarkError

# From <linux/sockios.h> and <linux/if.h>. The `ip` command would do, but slim systems lack it.
SIOCGIFFLAGS = 0x8913
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1
IFREQ = struct.Struct("16sH22x")

# A host's link to the switch of `benchmarks.network`, which leads nowhere else.
LINK = "to-switch"


def wrap(command: Sequence[str]) -> list[str]:
    """A command that runs `command` in a namespace of its own."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    try:
        subprocess.run([*unshare, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.stderr.strip()
        raise BenchmarkError(
            f"this peer must run in a network namespace, and `{' '.join(unshare)}` failed: "
            f"{cause}\nIt takes Linux, and either CAP_SYS_ADMIN or unprivileged user namespaces."
        ) from None
    return [*unshare, sys.executable, "-m", "benchmarks.isolation", *command]


def require() -> None:
    """End the process if any interface is up that could lead out of this machine."""
    names = {name for _, name in socket.if_nameindex()} - {"lo", LINK}
    up = [name for name in names if _flags(name) & IFF_UP]
    if up:
        sys.exit(f"error: this must run in a namespace with only loopback, but {up[0]} is up")


def _flags(interface: str) -> int:
    return _ioctl(SIOCGIFFLAGS, interface, 0)


def _ioctl(request: int, interface: str, flags: int) -> int:
    with socket.socket() as handle:
        reply = fcntl.ioctl(handle, request, IFREQ.pack(interface.encode(), flags))
    return int(IFREQ.unpack(reply)[1])


if __name__ == "__main__":
    require()
    _ioctl(SIOCSIFFLAGS, "lo", _flags("lo") | IFF_UP)
    os.execvp(sys.argv[1], sys.argv[1:])
