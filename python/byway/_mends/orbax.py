"""Orbax's handlers for `jax.Array`, which pull every byte through the client unless told otherwise.

They are mended when Orbax is imported, so a script that does not use it pays nothing.
"""

import importlib.util
import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ORBAX = "orbax.checkpoint"


def install() -> None:
    if _ORBAX in sys.modules:
        _mend()
    else:
        sys.meta_path.insert(0, _Watcher())


def _mend() -> None:
    try:
        from byway._checkpoints import handler
        from byway._mends import preemption

        handler.install()
        preemption.mend_orbax()
    except (AttributeError, ImportError) as error:
        logging.getLogger("byway").warning(
            "checkpoints will pass through the client, as this Orbax does not fit: %s", error
        )


class _Watcher:
    """A finder that finds nothing of its own, and has Orbax mended once it has been loaded."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _ORBAX or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_mend(module: ModuleType) -> None:
                load(module)
                if module.__name__ == _ORBAX:
                    _mend()

            loader.exec_module = load_and_mend
        return spec
