"""The real controller and client with many simulated workers: `python -m benchmarks.scale PLOT`.

Simulated workers hold no values to take snapshots of, so the cluster runs with `--recovery off`,
and after a loss the script makes its arrays again by itself.
"""

import re
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import launch, usage
from benchmarks.contest import BenchmarkError, Contestant
from benchmarks.report import Row, format_table

WORKERS = (16, 128, 1024)
DEVICES = 8
STEPS = 20
FORMING_SECONDS = 60
ALLOWED_STEP_SECONDS = 0.01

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
    "recovery": ("Restart after a loss", "ms", 1e-3),
}


def run(pairs: int) -> Iterator[Row]:
    return rows([measure(workers, pairs) for workers in WORKERS])


def rows(figures: list[Figures]) -> Iterator[Row]:
    sizes = " / ".join(f"{workers:,}" for workers in WORKERS)
    for name, (title, unit, size) in UNITS.items():
        values = [getattr(one, name) for one in figures]
        excess = (values[-1] / values[-2]) / (WORKERS[-1] / WORKERS[-2])
        met, target = excess <= ALLOWED_EXCESS, "linear"
        if name == "step_cpu":
            met &= values[-1] < ALLOWED_STEP_SECONDS
            target += f", < {ALLOWED_STEP_SECONDS / size:.0f} {unit}"
        ours = " / ".join(f"{value / size:,.1f}" for value in values)
        yield Row(f"{title}, {sizes} simulated workers", f"{ours} {unit}", target, met)


def measure(workers: int, samples: int) -> Figures:
    command = [str(launch.BYWAY), "controller", "--listen=127.0.0.1:0", f"--workers={workers}"]
    command += launch.RECOVERY_OFF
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
                steps = [step(client, controller.pid, simulated, workers) for _ in range(samples)]
                recovery = median(recover(client, simulated, workers) for _ in range(samples))
                cpu, seconds, sent = map(median, zip(*steps, strict=True))
                memory = usage.peak_bytes(controller.pid)
    return Figures(cpu, seconds, sent, memory, start_up, recovery)


def step(
    client: Contestant, controller: int, simulated: "subprocess.Popen[str]", workers: int
) -> tuple[float, float, float]:
    """The controller's processor time, the time that passes, and the bytes sent, for each step."""
    sent, cpu = bytes_received(simulated), usage.cpu_seconds(controller)
    seconds = checked(client, "steps", STEPS, workers)
    cpu, sent = usage.cpu_seconds(controller) - cpu, bytes_received(simulated) - sent
    return cpu / STEPS, seconds / STEPS, sent * workers / STEPS


def recover(client: Contestant, simulated: "subprocess.Popen[str]", workers: int) -> float:
    print("restart", file=simulated.stdin, flush=True)
    return checked(client, "recover", 1, workers)


def checked(client: Contestant, work: str, count: int, workers: int) -> float:
    seconds, devices = client.run(work, count)
    if devices != workers * DEVICES:
        raise BenchmarkError(f"a step ran on {devices} of {workers * DEVICES} devices")
    return seconds


def bytes_received(simulated: "subprocess.Popen[str]") -> int:
    assert simulated.stdout
    print("bytes", file=simulated.stdin, flush=True)
    return int(simulated.stdout.readline())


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
