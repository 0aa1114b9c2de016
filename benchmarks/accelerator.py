"""How long byway leaves a device idle. The devices are the tests' simulated GPUs."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from benchmarks import launch
from benchmarks.contest import ROOT, BenchmarkError, Contestant, Round, alternate, per_operation
from benchmarks.report import Row, time_row

STEPS = 200
STEP_SECONDS = 0.01

# About that of PCIe 4 with 16 lanes, in bytes a second.
BANDWIDTH = 25e9

LEAST_BUSY = 0.98


def run(pairs: int) -> Iterator[Row]:
    for workers, devices in ((1, 2), (2, 1)):
        with simulated(workers, devices) as (byway, events):
            train(byway, "steps")
            # One long run, since the median of short ones would leave out the snapshots.
            steps, earlier = 2 * pairs * STEPS, byway.run("snapshots", 0).value
            share = busy_share(byway, events, steps)
            snapshots = byway.run("snapshots", 0).value - earlier
        yield Row(
            f"Simulated GPUs, {workers} x {devices}: 10 ms steps with 500 arrays and a fresh batch",
            f"{share:.1%} busy in {steps} steps with {snapshots} snapshots",
            f">= {LEAST_BUSY:.0%}",
            share >= LEAST_BUSY,
        )
    with simulated(1, 4) as (byway, _):
        rounds = alternate(
            lambda: train(byway, "two_meshes"), lambda: train(byway, "one_mesh"), pairs
        )
    title = "Simulated GPUs, 1 x 4: a step on each of two disjoint meshes"
    yield time_row(title, "on one mesh", per_operation(rounds, STEPS), at_most=1.1)


@contextmanager
def simulated(workers: int, devices: int) -> Iterator[tuple[Contestant, Path]]:
    """The program on simulated GPUs, and the file in which those record what they do."""
    source = ROOT / "tests/support/simulated_gpu"
    with tempfile.TemporaryDirectory() as folder:
        driver = ["-o", f"{folder}/libcuda.so.1", str(source / "libcuda.c")]
        subprocess.run(["cc", "-shared", "-fPIC", *driver], check=True)
        variables = {
            "PYTHONPATH": source,
            "LD_LIBRARY_PATH": folder,
            "CPU_PLUGIN": resources.files("xla_plugins.xla_cpu_pjrt") / "xla_cpu_pjrt.so",
            "SIMULATED_GPU_SECONDS": STEP_SECONDS,
            "SIMULATED_GPU_BANDWIDTH": BANDWIDTH,
            "SIMULATED_GPU_FOLDER": folder,
        }
        flags = ["--platform=cuda", *(f"--worker-env={k}={v}" for k, v in variables.items())]
        with launch.byway("accelerator", workers, devices, flags) as byway:
            yield byway, Path(folder, "events")


def train(byway: Contestant, work: str, steps: int = STEPS) -> Round:
    result = byway.run(work, steps)
    if set(result.value) != {steps}:
        raise BenchmarkError(f"{byway.name} computed {result.value} for {work}, not {steps}")
    return result


def busy_share(byway: Contestant, events: Path, steps: int) -> float:
    """The least busy worker's share of the time from its first step's start to its last's end."""
    events.write_text("")
    train(byway, "steps", steps)
    launches: dict[int, list[dict[str, float]]] = {}
    for event in map(json.loads, events.read_text().splitlines()):
        if event["event"] == "launch":
            launches.setdefault(event["pid"], []).append(event)
    longest = max(own[-1]["end"] - own[0]["start"] for own in launches.values())
    return steps * STEP_SECONDS / longest
