"""Orbax on `s3://`, which it takes for a relative path on the local disk.

A step is committed as in Google's buckets, by a last file, since a store cannot rename a folder.
TensorStore gets the endpoint, the region and the keys that the workers use.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

from orbax.checkpoint._src.path import atomicity, atomicity_defaults

from byway import _native
from byway._checkpoints.persistence import is_s3

# TensorStore knows no single sign-on, so it reads the keys from this file, which is in memory. The
# path never changes, since TensorStore merges indexes only within one store of the same spec.
_KEYS = os.memfd_create("byway-s3-keys")
_keys_lock = threading.Lock()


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
    return "s3:/" + stock(path.removeprefix("s3:/")) if is_s3(path) else stock(path)


def get_kvstore_for_gcs(stock: Callable[[Any], Any], ckpt_path: Any) -> Any:
    if not is_s3(ckpt_path):
        return stock(ckpt_path)
    bucket, _, key = os.fspath(ckpt_path).removeprefix("s3://").partition("/")
    endpoint, region, keys = _native.s3_access(bucket)
    credentials = {"type": "profile", "profile": "default", "config_file": os.devnull}
    return {
        "driver": "s3",
        "bucket": bucket,
        "path": key,
        "aws_region": region,
        # Else it asks for a new file with an empty `If-Match`. Stores other than Amazon's refuse
        # that, and TensorStore tries again for ever.
        "use_conditional_write": True,
        "aws_credentials": credentials | {"credentials_file": _publish(*keys)},
        **({"endpoint": endpoint.rstrip("/")} if endpoint else {}),
    }


def _publish(key: str, secret: str, token: str | None) -> str:
    """Replaces the file of keys at once and whole, and gives its path."""
    lines = ["[default]", f"aws_access_key_id = {key}", f"aws_secret_access_key = {secret}"]
    lines += [f"aws_session_token = {token}"] if token else []
    with _keys_lock, open(os.memfd_create("byway-s3-keys"), "w") as file:
        print(*lines, sep="\n", file=file, flush=True)
        os.dup2(file.fileno(), _KEYS, inheritable=False)
    return f"/proc/self/fd/{_KEYS}"
