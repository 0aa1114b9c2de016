"""Lowers an observation to calls of the saver on every device. `crates/calibration/src/ffi` has it.

Under an Auto mesh nobody knows the tensor's sharding yet, so it is spread evenly over all devices
and each counts its part. Only the extremes of the batch, two integers, are reduced across them.

Nothing is reduced over the axes of a user's `shard_map`. Its devices may take different branches,
and a collective that only some of them reach would wait for ever.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import config, core, sharding_impls
from jax._src import mesh as mesh_lib
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir  # type: ignore[attr-defined]
from jax._src.lib.mlir.dialects import sdy  # type: ignore[attr-defined]
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

# For each axis of a tensor, the mesh axes that split it, the major one first.
type Split = list[tuple[str, ...]]

# Shardy's `PropagationDirection`: shardings flow from the operand to the result only.
_FORWARD = 1


def lower(
    ctx: mlir.LoweringRuleContext, x: Any, index: Any, *, tracks_replicas: bool, **params: Any
) -> Sequence[Any]:
    avals: Any = ctx.avals_in
    tensor, indices = avals
    if tensor.size == 0:
        return []
    mesh = _mesh(ctx.module_context.axis_context, tensor.sharding.mesh)
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    varying = tensor.mat.varying | indices.mat.varying
    replicas = [name for name in mesh.manual_axes if tracks_replicas and name not in varying]
    split = _spread(tensor, indices.ndim, {name: mesh.shape[name] for name in free})
    if free and not mesh.manual_axes:
        whole = sharding_impls.ShardingContext(mesh.size)
        ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=whole))
    if free:
        # Or the model around it would be sharded differently while it is being calibrated.
        forward = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _FORWARD)
        x, index = (sdy.propagation_barrier(value, forward) for value in (x, index))
    plain = [core.ShapedArray(a.shape, a.dtype, sharding=NamedSharding(mesh, P())) for a in avals]
    observe = functools.partial(_observe, mesh=mesh, split=split, replicas=replicas, **params)
    with jax.sharding.use_abstract_mesh(mesh), config._check_vma(False):
        mlir.lower_fun(observe)(ctx.replace(avals_in=plain), x, index)
    return []


def _mesh(context: Any, own: Any) -> Any:
    """All devices of the program, with every axis Auto that is not Manual."""
    if isinstance(context, sharding_impls.SPMDAxisContext):
        sizes, manual = dict(context.mesh.shape), context.manual_axes
        if math.prod(sizes[name] for name in manual) == 1 < context.mesh.size:
            # JAX does not tell XLA of a `shard_map` over one device.
            manual = frozenset()
    elif context.num_devices == 1:
        return mesh_lib.empty_abstract_mesh
    elif own.size == context.num_devices:
        sizes, manual = dict(own.shape), frozenset()
    else:
        sizes, manual = {"byway_devices": context.num_devices}, frozenset()
    types = tuple(AxisType.Manual if name in manual else AxisType.Auto for name in sizes)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), types)


def _spread(tensor: Any, leading: int, sizes: dict[str, int]) -> Split:
    """Keeps the sharding in a tensor's type, and gives each other mesh axis an axis to split.

    The guess is the usual layout, which needs no exchange: the first mesh axis splits the batch,
    and the others the features. The `leading` axes, which the index shares, are never padded.
    """
    shape = _with_own_axis(tensor.shape, leading)
    known = [() if p is None else p if isinstance(p, tuple) else (p,) for p in tensor.sharding.spec]
    split = [tuple(name for name in names if name in sizes) for names in known]
    split += [()] * (len(shape) - len(split))

    def growth(axis: int, size: int) -> float:
        parts = size * math.prod(sizes[name] for name in split[axis])
        padded = -(-shape[axis] // parts) * parts
        return math.inf if axis < leading and padded > shape[axis] else padded / shape[axis]

    for position, (name, size) in enumerate(sizes.items()):
        if not any(name in names for names in split):
            axes = range(len(shape))[:: 1 if position == 0 else -1]
            split[min(axes, key=lambda axis: (growth(axis, size), len(split[axis])))] += (name,)
    return split


def _with_own_axis(shape: tuple[int, ...], leading: int) -> tuple[int, ...]:
    return shape if len(shape) > leading else (*shape, 1)


def _observe(
    x: jax.Array,
    index: jax.Array,
    *,
    mesh: Any,
    split: Split,
    replicas: list[str],
    sink: int,
    bins: int,
    name: str,
    axis: int | None,
    indexed: bool,
    is_staged: bool = False,
) -> list[Any]:
    shape, leading = _with_own_axis(x.shape, index.ndim), index.ndim
    common = {"sink": np.int64(sink), "name": name, "indexed": np.int64(indexed)}
    call = functools.partial(
        _call, "byway_calibration_staged" if is_staged else "byway_calibration"
    )
    sharers = tuple(name for names in split[leading:] for name in names)

    def on_device(shard: jax.Array, index: jax.Array) -> None:
        starts = [_position(names) * size for names, size in zip(split, shard.shape, strict=True)]
        extents = jnp.clip(np.array(shape, np.int32) - jnp.stack(starts), 0, np.array(shard.shape))
        keys = call("count", jax.ShapeDtypeStruct((*index.shape, 2), np.int32))(
            shard,
            index,
            _is_first(replicas),
            extents.astype(np.int32),
            starts[axis or 0],
            axis=np.int64(-1 if axis is None else axis),
            channels=np.int64(shape[axis or 0]),
            bins=np.int64(bins),
            **common,
        )
        whole = jax.lax.pmax(keys, sharers) if sharers else keys
        call("end_batch", ())(whole, index, _is_first([*replicas, *sharers]), **common)

    parts = [math.prod(mesh.shape[name] for name in names) for names in split]
    padding = [(0, -size % count, 0) for size, count in zip(shape, parts, strict=True)]
    x = jax.lax.pad(x.reshape(shape), np.array(np.nan, x.dtype), padding)
    if free := frozenset(name for names in split for name in names):
        specs = P(*split), P(*split[:leading])
        jax.shard_map(on_device, in_specs=specs, out_specs=None, axis_names=free, check_vma=False)(
            x, index
        )
    else:
        on_device(x, index)
    return []


def _call(saver: str, operation: str, results: Any) -> Any:
    return jax.ffi.ffi_call(f"{saver}_{operation}", results, has_side_effect=True)


def _position(names: Sequence[str]) -> jax.Array:
    return jax.lax.axis_index(tuple(names)) if names else jnp.zeros((), np.int32)


def _is_first(names: Sequence[str]) -> jax.Array:
    return (_position(names) == 0).astype(np.int32)
