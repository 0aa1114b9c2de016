"""Whether time and memory stay linear at ten times the usual size."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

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
        with fresh_cluster() as (client, _):
            rounds = alternate(
                partial(checked, client, work, large), partial(checked, client, work, usual), pairs
            )
        times = [(many.seconds / FACTOR, few.seconds) for many, few in rounds]
        name, peer = f"{large:,} {title}", f"{usual:,}"
        yield time_row(f"A tenth of the time of {name}", peer, times, at_most=ALLOWED_RATIO)
        growths = [growth(work, usual) for _ in range(pairs)]
        ours, theirs = (median(side) / usage.MIB for side in zip(*growths, strict=True))
        ratios = [many / few for many, few in growths]
        yield Row(
            work=f"A tenth of the memory of {name}",
            ours=f"{ours:.1f} MiB",
            peer=f"{theirs:.1f} MiB, {peer}",
            ratio=f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            target=f"<= {ALLOWED_RATIO}",
            met=median(ratios) <= ALLOWED_RATIO,
        )


@contextmanager
def fresh_cluster() -> Iterator[tuple[Contestant, tuple[int, int]]]:
    """Its client, and the pids of its controller and its worker. It has to compile everything."""
    with (
        launch.cluster(workers=1, devices=1, env={"BYWAY_CACHE_DIR": ""}) as cluster,
        launch.connected("sizes", cluster.address) as client,
    ):
        yield client, (cluster.pid, byway.status(cluster.address)["workers"][0]["pid"])


def growth(work: str, usual: int) -> tuple[float, float]:
    """A tenth of what the large size adds to the peaks, and what the usual one adds."""
    # A peak never falls, so each pair needs processes of its own.
    with fresh_cluster() as (client, pids):
        base, small, big = (peak_after(client, work, n, pids) for n in (1, usual, usual * FACTOR))
    return (big - base) / FACTOR, max(small - base, LEAST_GROWTH)


def peak_after(client: Contestant, work: str, size: int, pids: tuple[int, ...]) -> int:
    checked(client, work, size)
    return sum(map(usage.peak_bytes, pids))


def checked(client: Contestant, work: str, size: int) -> Round:
    if (result := client.run(work, size)).value != size:
        raise BenchmarkError(f"{work} of size {size} gave {result.value}")
    return result
