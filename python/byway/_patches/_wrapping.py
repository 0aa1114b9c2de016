"""Puts a wrapper in the place of a name, so that every reference to that name reaches it."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any


class MisfitError(Exception):
    """The installed library is not what a wrapper was written for."""


def check(target: str, wrapper: Callable[..., Any], caller: str | None) -> None:
    """Raises `MisfitError` unless `wrapper` can stand in for the name, and `caller` uses it."""
    _, name, stock = _find(target)
    if isinstance(stock, FunctionType):
        expected, actual = _positional(wrapper)[1:], _positional(stock)
        if expected != actual[: len(expected)]:
            raise MisfitError(f"{target} takes ({', '.join(actual)}), not ({', '.join(expected)})")
    if caller is not None:
        function = inspect.unwrap(_find(caller)[2])
        if not isinstance(function, FunctionType) or name not in _names(function.__code__):
            raise MisfitError(f"{caller} does not call {target}")


def wrap(target: str, wrapper: Callable[..., Any]) -> None:
    """Has each call of the name go to `wrapper(stock, ...)`.

    A name that is a module is replaced by `wrapper(stock)`.
    """
    owner, name, stock = _find(target)
    if isinstance(stock, ModuleType):
        setattr(owner, name, wrapper(stock))
    elif isinstance(stock, FunctionType):
        _redirect(stock, wrapper)
    else:
        _rebind(owner, name, stock, wrapper)


def _redirect(function: FunctionType, wrapper: Callable[..., Any]) -> None:
    """Changes the function's code, which also reaches `from` imports, tables and closures."""
    code = function.__code__
    stock = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    stock.__kwdefaults__ = function.__kwdefaults__
    vars(stock).update(vars(function))
    # A function only takes code that has as many free variables as its own.
    free = ", ".join(code.co_freevars)
    is_async = inspect.iscoroutinefunction(function)
    source = f"""
def enclosing({free}):
    {"async " * is_async}def patched(*args, _byway_wrapper, **kwargs):
        {f"nonlocal {free}" if free else ""}
        return {"await " * is_async}_byway_wrapper(*args, **kwargs)
    return patched.__code__
"""
    names: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), names)  # noqa: S102
    forwarding = names["enclosing"](*code.co_freevars)
    function.__kwdefaults__ = {"_byway_wrapper": functools.partial(wrapper, stock)}
    function.__code__ = forwarding.replace(co_name=code.co_name, co_qualname=code.co_qualname)
    vars(function)["__wrapped__"] = stock


def _rebind(owner: Any, name: str, stock: Any, wrapper: Callable[..., Any]) -> None:
    """A function of jaxlib has no code to change, so it is replaced in each module that has it."""

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    for method in ("cache_clear", "cache_info"):
        if hasattr(stock, method):
            setattr(patched, method, getattr(stock, method))
    setattr(owner, name, patched)
    # Asking a lazy module for its attributes would load it.
    plain = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    for names in map(vars, plain if isinstance(owner, ModuleType) else ()):
        names.update({key: patched for key, value in list(names.items()) if value is stock})


def _find(target: str) -> tuple[Any, str, Any]:
    """What holds a name, the name's last part, and its value."""
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    try:
        owner = functools.reduce(getattr, parents, importlib.import_module(module))
        return owner, name, getattr(owner, name)
    except (AttributeError, ImportError):
        raise MisfitError(f"there is no {target}") from None


def _positional(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
