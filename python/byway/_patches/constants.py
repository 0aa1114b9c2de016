"""The arrays that a compiled function closes over, after a worker is lost.

JAX uploads them at the first call and keeps them beside the executable, so the function would raise
`DATA_LOSS` for good. Here it lets go of them whenever a worker goes or comes, and keeps its code.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
from jax._src import pjit, stages
from jaxlib import _jax

from byway import _native, _threads
from byway._patches import backend

_watches: "weakref.WeakKeyDictionary[Any, _Watch]" = weakref.WeakKeyDictionary()
_uploaded: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def shard_const_args(stock: Callable[..., list[Any]], self: Any, const_args: Any) -> list[Any]:
    watch = _watch_of(self) if const_args else None
    sharded = stock(self, const_args)
    if watch is not None:
        copies = [new for new, old in zip(sharded, const_args, strict=True) if new is not old]
        _uploaded.update({id(copy): copy for copy in copies})
        if not watch.is_whole:
            # One that was meant for the missing worker must raise before JAX keeps it.
            jax.block_until_ready(copies)
    return sharded


def renew_after_losses(executable: Any, params: Any, create: Callable[[], Any]) -> Any:
    """The result of `lower().compile()` keeps them itself, out of the reach of any cache."""
    if not params.const_args or (watch := _watch_of(executable)) is None:
        return create()

    @functools.lru_cache(maxsize=1)
    def call_after(_changes: int) -> Any:
        if (call := create()) is not None:
            return call
        sharded = params._replace(const_args=executable.shard_const_args(params.const_args))
        return lambda *args, **kwargs: stages.Compiled.call(sharded, *args, **kwargs)[0]

    return lambda *args, **kwargs: call_after(watch.changes)(*args, **kwargs)


def _watch_of(executable: Any) -> "_Watch | None":
    client = executable.xla_executable.client
    if client not in _watches and backend.address_of(client) is not None:
        _watches[client] = _Watch(backend.session_of(client))
    return _watches.get(client)


class _Watch:
    """Follows the workers of one cluster until the session ends."""

    def __init__(self, session: _native.Session) -> None:
        self.changes, self.is_whole = 0, True
        # If the cluster has gone, the upload says so.
        with suppress(_native.ClusterError):
            self.changes, self.is_whole = session.membership()
            _threads.start("constants", lambda: self._follow(session))

    def _follow(self, session: _native.Session) -> None:
        with suppress(_native.ClusterError):
            while True:
                changes, self.is_whole = session.membership(self.changes)
                self.changes = changes
                _forget_calls()


def _forget_calls() -> None:
    # Deleting an array releases the GIL, which must not happen in the midst of a cache's clearing.
    held = [reference() for reference in _uploaded.valuerefs()]
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()
    _jax.PjitFunctionCache.clear_all()
    del held
