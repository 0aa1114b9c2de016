"""Shards as NumPy arrays, on their way to and from the extension."""

from typing import Any

import ml_dtypes
import numpy as np

from byway._native import SharedBytes

# The name of a dtype, a shape, and the name of a memory kind.
type Spec = tuple[str, list[int], str]

# An owner, and the address and size of memory that is valid and unchanged while the owner lives.
type Lease = tuple[object, int, int]

type NDArray = np.ndarray[Any, Any]


def dtype_named(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def view(spec: Spec, data: SharedBytes) -> NDArray:
    """A shard's dense bytes as a read-only array, without a copy."""
    dtype, shape, _ = spec
    if 0 in shape:
        return np.zeros(shape, dtype_named(dtype))
    return np.asarray(data).view(dtype_named(dtype)).reshape(shape)


def lend_copy(value: Any) -> Lease:
    """A dense, row-major copy of a value, aligned so that XLA can adopt it."""
    value = np.asarray(value)
    memory = np.empty(value.nbytes + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][: value.nbytes]
    aligned.view(value.dtype).reshape(value.shape)[...] = value
    return memory, aligned.ctypes.data, value.nbytes
