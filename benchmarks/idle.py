"""What a cluster costs while nothing runs on it."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from statistics import median

import byway

from benchmarks import launch, usage
from benchmarks.contest import Contestant, Round, alternate, per_operation
from benchmarks.report import Row, time_row

SECONDS_PER_SAMPLE = 2
ALLOWED_SHARE = 0.02


def run(pairs: int) -> Iterator[Row]:
    yield servers(pairs)
    yield script(pairs)


def servers(pairs: int) -> Row:
    """Takes `pairs` samples of a cluster that has worked, and whose client is still there."""
    with (
        launch.cluster(workers=2, devices=1) as cluster,
        launch.connected("training", cluster.address) as client,
    ):
        client.run("train", 5)
        pids = [cluster.pid, *(w["pid"] for w in byway.status(cluster.address)["workers"])]
        share = median(sample(pids) for _ in range(pairs))
    work, target = "Idle controller and two workers", f"< {ALLOWED_SHARE:.0%}"
    return Row(work, f"{share:.2%} of a core", target, share < ALLOWED_SHARE)


def script(pairs: int) -> Row:
    """The sides never run together, since one's timer would end the other's sleeps early."""

    def rest(side: AbstractContextManager[Contestant]) -> Round:
        with side as client:
            return client.run("rest", 1)

    with launch.cluster(workers=1, devices=1) as cluster:
        rounds = alternate(
            lambda: rest(launch.connected("calls", cluster.address)),
            lambda: rest(launch.do_nothing("calls", is_stock=True)),
            pairs,
        )
    work, times = "CPU time of a script that sleeps for a second", per_operation(rounds, 1)
    return time_row(work, "the stock client", times, at_most=0.5)


def sample(pids: list[int]) -> float:
    began, before = time.perf_counter(), sum(map(usage.cpu_seconds, pids))
    time.sleep(SECONDS_PER_SAMPLE)
    return (sum(map(usage.cpu_seconds, pids)) - before) / (time.perf_counter() - began)
