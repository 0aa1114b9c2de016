"""What a cluster costs while nothing runs on it."""

import time
from collections.abc import Iterator
from statistics import median

import byway

from benchmarks import launch, usage
from benchmarks.report import Row

SECONDS_PER_SAMPLE = 2
ALLOWED_SHARE = 0.02


def run(pairs: int) -> Iterator[Row]:
    """Takes `pairs` samples of a cluster that has worked, and whose client is still there."""
    with (
        launch.cluster(workers=2, devices=1) as cluster,
        launch.connected("training", cluster.address) as client,
    ):
        client.run("train", 5)
        pids = [cluster.pid, *(w["pid"] for w in byway.status(cluster.address)["workers"])]
        share = median(sample(pids) for _ in range(pairs))
    work, target = "Idle controller and two workers", f"< {ALLOWED_SHARE:.0%}"
    yield Row(work, f"{share:.2%} of a core", target, share < ALLOWED_SHARE)


def sample(pids: list[int]) -> float:
    began, before = time.perf_counter(), sum(map(usage.cpu_seconds, pids))
    time.sleep(SECONDS_PER_SAMPLE)
    return (sum(map(usage.cpu_seconds, pids)) - before) / (time.perf_counter() - began)
