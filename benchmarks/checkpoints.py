"""Saving and restoring through two workers, against Orbax on native JAX and against raw files."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import launch
from benchmarks.contest import (
    ROOT,
    BenchmarkError,
    Contestant,
    alternate,
    per_operation,
    race,
    start,
)
from benchmarks.report import Pair, Row, rate_row

WORKERS = 2


def run(pairs: int) -> Iterator[Row]:
    with _folder() as folder, _byway(folder, 1) as ours, _orbax(folder) as orbax:

        def against(own: str, theirs: str, pairs: int = pairs) -> list[Pair]:
            rounds = alternate(lambda: ours.run(own, 1), lambda: orbax.run(theirs, 1), pairs)
            return per_operation(rounds, 1)

        yield _speed("save 1 GiB", "default Orbax", against("save large", "save large"), 3)
        yield _speed("save 1 GiB", "fastest Orbax", against("save large", "save_fastest"))
        yield _speed("save 1 GiB", "raw write, fsync", against("save large", "write_raw"), 0.9)

        expected = orbax.run("checksum large", 1).value
        _check(orbax, "restore byway-large", expected)
        times = race(ours, orbax, "restore orbax-large", 1, pairs, expected)
        yield _speed("restore 1 GiB from default Orbax", "Orbax", times, 1.5)
        _check(ours, "restore byway-large", expected)
        times = against("restore byway-large", "restore orbax-large")
        yield _speed("restore 1 GiB from byway", "Orbax from its default", times, 2)
        yield _speed(
            "restore 1 GiB from byway", "raw read", against("restore byway-large", "read_raw")
        )
        yield from _memory_rows(ours, 1, "orbax")

        few = min(pairs, 3)
        yield _time("save 2,000 arrays of 4 KiB", against("save small", "save small", few))
        expected = orbax.run("checksum small", 1).value
        _check(orbax, "restore byway-small", expected)
        times = race(ours, orbax, "restore orbax-small", 1, few, expected)
        yield _time("restore 2,000 arrays of 4 KiB", times)


def run_large(gib: int) -> Iterator[Row]:
    """Only the memory, at a size that is too slow to race at."""
    with _folder() as folder, _byway(folder, gib) as ours:
        yield from _memory_rows(ours, gib, "byway")


def _folder() -> AbstractContextManager[str]:
    """Beside the build, since the system's temporary folder may be in memory."""
    (ROOT / "target").mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=ROOT / "target", prefix="checkpoints-")


def _program(folder: str, name: str, gib: int) -> list[str]:
    return [sys.executable, "-m", "benchmarks.programs.checkpoints", folder, name, str(gib)]


def _byway(folder: str, gib: int) -> AbstractContextManager[Contestant]:
    return start("byway", launch.byway_run(WORKERS, 1) + _program(folder, "byway", gib), {})


def _orbax(folder: str) -> AbstractContextManager[Contestant]:
    return start("Orbax", _program(folder, "orbax", 1), launch.ON_CPU)


def _check(contestant: Contestant, work: str, expected: int) -> None:
    if (value := contestant.run(work, 1).value) != expected:
        raise BenchmarkError(f"{contestant.name} got checksum {value} for {work}, not {expected}")


def _speed(work: str, peer: str, pairs: Sequence[Pair], at_least: float | None = None) -> Row:
    ours, theirs = (f"{1 / median(side):.2f} GiB/s" for side in zip(*pairs, strict=True))
    row = rate_row(work, peer, pairs, at_least=at_least or 0)
    return replace(
        row, ours=ours, peer=f"{theirs}, {peer}", target=row.target if at_least else "none"
    )


def _time(work: str, pairs: Sequence[Pair]) -> Row:
    ours, theirs = (f"{median(side):.2f} s" for side in zip(*pairs, strict=True))
    return replace(_speed(work, "", pairs), ours=ours, peer=f"{theirs}, default Orbax")


def _memory_rows(ours: Contestant, gib: int, source: str) -> Iterator[Row]:
    pids, expected = ours.run("pids", 1).value, ours.run("checksum large", 1).value
    saving = _peak_growth(pids, lambda: ours.run("save large", 1))
    ours.run("forget", 1)
    restoring = _peak_growth(pids, lambda: _check(ours, f"restore {source}-large", expected))
    for work, growth, limit in (
        (f"client and controller, restoring {gib} GiB", sum(restoring[:2]), 150),
        (f"a worker beyond its arrays, saving {gib} GiB", max(saving[2:]), 300),
        (
            f"a worker beyond its arrays, restoring {gib} GiB",
            max(restoring[2:]) - gib * 1024 / WORKERS,
            300,
        ),
    ):
        yield Row(
            f"RSS of {work}", f"{growth:+.0f} MiB", f"< +{limit} MiB", growth < limit, required=True
        )


def _peak_growth(pids: Sequence[int], work: Callable[[], object]) -> list[float]:
    """By how many MiB each process's resident memory was at most above its start."""

    def peak(pid: int) -> float:
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = [peak(pid) for pid in pids]
    work()
    return [peak(pid) - start for pid, start in zip(pids, before, strict=True)]


if __name__ == "__main__":
    from benchmarks.report import format_table

    results = list(run_large(int(sys.argv[1])))
    print(format_table(results))
    sys.exit(not all(row.met for row in results))
