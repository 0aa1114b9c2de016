"""Runs one process of a multi-controller JAX program: `multi_controller MODULE RANK HOST...`."""

# Parts of JAX's interface have no annotations.

import importlib
import runpy
import sys

import jax

from benchmarks import isolation


def main() -> None:
    isolation.require()
    # This sets stdout aside for replies, which has to happen before Gloo prints on it.
    importlib.import_module("benchmarks.programs.serve")
    module, rank, hosts = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
    # The network namespaces are new, so any port is free.
    own, coordinator = hosts[rank], f"{hosts[0]}:29500"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    if module.endswith(".moves"):
        # `device_put` between processes needs these, and hangs if the first has port 0.
        jax.config.update("jax_cross_host_transfer_socket_address", f"{own}:{29600 + rank}")
        jax.config.update("jax_cross_host_transport_addresses", f"{own}:0")
    jax.distributed.initialize(
        coordinator,
        num_processes=len(hosts),
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        initialization_timeout=60,
    )
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    main()
