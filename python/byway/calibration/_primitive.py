"""The operation behind `observe`, and its rules under JAX's transformations.

It has no result, and an effect keeps it alive. Its operands are the tensor and an index with the
shape of the tensor's leading axes, which are those that `vmap` has added to the index.

Its `shard_map` appears only in the lowering: one made while tracing is dropped by `grad` of `scan`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax._src import config, core, dispatch, effects
from jax._src.interpreters import ad, batching, mlir, remat
from jax.extend.core import Primitive

from byway.calibration import _lowering


class ObserveEffect(effects.Effect):
    def __str__(self) -> str:
        return "Observe"


_EFFECT = ObserveEffect()

observe_p = Primitive("byway_observe")
observe_p.multiple_results = True


def bind(x: Any, index: Any, *, sink: int, bins: int, name: str, axis: int | None) -> None:
    observe_p.bind(
        x,
        np.int32(0) if index is None else jnp.asarray(index, jnp.int32),
        sink=sink,
        bins=bins,
        name=name,
        axis=axis,
        indexed=index is not None,
        tracks_replicas=config._check_vma.value,
    )


def is_tracing() -> bool:
    return not core.trace_state_clean()


def _run(*operands: Any, **params: Any) -> Sequence[Any]:
    dispatch.apply_primitive(observe_p, *operands, **params)
    return []


def _differentiate(primals: Sequence[Any], _: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return observe_p.bind(*primals, **params), []


def _batch(
    mapped: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    axis: int | None,
    **params: Any,
) -> tuple[Any, Any]:
    """The whole mapped tensor is one batch, unless the index is mapped too."""
    (x, index), (x_dim, index_dim) = operands, dims
    if index_dim is not None:
        x, x_dim = batching.bdim_at_front(x, x_dim, mapped.size, mapped.explicit_mesh_axis), 0
        index = jnp.moveaxis(index, index_dim, 0)
    elif x_dim is not None and x_dim < jnp.ndim(index):
        x, x_dim = jnp.moveaxis(x, x_dim, jnp.ndim(index)), jnp.ndim(index)
    if axis is not None and x_dim is not None and x_dim <= axis:
        axis += 1
    return observe_p.bind(x, index, axis=axis, **params), []


def _rematerialize(_: Any, *operands: Any, **params: Any) -> tuple[Any, Any, Any]:
    """Under `jax_remat3`, counts in the forward pass only. The older remat does so by itself."""
    return observe_p.bind(*operands, **params), (), lambda *_: []


def _refuse_platform(_: Any, *operands: Any, name: str, **params: Any) -> Any:
    raise NotImplementedError(
        f"cannot observe {name!r}: calibration runs on CPU, CUDA and ROCm only"
    )


observe_p.def_impl(_run)
observe_p.def_effectful_abstract_eval(lambda *_, **__: ([], {_EFFECT}))
ad.primitive_jvps[observe_p] = _differentiate
ad.primitive_transposes[observe_p] = lambda *_, **__: [None, None]
batching.fancy_primitive_batchers[observe_p] = _batch
remat.rules[observe_p] = _rematerialize
mlir.register_lowering(observe_p, _refuse_platform)
mlir.register_lowering(observe_p, _lowering.lower, platform="cpu")
for gpu in ("cuda", "rocm"):
    mlir.register_lowering(observe_p, partial(_lowering.lower, is_staged=True), platform=gpu)
for allowed in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.remat_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.partial_eval_kept_effects,
):
    allowed.add_type(ObserveEffect)
