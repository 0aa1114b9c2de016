"""Orbax's colocated save, which takes a copy on the CPU devices to be safe from a donation.

On a cluster those are the arrays' own devices, so it would keep the very arrays that are donated.
"""

from collections.abc import Callable
from typing import Any

import jax

from byway._checkpoints import persistence
from byway._patches import backend


def device_to_host(stock: Callable[..., Any], self: Any, arrays: Any) -> Any:
    leaves, tree = jax.tree.flatten(arrays)
    if not all(map(_is_on_cluster, leaves)):
        return stock(self, arrays)
    return jax.tree.unflatten(tree, persistence.snapshot(leaves))


def to_colocated_python(stock: Callable[..., Any], self: Any, input_tree: Any) -> Any:
    """Leaves a snapshot on the host, where Orbax would move it to its devices' default memory."""
    leaves = jax.tree.leaves(input_tree)
    if all(_is_on_cluster(x) and x.sharding.memory_kind == "pinned_host" for x in leaves):
        return input_tree
    return stock(self, input_tree)


def _is_on_cluster(x: Any) -> bool:
    return isinstance(x, jax.Array) and backend.is_on_cluster(x.sharding)
