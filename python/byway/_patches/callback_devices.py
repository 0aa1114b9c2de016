"""Tells apart the calls that the devices of a `shard_map` make of one callback.

A replay answers each call as it was answered before, and knows it by its arguments. Devices with
equal arguments could get each other's answers. So a callback that returns something takes the
device's number as one more argument, which the script's function never sees.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import sharding_impls
from jax._src.lib.mlir.dialects import hlo  # type: ignore[attr-defined]

from byway._patches import backend

_NUMBER = jax.core.ShapedArray((), np.dtype(np.uint32))


def emit_python_callback(
    stock: Callable[..., Any],
    ctx: Any,
    callback: Callable[..., Any],
    token: Any,
    operands: Sequence[Any],
    operand_avals: Sequence[Any],
    result_avals: Sequence[Any],
    **options: Any,
) -> Any:
    if not result_avals or not _runs_on_each_device(ctx):
        return stock(ctx, callback, token, operands, operand_avals, result_avals, **options)
    return stock(
        ctx.replace(avals_in=[*ctx.avals_in, _NUMBER]),
        lambda *args: callback(*args[:-1]),
        token,
        [*operands, hlo.partition_id()],
        [*operand_avals, _NUMBER],
        result_avals,
        **options,
    )


def buffer_callback_lowering(
    stock: Callable[..., Any],
    ctx: Any,
    *operands: Any,
    callback: Callable[..., Any],
    in_tree: Any,
    **options: Any,
) -> Any:
    if not _runs_on_each_device(ctx):
        return stock(ctx, *operands, callback=callback, in_tree=in_tree, **options)

    def without_number(context: Any, outputs: Any, *leaves: Any) -> Any:
        args, kwargs = jax.tree.unflatten(in_tree, leaves[:-1])
        return callback(context, outputs, *args, **kwargs)

    return stock(
        ctx.replace(avals_in=[*ctx.avals_in, _NUMBER]),
        *operands,
        hlo.partition_id(),
        callback=without_number,
        in_tree=jax.tree.structure(((0,) * (len(operands) + 1), {})),
        **options,
    )


def _runs_on_each_device(ctx: Any) -> bool:
    axes, client = ctx.module_context.axis_context, ctx.module_context.backend
    return (
        isinstance(axes, sharding_impls.SPMDAxisContext)
        and axes.manual_axes == frozenset(axes.mesh.axis_names)
        and axes.mesh.size > 1
        and client is not None
        and backend.address_of(client) is not None
    )
