"""Compiling on the cluster, with the script's flags and with stand-ins for its callbacks."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from byway._patches import backend as backends
from byway._patches import callbacks, children, flags


def backend_compile_and_load(
    stock: Callable[..., Any],
    backend: Any,
    module: Any,
    executable_devices: Any,
    options: Any,
    host_callbacks: Sequence[Any],
) -> Any:
    if backends.address_of(backend) is None:
        return stock(backend, module, executable_devices, options, host_callbacks)
    children.refuse_if_inherited(backend)

    def load(options: Any) -> Any:
        while True:
            try:
                return stock(backend, module, executable_devices, options, ())
            except jax.errors.JaxRuntimeError as error:
                # Ctrl-C frees the main thread by cancelling all of the session's compiles.
                is_main = threading.current_thread() is threading.main_thread()
                if is_main or not str(error).startswith("CANCELLED: Ctrl-C"):
                    raise

    with_callbacks = functools.partial(callbacks.compile_with, backend, host_callbacks, load)
    return flags.compile_with(backend, module, with_callbacks if host_callbacks else load, options)
