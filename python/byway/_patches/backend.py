"""JAX's `proxy` backend: knowing a byway cluster by it, and switching to and from one."""

import functools
import os
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, cast

import jax
from jax._src import util, xla_bridge
from jax.extend import backend
from jaxlib import utils

from byway import _native, _plugin_programs, _threads
from byway._native import Session
from byway._patches import _installer, flusher

_ERROR, _FATAL = 2, 3

_CACHED_PROGRAMS = 128

# The session of each byway backend.
_sessions: "weakref.WeakKeyDictionary[Any, Session]" = weakref.WeakKeyDictionary()

# The targets that `switch_to` has pointed JAX at, and that it has not left again.
_switched_to: set[str] = set()


def cached[F: Callable[..., Any]](function: F) -> F:
    """Remembers results until JAX clears its caches, as it does when it leaves a cluster."""
    wrapper = functools.lru_cache(_CACHED_PROGRAMS)(function)
    util.register_cache(wrapper, function.__qualname__)
    return cast(F, wrapper)


def address_of(client: Any) -> str | None:
    """The controller's address, if this JAX backend is a byway cluster."""
    session = _sessions.get(client)
    return None if session is None else session.address


def session_of(client: Any) -> Session:
    return _sessions[client]


def current() -> Any:
    """The cluster's backend, if JAX has made one and is using it."""
    client = xla_bridge._backends.get("proxy")
    return client if client is not None and client in _sessions else None


def clients() -> list[Any]:
    """Also those that JAX has left, and whose arrays keep them alive."""
    return list(_sessions)


def is_from_byway_run() -> bool:
    """Whether JAX points at the cluster that `byway run` gave this process or an ancestor."""
    address = os.environ.get("BYWAY_ADDRESS")
    return bool(address) and jax.config.read("jax_backend_target") == f"grpc://{address}"


def is_targeted() -> bool:
    """Whether `byway run`, `byway.start` or `byway.connect` has pointed JAX at a cluster."""
    return is_from_byway_run() or jax.config.read("jax_backend_target") in _switched_to


def client_of(sharding: Any) -> Any:
    """The JAX backend of a sharding's devices."""
    return sharding._device_assignment[0].client


def is_on_cluster(sharding: Any) -> bool:
    return client_of(sharding) in _sessions


def connect(make_client: Callable[[], Any]) -> Any:
    """Makes the `proxy` backend with JAX's factory, and notes whether it is a byway cluster."""
    target = jax.config.read("jax_backend_target")
    if is_from_byway_run():
        # If the cluster of `byway run` has died, the client would retry for minutes.
        _native.Connection(target).close()
    if "proxy" not in xla_bridge._backend_factories:
        make_client = make_stock_client
    if is_targeted():
        make_client = functools.partial(flusher.with_slack, make_client)
    # It waits for the workers to join, and does not look for Ctrl-C meanwhile.
    client = _threads.interruptibly(make_client)
    if hasattr(client.devices()[0], "byway_worker"):
        _sessions[client] = session = Session(target, client.byway_session % 2**64)
        session.attach()
    return client


def make_stock_client() -> Any:
    """jax 0.11.2 has the client, but no factory for it."""
    options = backend.ifrt_proxy.ClientConnectionOptions()
    return backend.ifrt_proxy.get_client(jax.config.read("jax_backend_target"), options)


def fence(client: Any) -> None:
    """Returns when the controller has taken all requests that the client has sent, or has gone."""
    with suppress(jax.errors.JaxRuntimeError):
        _threads.interruptibly(lambda: _plugin_programs.load(client, "fence_request", {}))


def platform_of_target() -> str:
    """The platform of the cluster that JAX points at. It waits for the workers to join."""
    with closing(_native.Connection(jax.config.read("jax_backend_target"))) as connection:
        return connection.platform()


def switch_to(address: str) -> Callable[[], None]:
    """Makes a cluster JAX's default backend. Returns the function that undoes it."""
    host, _ = _native.parse_address(address)
    variables = _native.grpc_variables(host)
    old_variables = {name: os.environ.get(name) for name in variables}
    old_config = jax.config.jax_platforms, jax.config.read("jax_backend_target")

    def configure(platforms: str | None, target: str | None) -> None:
        # The tokens of prints and callbacks belong to the backend that is being left.
        with suppress(jax.errors.JaxRuntimeError, ExceptionGroup):
            jax.effects_barrier()
        backend.clear_backends()
        jax.config.update("jax_platforms", platforms)
        jax.config.update("jax_backend_target", target)

    def restore() -> None:
        _switched_to.discard(f"grpc://{address}")
        configure(*old_config)
        for name, value in old_variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    os.environ.update(variables)
    # The client warns that loopback is not encrypted, and logs a stack trace at a clean exit.
    _log_from(_ERROR)
    _switched_to.add(f"grpc://{address}")
    try:
        _installer.install()
        configure(_native.CLIENT_PLATFORMS, f"grpc://{address}")
        jax.devices()
    except BaseException:
        restore()
        raise
    return restore


def silence_client() -> None:
    """Keeps the client from logging an error for each thing that it held on a stopped cluster."""
    _log_from(_FATAL)


def _log_from(level: int) -> None:
    """Sets the level of jaxlib's own log, unless the user has chosen one."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":
        utils.absl_set_min_log_level(level)
