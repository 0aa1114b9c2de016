"""Runs a program as multi-controller JAX: `multi_controller PROCESSES MODULE`.

The first process starts the others, passes each request on to them, and alone replies.
"""

# Parts of JAX's interface have no annotations.

import importlib
import runpy
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO

import jax

from benchmarks import isolation

# The network namespace is new, so any port is free.
COORDINATOR = "127.0.0.1:29500"


def main() -> None:
    isolation.require()
    # This sets stdout aside for replies, which has to happen before Gloo prints on it.
    importlib.import_module("benchmarks.programs.serve")
    processes, module = int(sys.argv[1]), sys.argv[2]
    rank = int(sys.argv[3]) if len(sys.argv) > 3 else 0
    if rank == 0:
        followers = [follower(other) for other in range(1, processes)]
        sys.stdin = relay(sys.stdin, followers)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    if module.endswith(".moves"):
        # `device_put` between processes needs these, and hangs if the first has port 0.
        jax.config.update("jax_cross_host_transfer_socket_address", f"127.0.0.1:{29600 + rank}")
        jax.config.update("jax_cross_host_transport_addresses", "127.0.0.1:0")
    jax.distributed.initialize(
        COORDINATOR,
        num_processes=processes,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=COORDINATOR,
        initialization_timeout=60,
    )
    runpy.run_module(module, run_name="__main__")


def follower(rank: int) -> subprocess.Popen[str]:
    command = [*sys.orig_argv, str(rank)]
    return subprocess.Popen(
        command, bufsize=1, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    )


def relay(requests: TextIO, followers: Sequence[subprocess.Popen[str]]) -> Iterator[str]:
    """Yield each request once the followers have it too."""
    pipes = [process.stdin for process in followers if process.stdin]
    for line in requests:
        for pipe in pipes:
            pipe.write(line)
        yield line
    for pipe in pipes:
        pipe.close()


if __name__ == "__main__":
    main()
