"""Reads all scalars of one launch when the script reads the first, as it does with metrics.

One at a time, each would take two round trips. Finding a launch's scalars costs time too, so that
begins only once the script has read several in a row.
"""

import weakref
from typing import Any

import jax
from jax._src.array import ArrayImpl

from byway._patches import packing

_SIBLINGS = "_byway_siblings"

# How many scalars have been read since the last launch, until that has reached a pack's worth.
_reads = 0


def after_launch(results: Any) -> None:
    global _reads
    if _reads < packing.LEAST_ARRAYS:
        _reads = 0
        return
    leaves = jax.tree.leaves(results)
    scalars = [leaf for leaf in leaves if type(leaf) is ArrayImpl and not leaf.aval.shape]
    if len(scalars) >= packing.LEAST_ARRAYS:
        siblings = list(map(weakref.ref, scalars))
        for scalar in scalars:
            setattr(scalar, _SIBLINGS, siblings)


def before_read(array: Any) -> None:
    """Called for each array whose value is not on the host yet."""
    global _reads
    _reads += not array.aval.shape
    if siblings := getattr(array, _SIBLINGS, None):
        alive = [sibling() for sibling in siblings]
        # They all have this list, and one try is enough.
        siblings.clear()
        packing.download(alive)
