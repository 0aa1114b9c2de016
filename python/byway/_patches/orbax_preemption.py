"""Orbax's `reached_preemption`, which does not ask JAX on a `proxy` backend."""

from collections.abc import Callable

from byway._patches import preemption


def reached_preemption(stock: Callable[[int], bool], step: int) -> bool:
    return preemption.reached_preemption_sync_point(stock, step)
