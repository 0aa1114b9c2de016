"""JAX's `proxy` backend: knowing a byway cluster by it, and switching to and from one."""

import functools
import importlib
import logging
import os
import pkgutil
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import jax
from jax._src import xla_bridge
from jax.extend import backend
from jaxlib import utils

from byway import _mends, _native
from byway._mends import flusher
from byway._proxy import bypassing_proxy
from byway._session import Session, interruptibly

_log = logging.getLogger("byway")
_ERROR, _FATAL = 2, 3

# The controller behind each byway backend.
_addresses: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()

# The targets that `switch_to` has pointed JAX at.
_switched_to: set[str] = set()


def address_of(client: Any) -> str | None:
    """The controller's address, if this JAX backend is a byway cluster."""
    return _addresses.get(client)


def session_of(client: Any) -> Session:
    return Session(_addresses[client], client)


def current() -> Any:
    """The cluster's backend, if JAX has made one and is using it."""
    client = xla_bridge._backends.get("proxy")
    return client if client is not None and client in _addresses else None


def clients() -> list[Any]:
    """Also those that JAX has left, and whose arrays keep them alive."""
    return list(_addresses)


def is_from_byway_run() -> bool:
    """Whether JAX points at the cluster that `byway run` gave this process or an ancestor."""
    address = os.environ.get("BYWAY_ADDRESS")
    return bool(address) and jax.config.read("jax_backend_target") == f"grpc://{address}"


def client_of(sharding: Any) -> Any:
    """The JAX backend of a sharding's devices."""
    return sharding._device_assignment[0].client


def is_on_cluster(sharding: Any) -> bool:
    return client_of(sharding) in _addresses


def register() -> None:
    """Has the mends installed once the `proxy` backend turns out to be byway."""
    if "proxy" not in (jax.config.jax_platforms or "") or "proxy" in xla_bridge._backends:
        return
    stock = xla_bridge._backend_factories.get("proxy")
    make = stock.factory if stock else _make_client
    if not isinstance(make, _Factory):
        backend.register_backend_factory("proxy", _Factory(make), priority=-1)


def switch_to(address: str) -> Callable[[], None]:
    """Makes a cluster JAX's default backend. Returns the function that undoes it."""
    host, _ = _native.parse_address(address)
    variables = {
        "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true",
        "no_grpc_proxy": bypassing_proxy(host),
    }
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
        configure("proxy,cpu", f"grpc://{address}")
        register()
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


def _make_client() -> Any:
    """The factory that JAX has had of its own since 0.11."""
    options = backend.ifrt_proxy.ClientConnectionOptions()
    return backend.ifrt_proxy.get_client(jax.config.read("jax_backend_target"), options)


class _Factory:
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __call__(self) -> Any:
        target = jax.config.read("jax_backend_target")
        if is_from_byway_run():
            # If the cluster of `byway run` has died, the client would retry for minutes.
            _native.Connection(target).close()
        make = self._make
        if is_from_byway_run() or target in _switched_to:
            make = functools.partial(flusher.with_slack, make)
        # It waits for the workers to join, and does not look for Ctrl-C meanwhile.
        client = interruptibly(make)
        if hasattr(client.devices()[0], "byway_worker"):
            _addresses[client] = target
            for mend in _install():
                getattr(mend, "adopt", lambda _: None)(client)
        return client


@functools.cache
def _install() -> list[ModuleType]:
    """Installs each module in this package, once, and gives those that fit this JAX."""
    mends = []
    for module in pkgutil.iter_modules(_mends.__path__, f"{_mends.__name__}."):
        try:
            mend = importlib.import_module(module.name)
            getattr(mend, "install", lambda: None)()
            mends.append(mend)
        except (AttributeError, ImportError) as error:
            _log.warning("%s does not fit jax %s: %s", module.name, jax.__version__, error)
    return mends
