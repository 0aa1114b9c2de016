"""The arguments of a `jax.experimental.buffer_callback` as copies, which can go to the client."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import ExecutionContext, ExecutionStage

_DLPACK_CPU = 1


@dataclass(frozen=True)
class Context:
    """Stands in for an `ExecutionContext` on a CPU, and raises what that does."""

    no_stream: str
    stage = ExecutionStage.EXECUTE

    @property
    def stream(self) -> int:
        raise jax.errors.JaxRuntimeError(self.no_stream)


class Buffer:
    """Stands in for a `Buffer`. A writeable one is copied back after the call."""

    def __init__(self, original: Any) -> None:
        if original.__dlpack_device__()[0] != _DLPACK_CPU:
            raise RuntimeError("a buffer_callback runs in the client, and cannot reach GPU memory")
        self._array = np.asarray(original).copy()
        self.shape, self.ndim, self.dtype = original.shape, original.ndim, original.dtype
        self.writeable: bool = original.writeable

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        self._array.flags.writeable = self.writeable
        return np.asarray(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


def detach(args: Sequence[Any]) -> Sequence[Any]:
    """Copies of a buffer callback's arguments. Those of any other callback stay as they are."""
    if not args or not isinstance(args[0], ExecutionContext):
        return args
    try:
        reason = f"stream {args[0].stream} belongs to a worker"
    except jax.errors.JaxRuntimeError as error:
        reason = str(error)
    return [Context(reason), *map(Buffer, args[1:])]


def inputs(args: Sequence[Any]) -> list[Any] | None:
    """The values that a buffer callback only reads, or `None` for any other callback."""
    if not args or not isinstance(args[0], ExecutionContext):
        return None
    return [np.asarray(buffer) for buffer in args[1:] if not buffer.writeable]


def outputs(args: Sequence[Any]) -> list[Any] | None:
    """The buffers that a buffer callback fills, or `None` for any other callback."""
    if not args or not isinstance(args[0], ExecutionContext | Context):
        return None
    return [buffer for buffer in args[1:] if buffer.writeable]
