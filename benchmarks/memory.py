"""Whether the resident memory of client, controller and workers stays flat over many calls."""

from collections.abc import Iterator
from statistics import median

import psutil

from benchmarks import launch
from benchmarks.contest import BenchmarkError, Contestant
from benchmarks.report import Row
from benchmarks.usage import MIB

WARM_UP_CALLS = 20_000
CALLS = 200_000
CALLS_PER_SAMPLE = 2_000

# About 20 bytes a call: less than one heap allocation, but more than allocators wander.
ALLOWED_GROWTH = 4 * MIB
# Each end of the run counts as the median of this many samples, so that a blip decides nothing.
END_SAMPLES = 5


def run(pairs: int) -> Iterator[Row]:
    """Measure once, whatever `pairs` is, as there is no peer to alternate with."""
    with launch.byway("memory", workers=2, devices=1) as byway:
        processes = {name: psutil.Process(pid) for name, pid in byway.run("pids", 1).value.items()}
        samples: dict[str, list[int]] = {name: [] for name in processes}
        for calls in range(CALLS_PER_SAMPLE, WARM_UP_CALLS + CALLS + 1, CALLS_PER_SAMPLE):
            advance(byway, calls)
            if calls >= WARM_UP_CALLS:
                for name, process in processes.items():
                    samples[name].append(process.memory_info().rss)
    for name, sizes in samples.items():
        yield growth_row(name, sizes)


def advance(byway: Contestant, total: int) -> None:
    if (value := byway.run("mix", CALLS_PER_SAMPLE).value) != [total] * 4:
        raise BenchmarkError(f"adding one {total} times gave {value}")


def growth_row(name: str, sizes: list[int]) -> Row:
    before = median(sizes[:END_SAMPLES])
    growth = median(sizes[-END_SAMPLES:]) - before
    return Row(
        work=f"RSS of {name}, {CALLS:,} calls",
        ours=f"{before / MIB:.0f} {growth / MIB:+.1f} MiB",
        target=f"<= +{ALLOWED_GROWTH // MIB} MiB",
        met=growth <= ALLOWED_GROWTH,
        required=True,
    )
