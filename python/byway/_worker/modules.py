"""Imports a script's own modules on a worker, from the client that has them.

A module whose files are the same on this machine keeps its path, and any other is copied into a
temporary folder. Each session has its own modules, which leave `sys.modules` when it ends, or for
as long as another session that uses the same names has the turn.
"""

import functools
import hashlib
import importlib.util
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from byway import _native
from byway._envelope import Manifest, Module


class Importer:
    """The finder of all sessions. Only `find_spec` may be called from several threads at once."""

    def __init__(self, place: _native.Place, caller: Callable[[], int | None]) -> None:
        self._place = place
        self._caller = caller
        self._pid = os.getpid()
        self._manifests: dict[int, Manifest] = {}
        # The session whose module of each top-level name is in `sys.modules`.
        self._owners: dict[str, int] = {}
        self._set_aside: dict[int, dict[str, dict[str, ModuleType]]] = {}
        # On `sys.path` for the processes that a data loader spawns.
        self._roots: dict[str, set[int]] = {}
        # A process can load a library only once.
        self._libraries: dict[str, str] = {}
        self._latest: int | None = None
        sys.meta_path.insert(0, self)

    def learn(self, session: int, manifest: Manifest) -> None:
        known = self._manifests.get(session, manifest)
        if manifest.generation > known.generation:
            self._forget(session)
        generation = max(known.generation, manifest.generation)
        self._manifests[session] = Manifest(
            manifest.queue, known.names | manifest.names, generation
        )

    def give_turn(self, session: int) -> None:
        if (manifest := self._manifests.get(session)) is None:
            return
        self._latest = session
        for name, owner in list(self._owners.items()):
            if owner != session and name in manifest.names:
                self._set_aside.setdefault(owner, {})[name] = self._remove(name)
        for name, modules in self._set_aside.pop(session, {}).items():
            self._owners[name] = session
            sys.modules.update(modules)

    def end_session(self, session: int) -> None:
        self._forget(session)
        self._manifests.pop(session, None)
        for root, users in list(self._roots.items()):
            users.discard(session)
            if not users:
                del self._roots[root]
                sys.path[:] = [entry for entry in sys.path if entry != root]
        if not self._manifests and _copies.cache_info().currsize:
            for entry in _copies().iterdir():
                shutil.rmtree(entry, ignore_errors=True)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        top = name.partition(".")[0]
        is_foreign = top in sys.modules and top not in self._owners
        session = self._owners.get(top) or self._caller() or self._latest
        manifest = self._manifests.get(session or 0)
        if manifest is None or top not in manifest.names or is_foreign or os.getpid() != self._pid:
            return None
        assert session is not None
        module: Module | None = self._ask(manifest, "module", name)
        if module is None:
            return None
        base = self._lay_out(manifest, module)
        folders = module.folders and [_under(base, folder) for folder in module.folders]
        self._owners[top] = session
        if module.path is None:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = folders
            return spec
        path = _under(base, module.path)
        self._add_root(session, Path(path).parents[name.count(".") + (folders is not None)])
        loader = None if module.source is None else _Loader(name, path, module.source)
        return importlib.util.spec_from_file_location(
            name, path, loader=loader, submodule_search_locations=folders
        )

    def _lay_out(self, manifest: Manifest, module: Module) -> Path:
        """Sees to it that a module's files are here. Gives the folder that stands for `/`."""
        for path, digest in module.files.items():
            if ".so" in Path(path).suffixes and self._libraries.setdefault(path, digest) != digest:
                raise ImportError(
                    f"{path} has changed since this worker loaded it: start the cluster again"
                )
        is_here = all(_digest(path) == digest for path, digest in module.files.items())
        if is_here and all(map(os.path.isdir, module.folders or ())):
            return Path("/")
        for path, digest in module.files.items():
            copy = Path(_under(_copies(), path))
            if _digest(str(copy)) != digest:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(self._ask(manifest, "file", digest))
        return _copies()

    def _add_root(self, session: int, root: Path) -> None:
        if str(root) not in sys.path:
            sys.path.append(str(root))
            self._roots[str(root)] = set()
        self._roots.get(str(root), set()).add(session)

    def _ask(self, manifest: Manifest, kind: str, name: str) -> Any:
        try:
            reply = self._place.call_back(manifest.queue, pickle.dumps((kind, name)))
            error, answer = pickle.loads(reply)
        except _native.ClusterError as gone:
            error = str(gone)
        if error is not None:
            raise ImportError(f"cannot get the {kind} {name} from the client: {error}")
        return answer

    def _forget(self, session: int) -> None:
        self._set_aside.pop(session, None)
        for name in [name for name, owner in list(self._owners.items()) if owner == session]:
            self._remove(name)

    def _remove(self, top: str) -> dict[str, ModuleType]:
        del self._owners[top]
        names = [name for name in list(sys.modules) if name.partition(".")[0] == top]
        return {name: sys.modules.pop(name) for name in names}


class _Loader(SourceFileLoader):
    """Runs the client's text, and neither reads nor writes a `.pyc`."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, name: str) -> CodeType:
        return self.source_to_code(self._source, self.path)


@functools.cache
def _copies() -> Path:
    return Path(tempfile.mkdtemp(prefix="byway-modules-"))


def _under(base: Path, path: str) -> str:
    return str(base / path.lstrip("/"))


def _digest(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
