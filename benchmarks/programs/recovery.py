"""Work that lasts for several snapshots, and the demo's training while its workers are killed."""

import os
import random
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, pairwise, product, repeat
from typing import Any

import byway
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import usage
from benchmarks.programs import calls, memory, models
from benchmarks.programs.serve import serve, until_stopped

# More steps than the script runs ahead, so that a pause lies among them.
STEPS_AFTER_KILL = 10

# A kill may come at any time between two snapshots.
LONGEST_WAIT_SECONDS = 1.5

# Before the late kills, the run goes on this long for each of them.
SECONDS_PER_LATE_KILL = 10

ELEMENTS_PER_MIB = usage.MIB // 4
STEP_SECONDS = 0.5


def recovery() -> Any:
    return byway.status()["clients"][0]["recovery"]


def until_snapshots[T](items: Iterable[T], count: int) -> Iterator[T]:
    """The items, until so many more snapshots are complete."""
    goal = recovery()["snapshots"] + count
    for item in items:
        yield item
        if (now := recovery())["snapshots"] >= goal:
            return
        if now["protection"] == "none":
            raise RuntimeError(f"no snapshots are taken: {now['unprotected_because']}")


def distilgpt2_until(snapshots: int) -> tuple[float, list[float]]:
    model = models.distilgpt2()
    return model.train(until_snapshots(model.batches(), snapshots))


def distilgpt2_until_stopped(_: int) -> tuple[float, list[float]]:
    model = models.distilgpt2()
    return model.train(until_stopped(model.batches()))


def hold(mebibytes: int, steps: Iterable[None]) -> tuple[float, dict[str, int]]:
    """Changes all of a sharded, donated state at each step. Gives what all processes then take."""
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "x"), P("x"))
    # No two shards are equal, since those would be stored once.
    size = mebibytes * ELEMENTS_PER_MIB
    init = jax.jit(lambda: jnp.arange(size, dtype=jnp.int32), out_shardings=sharding)
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    pids = memory.pids(0)[1].values()
    state, taken = init(), 0
    for _ in steps:
        state = step(state).block_until_ready()
        time.sleep(STEP_SECONDS)
        taken += 1
    # On a CPU, a snapshot shares its memory with the state until the next step.
    state = step(state).block_until_ready()
    time.sleep(STEP_SECONDS)
    sizes = {
        "resident": sum(map(usage.resident_bytes, pids)),
        "peak": sum(map(usage.peak_bytes, pids)),
    }
    if int(jax.jit(jnp.min)(state)) != taken + 1:
        raise RuntimeError("the state has a wrong value")
    return 0.0, sizes


def pauses(kills: int) -> tuple[float, dict[str, Any]]:
    """In one run, the longest time between two steps after each early and each late kill."""
    model, chance = models.demo(), random.Random(0)
    source = model.batches()
    result: dict[str, Any] = {"early": [], "late": []}

    def for_seconds(seconds: float) -> Iterator[Any]:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            yield next(source)

    def with_kills(pauses: list[float]) -> Iterator[Any]:
        for number in range(kills):
            yield from for_seconds(chance.uniform(0, LONGEST_WAIT_SECONDS))
            os.kill(byway.status()["workers"][number % 2]["pid"], signal.SIGKILL)
            times = [time.monotonic()]
            for batch in islice(source, STEPS_AFTER_KILL):
                yield batch
                times.append(time.monotonic())
            pauses.append(max(later - earlier for earlier, later in pairwise(times)))

    def batches() -> Iterator[Any]:
        yield from islice(source, STEPS_AFTER_KILL)
        began = time.monotonic()
        yield from with_kills(result["early"])
        yield from for_seconds(kills * SECONDS_PER_LATE_KILL)
        result["late_after"] = time.monotonic() - began
        yield from with_kills(result["late"])

    seconds, losses = model.train(batches())
    return seconds, result | {"losses": losses, "recoveries": recovery()["recoveries"]}


def pauses_with_spare(count: int) -> tuple[float, dict[str, Any]]:
    """In one run, the longest time between two steps after each kill and each notice."""
    model, chance = models.demo(), random.Random(0)
    source = model.batches()
    result: dict[str, Any] = {"SIGKILL": [], "SIGTERM": []}
    times: list[float] = []

    def until(condition: Callable[[Any], object]) -> Iterator[Any]:
        """Goes on for a few steps after the status has met the condition."""
        is_met = False
        while not is_met:
            is_met = bool(condition(byway.status()))
            for batch in islice(source, STEPS_AFTER_KILL):
                yield batch
                times.append(time.monotonic())

    def disturb(number: signal.Signals, worker: int) -> Iterator[Any]:
        yield from until(lambda status: status["spares"])
        end = time.monotonic() + chance.uniform(0, LONGEST_WAIT_SECONDS)
        yield from until(lambda _: time.monotonic() >= end)
        os.kill(old := byway.status()["workers"][worker]["pid"], number)
        times[:] = [time.monotonic()]
        yield from until(lambda status: status["workers"][worker]["pid"] != old)
        result[number.name].append(max(later - earlier for earlier, later in pairwise(times)))

    faults = product(range(count), (signal.SIGKILL, signal.SIGTERM))
    seconds, losses = model.train(chain.from_iterable(disturb(how, n % 2) for n, how in faults))
    drains = sum(worker["drains"] for worker in byway.status()["workers"])
    counts = {"recoveries": recovery()["recoveries"], "drains": drains}
    return seconds, result | counts | {"losses": losses}


if __name__ == "__main__":
    # The status lists a client only once it has connected.
    jax.devices()
    serve(
        snapshots=lambda _: (0.0, recovery()["snapshots"]),
        chain=calls.chain,
        demo=lambda steps: models.demo().steps(steps),
        distilgpt2=lambda steps: models.distilgpt2().steps(steps),
        distilgpt2_until=distilgpt2_until,
        distilgpt2_until_stopped=distilgpt2_until_stopped,
        hold=lambda mebibytes: hold(mebibytes, repeat(None, 2)),
        # The second snapshot is taken while the first is still held.
        hold_over_snapshots=lambda mebibytes: hold(mebibytes, until_snapshots(repeat(None), 2)),
        pauses=pauses,
        pauses_with_spare=pauses_with_spare,
    )
