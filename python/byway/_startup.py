"""Imported by `byway_startup.pth` in each Python under `byway run`, before the script.

A script calls `jax.distributed.initialize` before JAX loads any plugin, so that mend is installed
as soon as JAX has been imported.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterJax:
    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "jax" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._stock
        self._stock.exec_module(module)
        from byway._mends import distributed

        distributed.install()


sys.meta_path.insert(0, _AfterJax())
