"""`jax.profiler` after `pathwaysutils.initialize()`, which would take only `gs://` paths and trace
only one worker. Any other path goes to JAX's own functions, and all workers are the default."""

import os
from collections.abc import Callable
from typing import Any

import jax
from jax._src import profiler, xla_bridge

from byway._patches import backend
from byway._patches.profiler import is_pathwaysutils_tracing

_ALL_WORKERS = 0


def monkey_patch_jax(stock: Callable[[], None]) -> None:
    own = {name: getattr(profiler, name) for name in ("start_trace", "trace", "stop_trace")}
    stock()
    for name, function in own.items():
        choose = _stopping if name == "stop_trace" else _starting
        chosen = choose(function, getattr(profiler, name))
        setattr(profiler, name, chosen)
        setattr(jax.profiler, name, chosen)


def _starting(own: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def start(log_dir: Any, *args: Any, **options: Any) -> Any:
        if not _is_on_cluster():
            return theirs(log_dir, *args, **options)
        if os.fspath(log_dir).startswith("gs://"):
            return theirs(log_dir, *args, **{"max_num_hosts": _ALL_WORKERS} | options)
        options.pop("max_num_hosts", None)
        return own(log_dir, *args, **options)

    return start


def _stopping(own: Callable[[], Any], theirs: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: theirs() if is_pathwaysutils_tracing() or not _is_on_cluster() else own()


def _is_on_cluster() -> bool:
    return backend.address_of(xla_bridge.get_backend()) is not None
