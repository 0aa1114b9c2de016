"""Large arrays: to and from the host against a do-nothing server, and between workers."""

from collections.abc import Iterator

from benchmarks import launch, usage
from benchmarks.contest import BenchmarkError, Contestant, race
from benchmarks.report import Row, rate_row

HOST_ELEMENTS = 64 << 20
SHARD_ELEMENTS = 16 << 20
MOVES = 3

# An eighth of one array.
ALLOWED_GROWTH = 32 * usage.MIB
# The default of `--recovery-memory`.
RECOVERY_MEMORY = 1024 * usage.MIB


def run(pairs: int) -> Iterator[Row]:
    with (
        launch.cluster(workers=1, devices=1) as cluster,
        launch.connected("host_io", cluster.address) as byway,
        launch.do_nothing("host_io") as peer,
    ):
        before = usage.peak_bytes(cluster.pid)
        for work, target in (("upload", 0.9), ("download", 0.8)):
            times = race(byway, peer, work, 1, pairs, HOST_ELEMENTS)
            yield rate_row(f"{work.capitalize()} of 256 MiB", peer.name, times, at_least=target)
        title = "Peak RSS of the controller meanwhile"
        yield growth_row(title, cluster.pid, before, RECOVERY_MEMORY + ALLOWED_GROWTH)
    yield passing_through(pairs)
    yield from client_memory(pairs)
    with (
        launch.byway("moves", workers=2, devices=1) as byway,
        launch.multi_controller("moves", processes=2) as peer,
    ):
        yield from moves(byway, peer, pairs)


def moves(byway: Contestant, peer: Contestant, pairs: int) -> Iterator[Row]:
    for work, shards in (("copy", 1), ("reshard", 2)):
        times = race(byway, peer, work, MOVES, pairs, shards * SHARD_ELEMENTS)
        yield rate_row(f"{work.capitalize()} of 64 MiB a worker", peer.name, times, at_least=2)


def passing_through(pairs: int) -> Row:
    """Without recovery, the controller keeps nothing of what it relays."""
    with (
        launch.cluster(workers=1, devices=1, flags=launch.RECOVERY_OFF) as cluster,
        launch.connected("host_io", cluster.address) as byway,
    ):
        before = usage.peak_bytes(cluster.pid)
        for work in ("upload", "download") * (pairs + 1):
            if (value := byway.run(work, 1).value) != HOST_ELEMENTS:
                raise BenchmarkError(f"byway computed {value} for {work}, not {HOST_ELEMENTS}")
        title = "Peak RSS of the controller, with --recovery=off"
        return growth_row(title, cluster.pid, before, ALLOWED_GROWTH)


def client_memory(samples: int) -> Iterator[Row]:
    """The worst sample counts, since later ones could reuse what the first has left resident."""
    ways = {1: "np.asarray of 256 MiB", 2: "jax.device_get of 256 MiB, in two shards of columns"}
    for shards, way in ways.items():
        with launch.byway("host_io", workers=1, devices=shards) as byway:
            rounds = [byway.run("download_growth", shards) for _ in range(samples)]
        if any(value != HOST_ELEMENTS for _, value in rounds):
            raise BenchmarkError(f"{way} gave wrong values")
        worst = max(growth for growth, _ in rounds)
        yield Row(f"Client's memory for {way}", f"{worst:.2f} times", "<= 1.3", worst <= 1.3)


def growth_row(title: str, pid: int, before: int, allowed: int) -> Row:
    growth = usage.peak_bytes(pid) - before
    return Row(
        work=title,
        ours=f"{before / usage.MIB:.0f} {growth / usage.MIB:+.1f} MiB",
        target=f"<= +{allowed // usage.MIB:,} MiB",
        met=growth <= allowed,
        required=True,
    )
