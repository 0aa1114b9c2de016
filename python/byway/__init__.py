"""One ordinary JAX program, on the devices of many processes.

A script that runs under `byway run` needs nothing from this package. In a notebook, `start` or
`connect` does what that command does.
"""

import os
from types import ModuleType

from byway._cluster import Cluster, connect, start, status
from byway._native import VERSION as __version__
from byway._native import ClusterError

__all__ = [
    "Cluster",
    "ClusterError",
    "__version__",
    "connect",
    "import_on_workers",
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
