"""Large arrays: to and from the host against a do-nothing server, and between workers."""

from collections.abc import Iterator

from benchmarks import launch, usage
from benchmarks.contest import race
from benchmarks.report import Row, rate_row

HOST_ELEMENTS = 64 << 20
SHARD_ELEMENTS = 16 << 20
MOVES = 3

# An eighth of one array.
ALLOWED_GROWTH = 32 * usage.MIB


def run(pairs: int) -> Iterator[Row]:
    with (
        launch.cluster(workers=1, devices=1) as cluster,
        launch.connected("host_io", cluster.address) as byway,
        launch.do_nothing("host_io") as peer,
    ):
        before = usage.peak_bytes(cluster.pid)
        for work in ("upload", "download"):
            times = race(byway, peer, work, 1, pairs, HOST_ELEMENTS)
            yield rate_row(f"{work.capitalize()} of 256 MiB", peer.name, times, at_least=0.8)
        growth = usage.peak_bytes(cluster.pid) - before
        yield Row(
            work="Peak RSS of the controller meanwhile",
            ours=f"{before / usage.MIB:.0f} {growth / usage.MIB:+.1f} MiB",
            target=f"<= +{ALLOWED_GROWTH // usage.MIB} MiB",
            met=growth <= ALLOWED_GROWTH,
            required=True,
        )
    with (
        launch.byway("moves", workers=2, devices=1) as byway,
        launch.multi_controller("moves", processes=2) as peer,
    ):
        for work, shards in (("copy", 1), ("reshard", 2)):
            times = race(byway, peer, work, MOVES, pairs, shards * SHARD_ELEMENTS)
            yield rate_row(f"{work.capitalize()} of 64 MiB a worker", peer.name, times, at_least=2)
