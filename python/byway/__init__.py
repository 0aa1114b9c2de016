"""One ordinary JAX program, on the devices of many processes.

A script that runs under `byway run` needs nothing from this package. In a notebook, `start` or
`connect` does what that command does.
"""

import os
from types import ModuleType
from typing import TYPE_CHECKING

from byway._cluster import Cluster, connect, start, status
from byway._native import VERSION as __version__
from byway._native import ClusterError

if TYPE_CHECKING:
    import jax

__all__ = [
    "Cluster",
    "ClusterError",
    "__version__",
    "connect",
    "import_on_workers",
    "local_cpu",
    "start",
    "status",
]


def import_on_workers(*modules: str | os.PathLike[str] | ModuleType) -> None:
    """Imports modules on every worker of the cluster that JAX uses, as `--worker-import` does.

    That is how FFI kernels get registered there. Each is a module, its name, or the path of a `.py`
    file. For as long as this process uses the cluster, a worker's replacement imports them too.

    Raises:
        ClusterError: A worker cannot import one. The message has the traceback.
    """
    from byway import _modules

    _modules.import_on_workers(*modules)


def local_cpu() -> "jax.Device":
    """The CPU device of this process itself, on which callbacks compute.

    On a cluster of CPUs, `jax.devices("cpu")` names the cluster's devices.
    """
    from byway._patches import platforms

    return platforms.local_cpu()
