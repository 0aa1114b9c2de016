"""Chooses between the cluster and the host, by where the arrays are."""

import functools

from byway._patches import backend
from byway.collectives import _cluster, _host
from byway.collectives._reduction import Reduction, Runner


@backend.cached
def prepare(reduction: Reduction) -> Runner:
    """The function that carries out a reduction, whose leaves have been checked."""
    places = dict.fromkeys(
        place
        for leaf in reduction.leaves
        for place in (*leaf.sources, *leaf.targets, leaf.via)
        if place is not None
    )
    parties = {_cluster.client_of(place.sharding): place.party for place in places}
    if len(parties) > 1:
        first, second, *_ = parties.values()
        raise ValueError(
            f"{first} and {second} are not on the same cluster: use jax.device_put to move them"
        )
    client = next(iter(parties), None)
    if client is None:
        return functools.partial(_host.run, reduction)
    return _cluster.Program(client, reduction)
