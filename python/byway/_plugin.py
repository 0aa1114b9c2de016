"""JAX's `jax_plugins` entry point, through which a script gets the mends without an import."""

import os

# XLA reads the variable once, when JAX makes its first backend.
first_xla_flags = ""


def initialize() -> None:
    """Called by JAX before it makes its first backend."""
    global first_xla_flags
    from byway._mends import backend, children

    first_xla_flags = os.environ.get("XLA_FLAGS", "")
    children.keep_off_cluster()
    backend.register()
