"""`observe`, and the sink that it counts into."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from byway.calibration import _primitive
from byway.calibration._statistics import full_name

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


@dataclass(frozen=True)
class Sink:
    """A calibration as tracing sees it."""

    id: int
    num_bins: int
    # The number of channels that each name was first traced with, or None without an axis.
    channels: dict[str, int | None] = field(default_factory=dict, compare=False)


# This thread's sink. It is part of the key of JAX's caches, so a change makes JAX trace anew.
current = jax.make_user_context(None)


def observe[T](
    x: T, name: str, *, axis: int | None = None, index: jax.typing.ArrayLike | None = None
) -> T:
    """Returns `x`. Inside a `Calibration`, it also counts the values of `x` under `name`.

    Args:
        x: An array of float32, bfloat16 or float16.
        name: All calls with one name are counted together.
        axis: An axis of channels, whose extremes are also kept one by one.
        index: An integer, which may be traced, to tell scanned layers apart. The values are then
            counted under `f"{name}[{index}]"`.
    """
    sink: Sink | None = current.value
    if sink is None:
        return x
    if not isinstance(name, str):
        raise TypeError(f"observe(x, name) takes a str as its name, not {type(name).__name__}")
    if not name or not name.isprintable():
        raise ValueError(f"an observed name must be printable text, not {name!r}")
    aval = _typeof(x, f"the value observed as {name!r}")
    if aval.dtype not in _DTYPES:
        raise TypeError(f"{name!r} is {aval.dtype}; observe takes float32, bfloat16 and float16")
    if aval.sharding.spec.unreduced or aval.mat.unreduced:
        raise ValueError(f"{name!r} is an unreduced sum; observe it after the reduction")
    if axis is not None:
        axis = np.lib.array_utils.normalize_axis_index(axis, aval.ndim, f"observing {name!r}")
    if index is not None:
        position = _typeof(index, f"the index of {name!r}")
        if position.shape or not jnp.issubdtype(position.dtype, jnp.integer):
            raise TypeError(
                f"the index of {name!r} must be one integer, not {position.str_short()}"
            )
        if isinstance(index, int | np.integer):
            name, index = full_name(name, int(index)), None
    channels = None if axis is None else aval.shape[axis]
    if aval.size and (known := sink.channels.setdefault(name, channels)) != channels:
        raise ValueError(
            f"{name!r} is observed with {channels or 'no'} channels here, and with "
            f"{known or 'no'} channels elsewhere; give the two different names"
        )
    _primitive.bind(x, index, sink=sink.id, bins=sink.num_bins, name=name, axis=axis)
    return x


def _typeof(value: object, what: str) -> jax.core.ShapedArray:
    try:
        aval = jax.typeof(value)
    except TypeError:
        aval = None
    if not isinstance(aval, jax.core.ShapedArray):
        raise TypeError(f"{what} must be an array, not {type(value).__name__}")
    return aval
