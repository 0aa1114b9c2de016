"""Folders in S3 as Orbax needs them. It reaches them through etils, and etils through s3fs.

S3 has no folders, so an empty one exists only in the memory of the script that made it. s3fs would
also remember listings that the workers' files outdate, create a bucket whose name was mistyped, and
read the name of a file or folder that it moves or removes as a pattern.
"""

import importlib.util
import itertools
import os
from collections.abc import Callable
from typing import Any

from etils.epath import backend as backends

from byway._checkpoints.s3 import is_s3

# The file by which Orbax commits a step.
_COMMIT = "commit_success.txt"

# The most keys that S3 deletes in one request.
_BATCH = 1000

_made: set[str] = set()


def fget(stock: Callable[[Any], Any], self: Any) -> Any:
    """etils prefers TensorFlow's file system wherever that is installed, and it has no S3."""
    is_ours = self._uri_scheme == "s3" and importlib.util.find_spec("s3fs")
    return backends.fsspec_backend if is_ours else stock(self)


def fs(stock: Callable[..., Any], self: Any, path: Any) -> Any:
    if not is_s3(path):
        return stock(self, path)
    options: dict[str, Any] = {"use_listings_cache": False}
    # The workers know these two variables, and botocore does not.
    if endpoint := os.environ.get("AWS_ENDPOINT"):
        options["endpoint_url"] = endpoint
    if region := os.environ.get("AWS_REGION"):
        options["config_kwargs"] = {"region_name": region}
    return type(stock(self, path))(**options)


def isdir(stock: Callable[..., bool], self: Any, path: Any) -> bool:
    """Some stores go on listing a folder whose last file is gone."""
    if not is_s3(path):
        return stock(self, path)
    try:
        return os.fspath(path) in _made or _has_files(self.fs(path), path)
    except FileNotFoundError:
        return False


def exists(stock: Callable[..., bool], self: Any, path: Any) -> bool:
    if not is_s3(path):
        return stock(self, path)
    # `isfile` alone would also say no when the store is out of reach.
    return bool(self.isdir(path) or stock(self, path) and self.fs(path).isfile(path))


def listdir(stock: Callable[..., list[str]], self: Any, path: Any) -> list[str]:
    if not is_s3(path):
        return stock(self, path)
    made = {name for parent, name in map(os.path.split, _made.copy()) if parent == os.fspath(path)}
    try:
        # Some tools mark a folder with an empty object, which is listed without a name.
        return sorted(made.union(stock(self, path)) - {""})
    except FileNotFoundError:
        if os.fspath(path) not in _made:
            raise
        return sorted(made)


def makedirs(stock: Callable[..., None], self: Any, path: Any, **options: Any) -> None:
    if not is_s3(path):
        return stock(self, path, **options)
    try:
        is_there = os.fspath(path) in _made or _has_files(self.fs(path), path)
    except OSError as error:
        raise type(error)(f"cannot make {path}: {error}") from error
    if is_there and not options.get("exist_ok"):
        raise FileExistsError(f"{path} is already there")
    names = os.fspath(path).split("/")
    _made.update("/".join(names[:end]) for end in range(3, len(names) + 1))


mkdir = makedirs


def rename(stock: Callable[..., None], self: Any, path: Any, dst: Any) -> None:
    if not (is_s3(path) and is_s3(dst)):
        return stock(self, path, dst)
    if self.exists(dst):
        raise FileExistsError(f"cannot move {path}: {dst} is already there")
    self.replace(path, dst)


def replace(stock: Callable[..., None], self: Any, path: Any, dst: Any) -> None:
    """Copies the commits last, so that a step which is half copied does not count."""
    if not (is_s3(path) and is_s3(dst)):
        return stock(self, path, dst)
    if self.isdir(dst):
        raise IsADirectoryError(f"cannot move {path}: {dst} is already there")
    if not self.isdir(path):
        self.fs(path).cp_file(path, dst)
    commits, others = _files(self.fs(path), path)
    for name in others + commits[::-1]:
        self.fs(path).cp_file(f"{path}/{name}", f"{dst}/{name}")
    self.rmtree(path)


def remove(stock: Callable[..., None], self: Any, path: Any) -> None:
    if not is_s3(path):
        return stock(self, path)
    if not self.fs(path).isfile(path):
        raise FileNotFoundError(f"there is no file {path}")
    self.fs(path).rm_file(path)


def rmtree(stock: Callable[..., None], self: Any, path: Any) -> None:
    """Removes the commits first, so that a step which is half removed does not count."""
    if not is_s3(path):
        return stock(self, path)
    if not self.isdir(path):
        return remove(stock, self, path)
    store = self.fs(path)
    bucket, prefix = _split(path)
    for names in _files(store, path):
        for batch in itertools.batched(names, _BATCH):
            request = {"Objects": [{"Key": prefix + name} for name in batch], "Quiet": True}
            answer = store.call_s3("delete_objects", Bucket=bucket, Delete=request)
            for error in answer.get("Errors", ()):
                raise OSError(f"cannot remove s3://{bucket}/{error['Key']}: {error['Code']}")
    _made.difference_update([name for name in _made.copy() if f"{name}/".startswith(f"{path}/")])


def _split(folder: Any) -> tuple[str, str]:
    bucket, _, prefix = f"{folder}/".removeprefix("s3://").partition("/")
    return bucket, prefix


def _has_files(store: Any, folder: Any) -> bool:
    """A bucket itself always counts. Raises `FileNotFoundError` if there is no such bucket."""
    bucket, prefix = _split(folder)
    found = store.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
    return bool(found.get("Contents")) or not prefix


def _files(store: Any, path: Any) -> tuple[list[str], list[str]]:
    """The names below a folder: those of Orbax's commits, and the others."""
    folder = f"{path}/".removeprefix("s3://")
    names = [name.removeprefix(folder) for name in store.find(folder) if name.startswith(folder)]
    commits = {name for name in names if os.path.basename(name) == _COMMIT}
    # A step's own commit sorts before those of its items.
    return sorted(commits, key=len), [name for name in names if name not in commits]
