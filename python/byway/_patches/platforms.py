"""A platform's name leads to the cluster's devices, as it would to those devices natively.

JAX files the cluster under `proxy` alone. Here it is also filed under the name of its hardware, and
a script that asks for that platform gets it. On a cluster of CPUs this hides the script's own CPU,
which only `byway.local_cpu` and callbacks still reach.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import config, xla_bridge

from byway import _console
from byway._patches import _installer, backend, children

# The name under which JAX has the local CPU while it uses a cluster.
_LOCAL = "byway_local_cpu"


# It is part of the key of JAX's caches, since it changes where a function runs.
_is_local = config.config_ext.Config(
    "byway_on_local_cpu", False, include_in_jit_key=True, include_in_trace_context=True
)


def local_cpu() -> Any:
    """The first device of this process's own CPU."""
    name = _LOCAL if _LOCAL in xla_bridge.backends() else "cpu"
    return xla_bridge.get_backend(name).local_devices()[0]


@contextmanager
def on_local_cpu() -> Iterator[None]:
    """In this thread, puts the local CPU in the place of `cpu` and of a cluster's CPUs."""
    earlier = _is_local.swap_local(True)
    try:
        yield
    finally:
        _is_local.set_local(earlier)


def backends(stock: Callable[[], Any]) -> Any:
    if not xla_bridge._backends and backend.is_targeted():
        if (reason := children.reason_to_stay_local()) is not None:
            _stay_local(reason)
        else:
            _choose_cluster()
    return stock()


def init_backend(stock: Callable[[str], Any], platform: str) -> Any:
    made = xla_bridge._backends
    if platform != "proxy":
        return made.get(platform) or stock(platform)
    client = backend.connect(functools.partial(stock, platform))
    if backend.address_of(client) is not None:
        local = made.get("cpu") or stock("cpu")
        _installer.adopt(client)
        made[_LOCAL] = local
        made.setdefault(client._raw_platform, client)
        made.setdefault("cpu", local)
    return client


def devices(stock: Callable[..., Any], backend: Any = None) -> Any:
    return stock(_resolve(backend))


def local_devices(
    stock: Callable[..., Any], process_index: Any = None, backend: Any = None, host_id: Any = None
) -> Any:
    return stock(process_index, _resolve(backend), host_id)


def get_default_device(stock: Callable[[], Any]) -> Any:
    return _local_for(stock())


def device_put_impl(stock: Callable[..., Any], x: Any, *, device: Any, **options: Any) -> Any:
    return stock(x, device=_local_for(device), **options)


def _local_for(place: Any) -> Any:
    """A script may have taken a device from `jax.devices("cpu")` to compute on in its callbacks."""
    if not _is_local.value:
        return place
    is_one_device = isinstance(place, jax.sharding.Sharding) and place.num_devices == 1
    device = place._device_assignment[0] if is_one_device else place
    is_remote = isinstance(device, jax.Device) and backend.address_of(device.client) is not None
    return local_cpu() if is_remote and device.platform == "cpu" else place


def _resolve(name: Any) -> Any:
    return local_cpu().client if _is_local.value and name == "cpu" else name


def _choose_cluster() -> None:
    """Puts the cluster in the place of whichever of its platform's names the script has set."""
    asked = jax.config.jax_platforms or ""
    if asked.startswith("proxy"):
        return
    platform = backend.platform_of_target()
    wanted = [
        name for alias in asked.split(",") for name in xla_bridge.expand_platform_alias(alias)
    ]
    if not asked or "proxy" in wanted or platform in wanted:
        jax.config.update("jax_platforms", "proxy,cpu")
    else:
        _console.say(
            f"this process does not use the cluster: jax_platforms is {asked!r}, and the "
            f"cluster's platform is {platform!r}"
        )


def _stay_local(reason: str) -> None:
    if jax.config.jax_platforms != "cpu":
        _console.say(f"this process gets its own CPU and not the cluster, because {reason}")
        jax.config.update("jax_platforms", "cpu")
