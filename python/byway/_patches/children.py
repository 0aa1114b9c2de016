"""A script's child processes, such as a data loader's. They get the local CPU, not the cluster.

A forked child also inherits the session's sockets, which would keep it open after the script, and
its arrays, whose destructors would speak on those sockets.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import dispatch, xla_bridge
from jax._src.array import ArrayImpl
from jax.extend.backend import clear_backends
from jaxlib import _jax

import byway
from byway import _native
from byway._patches import _wrapping, backend

# The process that uses the cluster of `byway run`, for its descendants to see.
_OWNER = "BYWAY_CLIENT_PID"

# The packages whose child processes only load data.
_LOADERS = ("grain.", "torch.utils.data.")

# What `jax.block_until_ready` and `jax.device_get` call for several arrays, in some releases.
_BATCHED = ("batched_block_until_ready", "batched_copy_to_host_async")

_PARENT_USES_IT = "a process that started it uses the cluster"

_ports: set[int] = set()
# The backends of the process that this one was forked from.
_inherited: set[Any] = set()


def reason_to_stay_local() -> str | None:
    """Why this process must keep off the cluster. A launcher that uses no device passes it on."""
    if backend.is_from_byway_run() and os.environ.get(_OWNER, str(os.getpid())) != str(os.getpid()):
        return _PARENT_USES_IT
    if any(backend.address_of(it) == jax.config.read("jax_backend_target") for it in _inherited):
        return _PARENT_USES_IT
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing and multiprocessing.parent_process()
    if not (multiprocessing and parent and backend.is_from_byway_run()):
        return None
    target = getattr(multiprocessing.current_process(), "_target", None)
    if str(getattr(target, "__module__", "")).startswith(_LOADERS):
        return "it belongs to a data loader"
    # A pool may be older than its parent's first use of a device.
    has_session = any(client["pid"] == parent.pid for client in byway.status()["clients"])
    return _PARENT_USES_IT if has_session else None


def refuse_if_inherited(client: Any) -> None:
    """Using the backend of the process that this one was forked from would wait for ever."""
    if client in _inherited:
        raise RuntimeError(
            "a forked process cannot use an array that is on its parent's byway cluster: "
            "pass it np.asarray(x)"
        )


def install() -> None:
    os.register_at_fork(after_in_child=_leave_session)


def adopt(client: Any) -> None:
    _ports.add(_native.parse_address(backend.session_of(client).address)[1])
    if backend.is_from_byway_run():
        os.environ[_OWNER] = str(os.getpid())


def _leave_session() -> None:
    if not _ports:
        return
    _native.sever_connections(list(_ports))
    _ports.clear()
    clients = {*backend.clients(), *xla_bridge._backends.values()}
    inherited = [(client, client.live_arrays(), client.live_executables()) for client in clients]
    # Never to be destructed: that would wait for threads which this process does not have.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
    _inherited.update(backend.clients())
    # Each way to an array's value or shards begins with one of these.
    _guard("block_until_ready")
    _guard("_check_if_deleted")
    for name in filter(vars(_jax).__contains__, _BATCHED):
        _wrapping.wrap(f"jaxlib._jax:{name}", _guard_batch)
    if backend.current() is not None:
        dispatch.runtime_tokens.clear()
        # Nothing must wait for the work of the parent.
        del xla_bridge._backends["proxy"]
        clear_backends()
        if not backend.is_targeted():
            jax.config.update("jax_platforms", "cpu")


def _guard(name: str) -> None:
    stock = getattr(ArrayImpl, name)

    def guarded(array: Any) -> Any:
        refuse_if_inherited(backend.client_of(array.sharding))
        return stock(array)

    setattr(ArrayImpl, name, guarded)


def _guard_batch(stock: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    for array in arrays:
        refuse_if_inherited(backend.client_of(array.sharding))
    return stock(arrays)
