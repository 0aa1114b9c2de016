"""Orbax's own loader of safetensors, which refuses to run on any server of JAX's proxy client."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax

from byway import safetensors
from byway._checkpoints import settings
from byway._patches import backend


def init(stock: Callable[[Any], None], self: Any) -> None:
    """All that the stock one does is to refuse."""
    if backend.address_of(jax.devices()[0].client) is None:
        stock(self)


async def load(stock: Callable[..., Any], self: Any, file_index: Any, abstract_state: Any) -> Any:
    targets = (abstract_state or {}).items()
    if not (targets and settings.is_enabled() and all(_is_ours(file_index, *t) for t in targets)):
        return await stock(self, file_index, abstract_state)
    by_file: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, target in targets:
        by_file[file_index[name].path][name] = target
    loads = (asyncio.to_thread(safetensors.load, str(f), some) for f, some in by_file.items())
    arrays = {name: x for loaded in await asyncio.gather(*loads) for name, x in loaded.items()}
    return {name: arrays[name] for name in sorted(arrays)}


def _is_ours(file_index: Any, name: str, target: Any) -> bool:
    return (
        name in file_index
        and isinstance(target, jax.ShapeDtypeStruct | jax.Array)
        and (target.sharding is None or backend.is_on_cluster(target.sharding))
    )
