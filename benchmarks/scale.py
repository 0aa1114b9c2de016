"""The real controller and client with many simulated workers: `python -m benchmarks.scale PLOT`.

The cluster has the default settings. The figures for a step are means from the end of one snapshot
to the end of a later one, so they include the snapshots and the heartbeats.
"""

import re
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import launch, usage
from benchmarks.contest import BenchmarkError, Contestant
from benchmarks.report import Row, format_table

WORKERS = (16, 128, 1250)
DEVICES = 8
STEPS = 20
FORMING_SECONDS = 60
SNAPSHOT_SECONDS = 60
ALLOWED_STEP_SECONDS = 0.0015

PROGRAM_WORKERS = 1024
PROGRAM_BYTES = 50 * usage.MIB
ALLOWED_COPIES = 40

# How much faster than the number of workers a figure may grow, for noise and caches.
ALLOWED_EXCESS = 1.5


class Figures(NamedTuple):
    step_cpu: float
    step_time: float
    step_bytes: float
    memory: float
    start_up: float
    recovery: float


# The title, unit and size of that unit of each figure.
UNITS = {
    "step_cpu": ("Controller CPU a step", "ms", 1e-3),
    "step_time": ("Time of a step", "ms", 1e-3),
    "step_bytes": ("Bytes sent a step", "KiB", 1 << 10),
    "memory": ("Controller's peak RSS", "MiB", usage.MIB),
    "start_up": ("Start-up", "ms", 1e-3),
    "recovery": ("Recovery from a loss", "ms", 1e-3),
}


class Counts(NamedTuple):
    """What the simulated workers have seen so far."""

    bytes_received: int
    snapshots: int


class Cluster(NamedTuple):
    workers: int
    controller: int
    simulated: "subprocess.Popen[str]"
    client: Contestant
    start_up: float

    def ask(self, command: str) -> str:
        assert self.simulated.stdout
        print(command, file=self.simulated.stdin, flush=True)
        if not (answer := self.simulated.stdout.readline()):
            raise BenchmarkError("the simulated workers have ended")
        return answer

    def counts(self) -> Counts:
        return Counts(*map(int, self.ask("counts").split()))

    def run(self, work: str, count: int) -> float:
        seconds, devices = self.client.run(work, count)
        if devices != self.workers * DEVICES:
            raise BenchmarkError(f"a step ran on {devices} of {self.workers * DEVICES} devices")
        return seconds


def run(pairs: int) -> Iterator[Row]:
    yield from rows([measure(workers, pairs) for workers in WORKERS])
    samples = [program_copies(PROGRAM_WORKERS) for _ in range(pairs)]
    copies = median(samples)
    work = f"A program of {PROGRAM_BYTES // usage.MIB} MiB to {PROGRAM_WORKERS:,} simulated workers"
    ours = f"{copies:,.1f} ({min(samples):,.1f}-{max(samples):,.1f}) copies from the controller"
    yield Row(work, ours, f"<= {ALLOWED_COPIES}", copies <= ALLOWED_COPIES)


def rows(figures: list[Figures]) -> Iterator[Row]:
    sizes = " / ".join(f"{workers:,}" for workers in WORKERS)
    for name, (title, unit, size) in UNITS.items():
        values = [getattr(one, name) for one in figures]
        excess = (values[-1] / values[-2]) / (WORKERS[-1] / WORKERS[-2])
        met, target = excess <= ALLOWED_EXCESS, "linear"
        if name == "step_cpu":
            met &= values[-1] <= ALLOWED_STEP_SECONDS
            target += f", <= {ALLOWED_STEP_SECONDS / size:.1f} {unit}"
        ours = " / ".join(f"{value / size:,.1f}" for value in values)
        yield Row(f"{title}, {sizes} simulated workers", f"{ours} {unit}", target, met)


def measure(workers: int, samples: int) -> Figures:
    with simulate(workers) as cluster:
        step_past_snapshot(cluster, STEPS)
        sent, cpu = cluster.counts().bytes_received, usage.cpu_seconds(cluster.controller)
        steps, seconds = step_past_snapshot(cluster, samples * STEPS)
        cpu = usage.cpu_seconds(cluster.controller) - cpu
        sent = cluster.counts().bytes_received - sent
        recovery = median(recover(cluster) for _ in range(samples))
        if (recoveries := cluster.client.run("recoveries", 0)[1]) != samples:
            raise BenchmarkError(f"{samples} losses led to {recoveries} recoveries")
        memory = usage.peak_bytes(cluster.controller)
    return Figures(cpu / steps, seconds / steps, sent / steps, memory, cluster.start_up, recovery)


def step_past_snapshot(cluster: Cluster, least: int) -> tuple[int, float]:
    """Take `least` steps, and go on to the end of a snapshot. Give the steps and their time."""
    seconds, steps = cluster.run("steps", least), least
    snapshots, deadline = cluster.counts().snapshots, time.monotonic() + SNAPSHOT_SECONDS
    while cluster.counts().snapshots == snapshots:
        if time.monotonic() > deadline:
            raise BenchmarkError(f"no snapshot was taken in {SNAPSHOT_SECONDS} s")
        seconds, steps = seconds + cluster.run("steps", STEPS), steps + STEPS
    # The controller may only just have heard from the last worker.
    return steps + STEPS, seconds + cluster.run("steps", STEPS)


def recover(cluster: Cluster) -> float:
    """The time from breaking a worker's connection to the end of the script's next step."""
    began = time.perf_counter()
    cluster.ask("restart")
    cluster.run("steps", 1)
    return time.perf_counter() - began


def program_copies(workers: int) -> float:
    """All that the workers read from the controller for a new program, in units of its size."""
    with simulate(workers) as cluster:
        before = cluster.counts().bytes_received
        cluster.run("large", PROGRAM_BYTES)
        return (cluster.counts().bytes_received - before) / PROGRAM_BYTES


@contextmanager
def simulate(workers: int) -> Iterator[Cluster]:
    command = [str(launch.BYWAY), "controller", "--listen=127.0.0.1:0", f"--workers={workers}"]
    # Programs that were never compiled must not enter the user's cache.
    quiet = {"BYWAY_CACHE_DIR": "", "BYWAY_LOG": "error"}
    with launch.background(command, quiet, stderr=subprocess.PIPE) as controller:
        assert controller.stdout and controller.stderr
        if not (found := re.search(r"127\.0\.0\.1:\d+", said := controller.stderr.readline())):
            raise BenchmarkError(f"the controller did not start: {said}")
        # It reports each worker that joins, and must not wait for that to be read.
        threading.Thread(target=controller.stderr.read, daemon=True).start()
        began = time.perf_counter()
        command = [launch.idle_binary("idle-workers"), found[0], str(workers), str(DEVICES)]
        with launch.background(command, stderr=subprocess.DEVNULL) as simulated:
            if not select.select([controller.stdout], [], [], FORMING_SECONDS)[0]:
                raise BenchmarkError(f"{workers} workers did not join in {FORMING_SECONDS} s")
            start_up = time.perf_counter() - began
            with launch.connected("scale", found[0]) as client:
                yield Cluster(workers, controller.pid, simulated, client, start_up)


def plot(figures: list[Figures], path: Path) -> None:
    from matplotlib.figure import Figure

    sheet = Figure(figsize=(9, 5), layout="constrained")
    sheet.suptitle(f"Simulated workers of {DEVICES} devices, 1,000 arrays a step")
    for axes, (name, (title, unit, size)) in zip(
        sheet.subplots(2, 3).flat, UNITS.items(), strict=True
    ):
        values = [getattr(one, name) / size for one in figures]
        linear = [values[0] * workers / WORKERS[0] for workers in WORKERS]
        axes.loglog(WORKERS, values, "o-", label="measured")
        axes.loglog(WORKERS, linear, ":", color="grey", label="in proportion")
        axes.set(title=title, xlabel="workers", ylabel=unit)
        axes.set_xticks(WORKERS, [f"{workers:,}" for workers in WORKERS])
        axes.set_xticks([], minor=True)
    sheet.axes[0].legend()
    sheet.savefig(path, dpi=90)


if __name__ == "__main__":
    measured = [measure(workers, samples=7) for workers in WORKERS]
    print(format_table(list(rows(measured))))
    if sys.argv[1:]:
        plot(measured, Path(sys.argv[1]))
