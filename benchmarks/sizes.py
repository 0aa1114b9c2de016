"""Whether time and memory stay linear at ten times the usual size."""

from collections.abc import Iterator
from functools import partial

import byway

from benchmarks import launch, usage
from benchmarks.contest import BenchmarkError, Contestant, Round, alternate
from benchmarks.report import Row, time_row

# Each work of `benchmarks.programs.sizes`, with its title and its usual size.
WORKS = {
    "live_arrays": ("live arrays", 5_000),
    "leaves": ("leaves a call", 100),
    "queued_calls": ("calls without a wait", 5_000),
}
FACTOR = 10

# Quadratic work would be at 10.
ALLOWED_RATIO = 1.5

# Allocators grow in steps, so less growth than this counts as this much.
LEAST_GROWTH = usage.MIB


def run(pairs: int) -> Iterator[Row]:
    for work, (title, usual) in WORKS.items():
        large = usual * FACTOR
        with (
            launch.cluster(workers=1, devices=1) as cluster,
            launch.connected("sizes", cluster.address) as client,
        ):
            pids = cluster.pid, byway.status(cluster.address)["workers"][0]["pid"]
            base, small, big = (peak_after(client, work, n, pids) for n in (1, usual, large))
            rounds = alternate(
                partial(checked, client, work, large), partial(checked, client, work, usual), pairs
            )
        times = [(many.seconds / FACTOR, few.seconds) for many, few in rounds]
        name, peer = f"{large:,} {title}", f"{usual:,}"
        yield time_row(f"A tenth of the time of {name}", peer, times, at_most=ALLOWED_RATIO)
        ours, theirs = (big - base) / FACTOR, max(small - base, LEAST_GROWTH)
        yield Row(
            work=f"A tenth of the memory of {name}",
            ours=f"{ours / usage.MIB:.1f} MiB",
            peer=f"{theirs / usage.MIB:.1f} MiB, {peer}",
            ratio=f"{ours / theirs:.2f}",
            target=f"<= {ALLOWED_RATIO}",
            met=ours / theirs <= ALLOWED_RATIO,
        )


def peak_after(client: Contestant, work: str, size: int, pids: tuple[int, ...]) -> int:
    checked(client, work, size)
    return sum(map(usage.peak_bytes, pids))


def checked(client: Contestant, work: str, size: int) -> Round:
    if (result := client.run(work, size)).value != size:
        raise BenchmarkError(f"{work} of size {size} gave {result.value}")
    return result
