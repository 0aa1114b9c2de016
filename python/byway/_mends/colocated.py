"""Colocated Python, whose functions travel without their script's settings and modules."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from jax.experimental.colocated_python import func

from byway import _modules
from byway._envelope import Envelope, current_settings
from byway._mends import backend


def install() -> None:
    module: Any = func
    stock_serialize, stock_compile = module._serialize, module._compile_to_executable

    def serialize(parts: tuple[Any, ...]) -> bytes:
        function, devices = parts[0], parts[-1]
        client = devices[0].client
        if backend.address_of(client) is None:
            return bytes(stock_serialize(parts))
        try:
            pickled = stock_serialize(parts)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            workers = sorted({device.byway_worker for device in devices})
            names = f"worker{'s' * (len(workers) > 1)} {', '.join(map(str, workers))}"
            raise UnpicklableError(f"cannot send {_name(function)} to {names}: {error}") from error
        return Envelope(current_settings(), _modules.of(client).manifest(), pickled).seal()

    def compile_to_executable(**parts: Any) -> Callable[..., Any]:
        if backend.address_of(parts["devices"][0].client) is None:
            return stock_compile(**parts)  # type: ignore[no-any-return]
        # JAX would keep one for all settings.
        compiled = functools.cache(lambda _: stock_compile(**parts))
        compiled(current_settings())
        return lambda *args, **kwargs: compiled(current_settings())(*args, **kwargs)

    module._serialize, module._compile_to_executable = serialize, compile_to_executable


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
