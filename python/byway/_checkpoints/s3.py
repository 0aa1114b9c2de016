"""Gives the client's TensorStore the endpoint, the region and the keys that the workers use."""

import os
import threading
from typing import Any

from byway import _native

# TensorStore knows no single sign-on, so it reads the keys from this file, which is in memory. The
# path never changes, since TensorStore merges indexes only within one store of the same spec.
_KEYS = os.memfd_create("byway-s3-keys")
_keys_lock = threading.Lock()


def is_s3(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("s3://")


def kvstore(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The spec of the key-value store at an `s3://` path."""
    bucket, _, key = os.fspath(path).removeprefix("s3://").partition("/")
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
