"""The NumPy arrays and scalars of an Orbax checkpoint, which TensorStore writes without checksums.

The client writes them with the workers' code instead. TensorStore still reads them, and verifies
the checksums.
"""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from byway import _native
from byway._checkpoints import persistence, settings


async def background_serialize(
    stock: Callable[..., Any],
    self: Any,
    values: Sequence[Any],
    infos: Sequence[Any],
    args: Any = None,
) -> None:
    await asyncio.gather(*(info.await_path_creation() for info in infos))
    if not (infos and args and _is_ours(self, values, infos[0])):
        await stock(self, values, infos, args)
        return
    arrays: list[Any] = []
    for value, info, arg in zip(values, infos, args, strict=True):
        dense = np.asarray(value, arg.dtype, order="C")
        lease = dense, dense.ctypes.data, dense.nbytes
        arrays.append((info.name, dense.dtype.name, dense.shape, arg.chunk_byte_size, lease))
    info, compression = infos[0], infos[0].compression_spec
    level = settings.zstd_level(compression.algorithm, getattr(compression, "level", None))
    layout = bool(info.is_ocdbt_checkpoint), bool(info.use_zarr3), level
    location = persistence.resolve(str(info.parent_dir))
    await asyncio.to_thread(
        _native.save_host_arrays, location, arrays, layout, secrets.randbits(64)
    )


def _is_ours(handler: Any, values: Sequence[Any], info: Any) -> bool:
    return (
        settings.is_enabled()
        and handler._metadata_key is None
        and info.compression_spec.algorithm in ("none", "zstd")
        and persistence.has_storage(str(info.parent_dir))
        and all(_is_of_xla(value.dtype) for value in values)
    )


def _is_of_xla(dtype: np.dtype[Any]) -> bool:
    """NumPy also counts long doubles and spans of time as numbers."""
    is_number = jnp.issubdtype(dtype, np.number) and dtype.char not in "gGm"
    return dtype.isnative and (is_number or dtype == np.bool_)
