"""Imported by `byway_startup.pth` in each Python under `byway run`, before the script.

A script calls `jax.distributed.initialize` before JAX loads any plugin, so that mend is installed
as soon as JAX has been imported.
"""

from byway._after_import import after_import


def _mend() -> None:
    from byway._mends import distributed

    distributed.install()


after_import("jax", _mend)
