"""What recovery costs in speed and in memory against `--recovery off`, and how long a pause is."""

import math
import os
import signal
import time
from collections.abc import Iterator
from statistics import median

import byway

from benchmarks import launch
from benchmarks.contest import (
    REPLY_TIMEOUT,
    BenchmarkError,
    Contestant,
    Round,
    alternate,
    per_operation,
)
from benchmarks.report import Row, rate_row
from benchmarks.side_by_side import side_by_side
from benchmarks.usage import MIB

# How many snapshots the one long run of distilgpt2 holds.
GPT2_SNAPSHOTS = 3

DEMO_STEPS = 200
CHAINED_CALLS = 40_000

STATE_MIB = (1024, 102)
# A sharded state is held by its own worker and by a mirror, and twice that during a snapshot.
ALLOWED_COPIES, ALLOWED_OVERHEAD = 4, 64 * MIB

ALLOWED_EXTRA_SECONDS = 2

# With a spare: the signal, what it stands for, and the seconds that the pause must stay under.
FAULTS = (("SIGKILL", "a kill", 2), ("SIGTERM", "a notice", 1))


def run(pairs: int) -> Iterator[Row]:
    yield alternating("Chained jit(x + 1)", "chain", CHAINED_CALLS, 1, pairs, at_least=0.9)
    yield alternating("The demo's step", "demo", DEMO_STEPS, 2, pairs, at_least=0.97)
    yield distilgpt2(min(pairs, GPT2_SNAPSHOTS))
    yield from map(extra_memory, STATE_MIB)
    yield from pauses(pairs)
    yield from pauses_with_spare(pairs)


def alternating(
    title: str, work: str, count: int, workers: int, pairs: int, *, at_least: float
) -> Row:
    """For work whose snapshots are so frequent that each round has its share of them."""
    snapshots = []
    with (
        launch.byway("recovery", workers, devices=1) as on,
        launch.byway("recovery", workers, devices=1, flags=launch.RECOVERY_OFF) as off,
    ):

        def counted() -> Round:
            before = snapshot_count(on)
            result = on.run(work, count)
            snapshots.append(snapshot_count(on) - before)
            return result

        rounds = alternate(counted, lambda: off.run(work, count), pairs)
    for ours, theirs in rounds:
        check_same(work, ours.value, theirs.value)
    timed = snapshots[-pairs:]
    if not all(timed):
        raise BenchmarkError(f"the rounds of {work} must each hold a snapshot, but held: {timed}")
    times = per_operation(rounds, count)
    return rate_row(f"{title}, over {plural(sum(timed))}", off.name, times, at_least=at_least)


def distilgpt2(snapshots: int) -> Row:
    """Its snapshots are a minute apart, and would fall due while the other side has its turn."""
    with (
        launch.byway("recovery", workers=2, devices=1) as on,
        launch.byway("recovery", workers=2, devices=1, flags=launch.RECOVERY_OFF) as off,
    ):
        for contestant in off, on:
            contestant.run("distilgpt2", 2)
        with side_by_side(on, off):
            off.send(["distilgpt2_until_stopped", 0])
            ours = on.run("distilgpt2_until", snapshots, timeout=snapshots * REPLY_TIMEOUT)
            off.send("stop")
            theirs = Round(*off.receive("running distilgpt2"))
    steps, their_steps = len(ours.value), len(theirs.value)
    check_same("distilgpt2", ours.value[:their_steps], theirs.value[:steps])
    times = [(ours.seconds / steps, theirs.seconds / their_steps)]
    title = f"distilgpt2 fine-tuning step, over {plural(snapshots)} in {ours.seconds:.0f} s"
    return rate_row(title, off.name, times, at_least=0.97)


def extra_memory(mebibytes: int) -> Row:
    """Sums the memory of the script, the controller and two workers, over two snapshots."""
    with launch.byway("recovery", workers=2, devices=1) as on:
        ours = on.run("hold_over_snapshots", mebibytes).value
    with launch.byway("recovery", workers=2, devices=1, flags=launch.RECOVERY_OFF) as off:
        theirs = off.run("hold", mebibytes).value
    resident, peak = (ours[name] - theirs[name] for name in ("resident", "peak"))
    allowed = ALLOWED_COPIES * mebibytes * MIB + ALLOWED_OVERHEAD
    return Row(
        work=f"Extra RSS for {mebibytes:,} MiB of sharded state, after and during a snapshot",
        ours=f"{resident / MIB:+,.0f}, {peak / MIB:+,.0f} MiB",
        peer=f"{theirs['resident'] / MIB:,.0f}, {theirs['peak'] / MIB:,.0f} MiB, {off.name}",
        target=f"<= +{allowed // MIB:,} MiB",
        met=peak <= allowed,
    )


def pauses(kills: int) -> Iterator[Row]:
    """On the cluster of `make demo`."""
    start = worker_start(kills)
    with launch.byway("recovery", workers=2, devices=2) as on:
        result = on.run("pauses", kills, timeout=kills * REPLY_TIMEOUT).value
    losses = result["losses"]
    if result["recoveries"] != 2 * kills:
        raise BenchmarkError(f"{2 * kills} kills led to {result['recoveries']} recoveries")
    if not (all(map(math.isfinite, losses)) and losses[-1] < losses[0]):
        raise BenchmarkError(f"the loss did not fall: from {losses[0]} to {losses[-1]}")
    late = f"after {result['late_after']:.0f} s"
    for when, seconds in ("early in a run", result["early"]), (late, result["late"]):
        yield Row(
            work=f"The demo's pause after a kill, {when}",
            ours=f"{median(seconds):.2f} s ({min(seconds):.2f}-{max(seconds):.2f})",
            peer=f"{start:.2f} s, a worker's start",
            target=f"<= +{ALLOWED_EXTRA_SECONDS} s",
            met=median(seconds) <= start + ALLOWED_EXTRA_SECONDS,
        )


def pauses_with_spare(count: int) -> Iterator[Row]:
    """On the same cluster with one spare. The losses must be those of an undisturbed run."""
    with launch.byway("recovery", workers=2, devices=2, flags=["--spares=1"]) as on:
        result = on.run("pauses_with_spare", count, timeout=count * REPLY_TIMEOUT).value
        if (counts := (result["recoveries"], result["drains"])) != (count, count):
            raise BenchmarkError(f"{count} kills and notices led to {counts} recoveries and drains")
        steps = len(result["losses"])
        undisturbed = on.run("demo", steps, timeout=count * REPLY_TIMEOUT)
    if result["losses"] != undisturbed.value:
        raise BenchmarkError("kills and notices have changed the demo's losses")
    for name, fault, limit in FAULTS:
        seconds = result[name]
        yield Row(
            work=f"The demo's pause after {fault}, with a spare",
            ours=f"{median(seconds):.2f} s ({min(seconds):.2f}-{max(seconds):.2f})",
            peer=f"{undisturbed.seconds / steps:.2f} s, an undisturbed step",
            target=f"< {limit} s",
            met=median(seconds) < limit,
        )


def worker_start(samples: int) -> float:
    """The median time from a kill until the replacement is up, on a cluster without a client."""
    seconds = []
    with launch.cluster(workers=2, devices=2, env={"BYWAY_LOG": "error"}) as cluster:
        for _ in range(samples):
            old = now = byway.status(cluster.address)["workers"][1]
            began = time.monotonic()
            os.kill(old["pid"], signal.SIGKILL)
            while now["incarnation"] == old["incarnation"] or now["state"] != "up":
                if time.monotonic() - began > REPLY_TIMEOUT:
                    raise BenchmarkError(f"a worker was not replaced in {REPLY_TIMEOUT} s")
                time.sleep(0.01)
                now = byway.status(cluster.address)["workers"][1]
            seconds.append(time.monotonic() - began)
    return median(seconds)


def snapshot_count(contestant: Contestant) -> int:
    return int(contestant.run("snapshots", 0).value)


def check_same(work: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise BenchmarkError(f"{work} gave {ours} with recovery, but {theirs} without")


def plural(snapshots: int) -> str:
    return f"{snapshots} snapshot{'s' * (snapshots != 1)}"
