"""Trees of small arrays: to and from the host against native JAX, and over a slow wire."""

from collections.abc import Iterator
from statistics import median

from benchmarks import delay, launch
from benchmarks.contest import race
from benchmarks.report import Row, time_row

ARRAYS, SCALARS = 200, 50
MOVES = 10
DELAY_SECONDS = 0.01
ALLOWED_ROUND_TRIPS = 3


def run(pairs: int) -> Iterator[Row]:
    with (
        launch.cluster(workers=2, devices=2) as cluster,
        launch.connected("trees", cluster.address) as byway,
    ):
        with launch.native("trees", devices=4) as native:
            for work, limit in ("get", 3), ("put", 2):
                times = race(byway, native, work, MOVES, pairs, ARRAYS)
                title = f"jax.device_{work} of {ARRAYS} small arrays on 2 x 2 devices"
                yield time_row(title, native.name, times, at_most=limit)
        with (
            delay.relay(int(cluster.address.rpartition(":")[2]), DELAY_SECONDS) as port,
            launch.connected("trees", f"127.0.0.1:{port}") as far,
        ):
            times = race(far, byway, "metrics", MOVES, pairs, sum(range(SCALARS)))
    trips = median(slow / (2 * DELAY_SECONDS) for slow, _ in times)
    yield Row(
        work=f"jax.tree.map(float, metrics) of {SCALARS} scalars, 10 ms of delay each way",
        ours=f"{trips:.1f} round trips",
        peer=f"{median(quick for _, quick in times) * 1e3:.2f} ms, without delay",
        target=f"<= {ALLOWED_ROUND_TRIPS}",
        met=trips <= ALLOWED_ROUND_TRIPS,
    )
