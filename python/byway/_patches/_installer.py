"""Installs the listed patches, and stops a script on a cluster if a required one does not fit."""

import functools
import importlib
import logging
from types import ModuleType
from typing import Any

from byway import _native, _patches
from byway._after_import import after_import
from byway._patches import Patch, _wrapping

_installed: list[ModuleType] = []
# The patches that do not fit, with the reason. They matter only once JAX uses a cluster.
_misfits: list[tuple[Patch, str]] = []
_has_cluster = False


@functools.cache
def install() -> None:
    """Installs each patch now, or when the script imports the library that it is for."""
    for patch in _patches.PATCHES:
        after_import(patch.after, functools.partial(_install, patch))


def adopt(client: Any) -> None:
    """Called with each new backend that is a cluster, while JAX holds the lock of its backends."""
    global _has_cluster
    _has_cluster = True
    _report_misfits()
    for module in _installed:
        if hasattr(module, "adopt"):
            module.adopt(client)


def _install(patch: Patch) -> None:
    try:
        module = importlib.import_module(f"{_patches.__name__}.{patch.module}")
        wrappers = {target: getattr(module, _wrapper_name(target)) for target in patch.wraps}
        for target, caller in patch.wraps.items():
            _wrapping.check(target, wrappers[target], caller)
        for target, wrapper in wrappers.items():
            _wrapping.wrap(target, wrapper)
        if hasattr(module, "install"):
            module.install()
        _installed.append(module)
    except (_wrapping.MisfitError, AttributeError, ImportError) as error:
        _misfits.append((patch, str(error)))
        # Without this one, nothing would notice that JAX uses a cluster.
        if _has_cluster or patch.module == "platforms":
            _report_misfits()


def _wrapper_name(target: str) -> str:
    return target.replace(":", ".").rpartition(".")[2].strip("_")


def _report_misfits() -> None:
    for patch, reason in sorted(_misfits, key=lambda misfit: not misfit[0].is_required):
        library = patch.after.partition(".")[0]
        tested = _patches.OTHER_RELEASES.get(library, f"jax {', '.join(_patches.JAX_RELEASES)}")
        message = (
            f"byway's patch `{patch.module}` does not fit the installed {library}: {reason}. "
            f"byway {_native.VERSION} works with {tested}."
        )
        if patch.is_required:
            raise _native.ClusterError(
                f"{message} The script is stopped, since it could get wrong results or lose work."
            )
        logging.getLogger("byway").warning("%s", message)
    _misfits.clear()
