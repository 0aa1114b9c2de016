"""Hugging Face's safetensors, read and written by the workers.

A path is a safetensors file or an index of them, under any name, or else a model's folder. It may
also be an `s3://` or `gs://` URL. All workers must be able to reach it.
"""

import json
import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from byway import _native
from byway._checkpoints import persistence, settings
from byway._checkpoints.persistence import Entry
from byway._patches import backend

__all__ = ["describe", "load", "save"]


def describe(path: str | os.PathLike[str]) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape and dtype of each stored tensor.

    Raises:
        ClusterError: There is no readable model at `path`, or JAX is not on a byway cluster.
    """
    with closing(_native.Connection(_address())) as connection:
        reply = connection.describe_safetensors(_locate(path))
    return {
        name: jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype))
        for name, (dtype, shape) in json.loads(reply).items()
    }


def load(
    path: str | os.PathLike[str],
    targets: Mapping[str, jax.ShapeDtypeStruct | jax.Array] | Sharding | None = None,
    *,
    dtype: DTypeLike | None = None,
    resize: bool = False,
) -> dict[str, jax.Array]:
    """Has each worker read its own slices of a model.

    Args:
        path: The model.
        targets: The tensors to load, each with the shape, dtype and sharding that it is to have.
            Or one sharding for all that are stored. Without a sharding, a tensor is replicated.
        dtype: If given, what all floating-point tensors are cast to.
        resize: Whether a tensor of another shape is cut or padded with zeros, and not refused.

    Raises:
        JaxRuntimeError: A tensor is missing, damaged or of another shape. The message names it.
    """
    _address()
    common = targets if isinstance(targets, Sharding) else _replicated(jax.devices())
    if targets is None or isinstance(targets, Sharding):
        targets = describe(path)
    entries = []
    for name, target in targets.items():
        is_float = jnp.issubdtype(target.dtype, np.floating)
        wanted = jax.dtypes.canonicalize_dtype(
            target.dtype if dtype is None or not is_float else dtype
        )
        sharding = _checked(name, target.sharding or common)
        entries.append(Entry(name, target.shape, np.dtype(wanted), sharding, {"resize": resize}))
    location, timeout = _locate(path), settings.timeout_seconds()
    arrays = persistence.read(location, entries, "safetensors", timeout)
    return dict(zip(targets, arrays, strict=True))


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, jax.Array],
    *,
    metadata: Mapping[str, str] | None = None,
    file_bytes: int = 5 * 10**9,
) -> None:
    """Has the workers write a model, and returns once it is durable. It replaces none.

    Args:
        path: A name that ends in `.safetensors` for one file, or else a folder. A model that takes
            several files there gets an index, and the workers share the files out.
        tensors: The arrays by name.
        metadata: Text for the files' headers.
        file_bytes: The size past which a folder's model goes on in another file.

    Raises:
        JaxRuntimeError: The model could not be written, or there is one at `path` already.
    """
    _address()
    if not tensors:
        raise ValueError("there are no tensors to save")
    if file_bytes < 1:
        raise ValueError(f"file_bytes must be 1 or more, not {file_bytes}")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, jax.Array):
            raise TypeError(f"tensors must map names to JAX arrays, not {name!r} to {type(tensor)}")
        if jnp.issubdtype(tensor.dtype, jax.dtypes.prng_key):
            raise TypeError(f"{name!r} is a PRNG key: save its jax.random.key_data")
    arrays = dict(tensors)
    # One program writes the whole model, and all its arguments must have as many shards.
    spread = (persistence.devices_of(_checked(name, a.sharding)) for name, a in arrays.items())
    devices = max(spread, key=len)
    for name, array in arrays.items():
        if len(array.sharding.device_set) < len(devices):
            arrays[name] = jax.device_put(array, _replicated(devices))
    location, file = persistence.resolve(path), None
    if location.lower().endswith(".safetensors"):
        location, file = os.path.split(location)
    layout = {
        "file": file,
        "file_bytes": int(file_bytes),
        "metadata": list((metadata or {}).items()),
    }
    entries = [Entry(name, a.shape, a.dtype, a.sharding) for name, a in arrays.items()]
    timeout = settings.timeout_seconds()
    persistence.write(location, entries, list(arrays.values()), {"safetensors": layout}, timeout)()


def _locate(path: str | os.PathLike[str]) -> str:
    """Hugging Face's cache keeps a file as a blob, and links to it under its name from a snapshot.
    Only there is an index beside the files that it names."""
    location = persistence.resolve(path)
    blob = Path(location)
    if blob.parent.name != "blobs" or not os.path.isfile(blob):
        return location
    links = sorted(
        blob.parent.parent.glob("snapshots/**/*.json"), key=lambda link: -link.lstat().st_mtime
    )
    return next((str(link) for link in links if link.resolve() == blob.resolve()), location)


def _address() -> str:
    if (address := backend.address_of(jax.devices()[0].client)) is None:
        raise _native.ClusterError(
            "JAX is not on a byway cluster: use `byway run`, `byway.start` or `byway.connect`"
        )
    return address


def _checked(name: str, sharding: Sharding) -> Sharding:
    if not backend.is_on_cluster(sharding):
        raise ValueError(f"the devices of {name!r} are not those of the cluster")
    return sharding


def _replicated(devices: object) -> Sharding:
    return NamedSharding(Mesh(np.array(devices), ("devices",)), P())
