"""Orbax on `s3://`, which it takes for a relative path on the local disk.

A step is committed as in Google's buckets, by a last file, since a store cannot rename a folder.
"""

import os
from collections.abc import Callable
from typing import Any

from orbax.checkpoint._src.path import atomicity, atomicity_defaults

from byway._checkpoints.s3 import is_s3, kvstore


def get_default_temporary_path_class(stock: Callable[..., Any], path: Any, **options: Any) -> Any:
    asked = atomicity_defaults._resolve_temporary_path_class_from_options(
        options.get("atomicity_options")
    )
    if is_s3(path) and asked is None:
        return atomicity.CommitFileTemporaryPath
    return stock(path, **options)


get_item_default_temporary_path_class = get_default_temporary_path_class


def use_gcs_driver(stock: Callable[[str], bool], directory: str) -> bool:
    return is_s3(directory) or stock(directory)


def normalize_path(stock: Callable[[str], str], path: str) -> str:
    if is_s3(path):
        return "s3:/" + stock(path.removeprefix("s3:/"))
    # After a symbolic link, dropping `..` from the text would lead to another folder.
    return stock(os.path.realpath(path) if path.startswith("/") and "/../" in path else path)


def get_kvstore_for_gcs(stock: Callable[[Any], Any], ckpt_path: Any) -> Any:
    return kvstore(ckpt_path) if is_s3(ckpt_path) else stock(ckpt_path)
