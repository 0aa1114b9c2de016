"""Serves a script's own modules to the workers, which ask for each as they import it.

A module is the script's own unless it is in the standard library or in a `site-packages`.
"""

import ast
import functools
import hashlib
import importlib.util
import os
import pickle
import pkgutil
import sys
import sysconfig
import threading
import weakref
from contextlib import closing, suppress
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from byway import _native, _threads
from byway._envelope import Envelope, Manifest, Module, current_settings
from byway._native import Session
from byway._patches import backend, output

# The largest file that goes along with a module which names it, unless it is a library.
_DATA_BYTES = 8 << 20

_servers: "weakref.WeakKeyDictionary[Any, Server]" = weakref.WeakKeyDictionary()
_opening = threading.Lock()


def import_on_workers(*modules: str | os.PathLike[str] | ModuleType) -> None:
    client = jax.devices()[0].client
    if backend.address_of(client) is None:
        raise _native.ClusterError(
            "JAX is not using a byway cluster: call byway.start or byway.connect first"
        )
    for module in modules:
        of(client).import_on_workers(module)
    output.drain()


def of(client: Any) -> "Server":
    with _opening:
        if client not in _servers:
            _servers[client] = server = Server(backend.session_of(client))
            weakref.finalize(client, server.close).atexit = False
        return _servers[client]


class Server:
    """One session's. All its workers get the same text of a module, also if the file changes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._owner = _native.Connection(session.address)
        self._queue = self._owner.open_callback_queue()
        session.serve_modules(self._queue)
        self._served: dict[str, Module | None] = {}
        self._files: dict[str, bytes] = {}
        # By these a reload is noticed.
        self._specs: dict[str, object] = {}
        self._generation = 0
        # Where the modules of `import_on_workers` are, beside `sys.path`.
        self._roots: list[str] = []
        # Those that it was given as files, whose names need not be identifiers.
        self._file_names: set[str] = set()
        _threads.start("modules", self._serve)

    def manifest(self) -> Manifest:
        loaded = {name: _spec_of(name) for name in list(self._served) if name in sys.modules}
        if any(self._specs.setdefault(name, spec) is not spec for name, spec in loaded.items()):
            self._served, self._specs, self._generation = {}, {}, self._generation + 1
        # An editable install may be on no path.
        specs = ((name, _spec_of(name)) for name in list(sys.modules) if "." not in name)
        names = {
            name for name, spec in specs if spec and spec.has_location and _is_own(spec.origin)
        }
        for root in filter(_is_own, [os.path.abspath(root) for root in (*sys.path, *self._roots)]):
            with suppress(OSError):
                stems = (entry.partition(".") for entry in os.listdir(root))
                names |= {
                    stem for stem, _, kind in stems if kind in ("", "py") or kind[-2:] == "so"
                }
        names = {name for name in names if name.isidentifier()} - {"__main__"}
        return Manifest(self._queue, frozenset(names | self._file_names), self._generation)

    def import_on_workers(self, module: str | os.PathLike[str] | ModuleType) -> None:
        name = module.__name__ if isinstance(module, ModuleType) else os.fspath(module)
        root = Path.cwd()
        if name.endswith(".py") or os.sep in name or isinstance(module, os.PathLike):
            path = Path(name).expanduser().absolute()
            if not path.exists():
                raise _native.ClusterError(f"the workers cannot import {name}: there is no {path}")
            root, name = path.parent, path.stem
            self._file_names.add(name)
        if str(root) not in self._roots:
            self._roots.append(str(root))
        served = set(self._served)
        try:
            request = Envelope(current_settings(), self.manifest(), name.encode())
            self._session.import_on_workers(request.encode())
        except _native.ClusterError:
            # The user may correct these files and try again.
            self._served = {k: v for k, v in self._served.copy().items() if k in served}
            raise

    def close(self) -> None:
        self._owner.close()

    def _serve(self) -> None:
        address = self._session.address
        with suppress(_native.ClusterError), closing(_native.Connection(address)) as link:
            while True:
                number, request = link.take_callback(self._queue)
                try:
                    kind, name = pickle.loads(request or b"")
                    answer = None, self._files[name] if kind == "file" else self._describe(name)
                except Exception as error:  # noqa: BLE001
                    answer = f"{type(error).__name__}: {error}", None  # type: ignore[assignment]
                link.answer_callback(self._queue, number, pickle.dumps(answer), is_void=False)

    def _describe(self, name: str) -> Module | None:
        if self._served.get(name) is None:
            self._served[name] = self._read(self._find(name))
            if name in sys.modules:
                self._specs[name] = _spec_of(name)
        return self._served[name]

    def _find(self, name: str) -> ModuleSpec | None:
        """Imports nothing, not even a parent."""
        if spec := _spec_of(name):
            return spec
        parent = name.rpartition(".")[0]
        if not parent and name not in sys.modules and (spec := importlib.util.find_spec(name)):
            return spec
        package = self._find(parent) if parent else None
        folders = (package and package.submodule_search_locations or ()) if parent else self._roots
        finders = filter(None, map(pkgutil.get_importer, folders))
        return next(filter(None, (finder.find_spec(name) for finder in finders)), None)

    def _read(self, spec: ModuleSpec | None) -> Module | None:
        if spec is None:
            return None
        folders = spec.submodule_search_locations
        folders = None if folders is None else [os.path.abspath(folder) for folder in folders]
        if not spec.has_location or spec.origin is None:
            return (
                Module(None, None, folders, {}) if folders and all(map(_is_own, folders)) else None
            )
        path = Path(os.path.abspath(spec.origin))
        is_code = path.name.endswith((".py", *EXTENSION_SUFFIXES))
        if not (is_code and _is_own(str(path)) and path.is_file()):
            return None
        source = path.read_bytes() if path.suffix == ".py" else None
        files = {str(file): file.read_bytes() for file in _named_files(path.parent, source or b"")}
        files[str(path)] = path.read_bytes() if source is None else source
        digests = {file: hashlib.sha256(data).hexdigest() for file, data in files.items()}
        self._files |= {digests[file]: data for file, data in files.items()}
        return Module(str(path), source, folders, digests)


def _spec_of(name: str) -> ModuleSpec | None:
    """Asking a lazy module for an attribute would load it."""
    try:
        spec = object.__getattribute__(sys.modules[name], "__spec__")
    except (KeyError, AttributeError):
        return None
    return spec if isinstance(spec, ModuleSpec) else None


@functools.cache
def _is_own(path: str | None) -> bool:
    place = Path(path or "")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(place.parts)
    return not is_installed and not place.is_relative_to(sysconfig.get_path("stdlib"))


def _named_files(folder: Path, source: bytes) -> set[Path]:
    """The files that a module's strings name: beside it, or in a folder that they name too."""
    try:
        values = (node.value for node in ast.walk(ast.parse(source)) if type(node) is ast.Constant)
        names = {v for v in values if isinstance(v, str) and v and not os.path.isabs(v)}
    except (SyntaxError, ValueError):
        return set()
    folders = [folder, *(folder / name for name in names if os.path.isdir(folder / name))]
    paths = {Path(os.path.abspath(f / name)) for f in folders for name in names if "." in name}
    files = (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))
    return {path for path in files if ".so" in path.suffixes or path.stat().st_size <= _DATA_BYTES}
