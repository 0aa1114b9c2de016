"""A script's child processes, such as a data loader's. They get the local CPU, not the cluster.

A forked child also inherits the session's sockets, which would keep it open after the script, and
its arrays, whose destructors would speak on those sockets.
"""

import ctypes
import os
import sys
from typing import Any, NoReturn

import jax
from jax._src import compiler, dispatch, xla_bridge
from jax._src.array import ArrayImpl
from jax.extend.backend import clear_backends

from byway import _native
from byway._mends import backend

# The process that uses the cluster of `byway run`, for its descendants to see.
_OWNER = "BYWAY_CLIENT_PID"

_ports: set[int] = set()


def keep_off_cluster() -> None:
    """Gives JAX the local CPU if this is a child of the script under `byway run`.

    A launcher, which does not use JAX itself, passes the cluster on.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = (
        os.environ.get(_OWNER, str(os.getpid())) != str(os.getpid())
        or (multiprocessing is not None and multiprocessing.parent_process() is not None)
        # A spawned child or a fork server that is still importing the script.
        or any(arg.startswith("from multiprocessing.") for arg in sys.orig_argv)
    )
    if is_child and backend.is_from_byway_run():
        jax.config.update("jax_platforms", "cpu")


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
    _refuse_inherited_arrays()
    if backend.current() is not None:
        dispatch.runtime_tokens.clear()
        clear_backends()
        jax.config.update("jax_platforms", "cpu")


def _refuse_inherited_arrays() -> None:
    """Using one would wait for ever."""
    inherited = set(backend.clients())

    def refuse() -> NoReturn:
        raise RuntimeError(
            "a forked process cannot use an array that is on its parent's byway cluster: "
            "pass it np.asarray(x)"
        )

    def guard(name: str) -> None:
        stock = getattr(ArrayImpl, name)

        def guarded(array: Any) -> Any:
            return refuse() if backend.client_of(array.sharding) in inherited else stock(array)

        setattr(ArrayImpl, name, guarded)

    guard("block_until_ready")
    # Each way to an array's value or shards begins with this.
    guard("_check_if_deleted")
    stock_compile = compiler.backend_compile_and_load

    def compile_and_load(client: Any, *args: Any, **kwargs: Any) -> Any:
        return refuse() if client in inherited else stock_compile(client, *args, **kwargs)

    compiler.backend_compile_and_load = compile_and_load
