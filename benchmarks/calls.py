"""The cost of a small call on one device, against Ray, a do-nothing server and native JAX."""

from collections.abc import Iterator

from benchmarks import launch
from benchmarks.contest import race
from benchmarks.report import Row, rate_row, time_row

CHAINED_CALLS = 5000
ROUND_TRIPS = 500
WIDE_CALLS = 1000


def run(pairs: int) -> Iterator[Row]:
    with launch.byway("calls", workers=1, devices=1) as byway:
        with launch.ray("ray_calls") as ray:
            times = race(byway, ray, "chain", CHAINED_CALLS, pairs, [CHAINED_CALLS] * 4)
            yield rate_row("Chained jit(x + 1)", ray.name, times, at_least=3.5)

            fetched_total = ROUND_TRIPS * (ROUND_TRIPS + 1) // 2
            times = race(byway, ray, "round_trip", ROUND_TRIPS, pairs, fetched_total)
            yield time_row("One call, fetching its value", ray.name, times, at_most=0.8)

        with launch.do_nothing("calls") as idle:
            times = race(byway, idle, "chain", CHAINED_CALLS, pairs, [CHAINED_CALLS] * 4, [1] * 4)
            yield rate_row("Chained jit(x + 1)", idle.name, times, at_least=0.9)

            times = race(byway, idle, "total", ROUND_TRIPS, pairs, 4 * ROUND_TRIPS, ROUND_TRIPS)
            yield time_row("float(x.sum())", idle.name, times, at_most=1.3)

        with launch.native("calls") as native:
            expected = [[WIDE_CALLS + index] * 4 for index in range(100)]
            times = race(byway, native, "wide_chain", WIDE_CALLS, pairs, expected)
            yield rate_row("Chained call, 100 arrays", native.name, times, at_least=0.5)
