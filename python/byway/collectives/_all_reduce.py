"""`all_reduce`, which does little for each leaf once it has seen trees of the same types."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

import jax

from byway._patches import backend
from byway.collectives._dispatch import prepare
from byway.collectives._packing import Hints, check_hints
from byway.collectives._reduction import Arithmetic, Leaf, Place, Reduction, Runner
from byway.collectives._sparse import is_sparse
from byway.collectives._trees import Groups, paths

# Only a concrete `jax.Array` has all of these.
_TYPE = [attrgetter(name) for name in ("aval", "sharding", "committed")]


def all_reduce[Tree](
    trees: Iterable[Tree],
    op: str,
    hints: Hints | None = None,
    *,
    weights: Iterable[float] | None = None,
) -> list[Tree]:
    """Gives every group the sum or mean of all groups' trees, in that group's own shardings.

    Terms are added in the order of the groups, so every group gets the same bits whatever the
    hints. On a cluster the results are pending, and a timeout or a lost group raises
    `jax.errors.JaxRuntimeError` when they are read.

    Args:
        trees: One pytree for each group, all alike in structure, shapes and dtypes.
        op: `"sum"` or `"mean"`, in either case.
        hints: The size of the packs, and a timeout.
        weights: A factor for each group. A mean divides by their sum.

    Raises:
        ValueError, TypeError: An argument or a leaf is unfit. The message names it.
    """
    groups = Groups("trees", trees)
    count = len(groups.leaves)
    arithmetic, hints = Arithmetic.of(op, count, weights), check_hints(hints)
    try:
        call = _Call(groups, arithmetic, hints)
    except AttributeError:
        groups.make_arrays()
        call = _Call(groups, arithmetic, hints)
    try:
        results = _prepare(call)(call.arrays)
    except RuntimeError:
        # This names the leaf, if a deleted one was the cause.
        groups.make_arrays()
        raise
    finally:
        call.forget_arrays()
    return [groups.structure.unflatten(results[group::count]) for group in range(count)]


class _Call:
    """A call's arguments. Calls are equal if they differ only in the values of their arrays."""

    def __init__(self, groups: Groups, arithmetic: Arithmetic, hints: Hints) -> None:
        self.groups, self.arithmetic, self.hints = groups, arithmetic, hints
        self.arrays = list(chain.from_iterable(zip(*groups.leaves, strict=True)))
        # A tuple for each array would keep the garbage collector busy.
        types = [list(map(part, self.arrays)) for part in _TYPE]
        self._key = groups.structure, arithmetic, hints, types

    def forget_arrays(self) -> None:
        """The cache keeps its keys, and must not keep arrays alive."""
        del self.groups, self.arrays

    def __hash__(self) -> int:
        return hash(self._key[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._key == other._key


@backend.cached
def _prepare(call: _Call) -> Runner:
    groups = call.groups
    tree = groups.structure.unflatten(groups.leaves[0])
    nodes, structure = jax.tree.flatten(tree, is_sparse)
    for path, node in zip(paths(structure), nodes, strict=True):
        if is_sparse(node):
            raise TypeError(f"trees[0]{path} is sparse, which only ReductionToOneDevice reduces")

    def leaf(index: int, arrays: tuple[Any, ...]) -> Leaf:
        groups.check(index)
        places = tuple(Place(f"group {n}", x.sharding, x.committed) for n, x in enumerate(arrays))
        return Leaf(arrays[0].shape, arrays[0].dtype, places, places)

    leaves = tuple(leaf(*item) for item in enumerate(zip(*groups.leaves, strict=True)))
    return prepare(Reduction("all_reduce", call.arithmetic, call.hints, leaves))
