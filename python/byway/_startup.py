"""Imported by `byway_startup.pth` in each Python under `byway run`, before the script.

A script may call a patched function, such as `jax.distributed.initialize`, before JAX loads any
plugin. So the patches are installed as soon as JAX has been imported.
"""

from byway._patches import _installer

_installer.install()
