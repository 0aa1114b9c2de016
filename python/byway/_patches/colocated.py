"""Colocated Python, whose functions travel without their script's settings, modules and logging
levels, and stay on the workers after the script has dropped them."""

import functools
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jax.experimental.colocated_python import func
from jaxlib import _jax

from byway import _logging, _modules, _native
from byway._envelope import Envelope, current_settings
from byway._patches import backend, effects, pacing

# The logging configuration that the controller has for each backend.
_logging_sent: "weakref.WeakKeyDictionary[Any, _logging.Configuration]" = (
    weakref.WeakKeyDictionary()
)


def make_callable(stock: Callable[..., Any], *args: Any) -> Any:
    """JAX keeps the executables of all functions in one list. This gives each function its own."""
    return func._CachedColocatedFunctionMaker(None).make_callable(*args)


def serialize(stock: Callable[..., bytes], obj: Any) -> bytes:
    """JAX pickles other things too. A function comes in a tuple that ends in its devices."""
    if not (isinstance(obj, tuple) and obj and isinstance(obj[-1], _jax.DeviceList)):
        return stock(obj)
    function, devices = obj[0], obj[-1]
    client = devices[0].client
    if backend.address_of(client) is None:
        return stock(obj)
    try:
        pickled = stock(obj)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        workers = sorted({device.byway_worker for device in devices})
        names = f"worker{'s' * (len(workers) > 1)} {', '.join(map(str, workers))}"
        raise UnpicklableError(f"cannot send {_name(function)} to {names}: {error}") from error
    return Envelope(current_settings(), _modules.of(client).manifest(), pickled).encode()


def compile_to_executable(stock: Callable[..., Any], **parts: Any) -> Any:
    client = parts["devices"][0].client
    if backend.address_of(client) is None:
        return stock(**parts)
    # JAX would keep one for all settings.
    compiled = functools.cache(lambda _: stock(**parts))
    compiled(current_settings())

    def call(*args: Any, **kwargs: Any) -> Any:
        pacing.before_launch(client)
        if (configuration := _logging.current()) != _logging_sent.get(client):
            with suppress(_native.ClusterError):
                backend.session_of(client).set_logging(pickle.dumps(configuration))
            _logging_sent[client] = configuration
        effects.colocated_calls.are_pending = True
        return compiled(current_settings())(*args, **kwargs)

    return call


class UnpicklableError(pickle.PicklingError, TypeError):
    """Pickling raises either of these."""


def _name(function: Any) -> str:
    """The name of the user's function or class, which JAX may have wrapped."""
    code = getattr(
        function if hasattr(function, "__code__") else type(function).__call__, "__code__", None
    )
    if code is None or "colocated_python" not in code.co_filename:
        return str(getattr(function, "__name__", "a colocated function"))
    for cell in getattr(function, "__closure__", None) or ():
        if isinstance(cell.cell_contents, func.FunctionInfo):
            return _name(cell.cell_contents.fun)
    return str(getattr(function, "__name__", "a colocated object"))
