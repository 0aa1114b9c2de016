"""`all_reduce` on two workers against TensorFlow and multi-controller JAX, and what packs buy."""

import shutil
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks import isolation, launch, tensorflow
from benchmarks.contest import BenchmarkError, Contestant, Round, alternate, per_operation, start
from benchmarks.programs.reduction_work import PACK_SIZES, expected
from benchmarks.report import Pair, Row, time_row

CALLS = 3
PSUM = "psum in multi-controller JAX"

# The title of each work, and the most that it may take of each peer's time.
TARGETS = {"large": ("16 x 4 MiB", 0.66), "small": ("1,000 x 4 KiB", 1.0)}

# Over loopback the cores that compute also copy the bytes. A link of limited rate takes time of
# its own, as a network does, which packs can hide. Both directions share this rate.
GIGABITS = 4
SHAPE_LINK = f"tc qdisc add dev lo root tbf rate {GIGABITS}gbit burst 1mb latency 100ms"

# Without the id of the boot, workers cannot tell that they share a machine, and so use the link.
HIDE_MACHINE = "mount -t tmpfs none /proc/sys/kernel/random"


def run(pairs: int) -> Iterator[Row]:
    with launch.byway("collectives", workers=2, devices=1) as byway:
        with launch.multi_controller("psum", processes=2) as peer:
            for work in TARGETS:
                yield compare(byway, peer, work, work, PSUM, pairs)
        yield from against_tensorflow(byway, pairs)
        yield packing(byway, "loopback", pairs)
    if shutil.which("tc") is None:
        print("skipping the link of limited rate, which needs `tc` (iproute2)", file=sys.stderr)
        return
    program = [*launch.byway_run(2, 1), sys.executable, "-m", "benchmarks.programs.collectives"]
    prepare = f'{SHAPE_LINK} && {HIDE_MACHINE} && exec "$@"'
    command = isolation.wrap(["unshare", "-m", "sh", "-c", prepare, "sh", *program])
    with start("byway", command, {}) as byway:
        yield packing(byway, f"{GIGABITS} Gbit/s", pairs)


def against_tensorflow(byway: Contestant, pairs: int) -> Iterator[Row]:
    with tensorflow.start("tensorflow_all_reduce") as peer:
        for work, sizes in PACK_SIZES.items():
            seconds = {size: checked(peer, work, f"{work} {size}").seconds for size in sizes}
            best = min(seconds, key=seconds.__getitem__)
            name = f"TensorFlow, bytes_per_pack={best}"
            yield compare(byway, peer, work, f"{work} {best}", name, pairs)


def compare(
    byway: Contestant, peer: Contestant, work: str, request: str, name: str, pairs: int
) -> Row:
    times, (title, target) = race(byway, peer, work, request, pairs), TARGETS[work]
    return time_row(f"All-reduce, {title}", name, times, at_most=target)


def race(byway: Contestant, peer: Contestant, work: str, request: str, pairs: int) -> list[Pair]:
    ours, theirs = partial(checked, byway, work, work), partial(checked, peer, work, request)
    return per_operation(alternate(ours, theirs, pairs), CALLS)


def checked(contestant: Contestant, work: str, request: str) -> Round:
    result = contestant.run(request, CALLS)
    if result.value != expected(work):
        raise BenchmarkError(f"{contestant.name} summed to {result.value}, not {expected(work)}")
    return result


def packing(byway: Contestant, link: str, pairs: int) -> Row:
    rounds = alternate(lambda: byway.run("packs", 1), lambda: byway.run("one_pack", 1), pairs)
    for packed, whole in rounds:
        if not 0 < packed.value == whole.value:
            raise BenchmarkError(f"packs gave {packed.value}, and one pack {whole.value}")
    title = f"Backward pass and 8 packs, {link}"
    return time_row(title, "one pack", per_operation(rounds, 1), at_most=1.0)
