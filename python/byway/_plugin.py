"""JAX's `jax_plugins` entry point, through which a script gets the patches without an import."""

import os

# XLA reads the variable once, when JAX makes its first backend.
first_xla_flags = ""


def initialize() -> None:
    """Called by JAX before it makes its first backend."""
    global first_xla_flags
    import jax

    from byway._patches import _installer

    first_xla_flags = os.environ.get("XLA_FLAGS", "")
    if "proxy" in (jax.config.jax_platforms or ""):
        _installer.install()
