"""The faults that a seed stands for, how each is done to a process, and what they cost."""

import os
import random
import signal
import subprocess
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Protocol

from scripts.chaos.cluster import WORKERS

# For heartbeats, and for a step that does not end.
TIMEOUT_SECONDS = 3

STEP_SECONDS = 0.2
WARM_UP_STEPS, TIMED_STEPS = 10, 50

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "notice": signal.SIGTERM}
KINDS = (*SIGNALS, "hang")

# This worker is never hit, so that its growth can be measured.
SURVIVOR = WORKERS - 1

# The least and the most seconds between two faults.
GAPS = (20, 40)

# No fault comes this close to the end, so that what each costs is counted.
LAST_SECONDS = 15


@dataclass(frozen=True)
class Fault:
    # In seconds from the start.
    due: float
    kind: str
    victim: int


class Target(Protocol):
    """A training run, as it is seen from outside."""

    # For each step, when its loss was first printed.
    loss_times: list[float]

    def pid_when_training(self, worker: int) -> int:
        """Waits until the run has got over earlier faults."""


def schedule(seed: int, seconds: float) -> list[Fault]:
    """Every four faults are one of each kind."""
    chance, due = random.Random(seed), 0.0
    faults: list[Fault] = []
    while True:
        for kind in chance.sample(KINDS, len(KINDS)):
            due += chance.uniform(*GAPS)
            if due > seconds - LAST_SECONDS:
                return faults
            faults.append(Fault(due, kind, chance.randrange(SURVIVOR)))


def prepare(folder: Path) -> None:
    """Builds the kernel that takes the time of a step and hangs, for all later child processes."""
    import jax

    source, library = Path(__file__).with_name("device_time.cc"), folder / "device_time.so"
    flags = ["-shared", "-fPIC", "-std=c++17", "-w", f"-I{jax.ffi.include_dir()}"]
    subprocess.run(["c++", *flags, str(source), "-o", str(library)], check=True)
    os.environ.update(SOAK_FOLDER=str(folder), SOAK_STEP_SECONDS=str(STEP_SECONDS))


def median_step(loss_times: Sequence[float]) -> float:
    return median(b - a for a, b in pairwise(loss_times[WARM_UP_STEPS:]))


def disturb(
    target: Target,
    faults: Sequence[Fault],
    seconds: float,
    step_seconds: float,
    before_fault: Callable[[], None] = lambda: None,
) -> float:
    """Does the faults, prints what they cost, and returns the goodput.

    That is the share of the time which the new steps would have taken an undisturbed run.
    """
    began, times = time.monotonic(), []
    for number, fault in enumerate(faults, 1):
        time.sleep(max(0, began + fault.due - time.monotonic()))
        pid = target.pid_when_training(fault.victim)
        before_fault()
        times.append(time.monotonic())
        if fault.kind == "hang":
            Path(os.environ["SOAK_FOLDER"], f"hang-{pid}").touch()
        else:
            os.kill(pid, SIGNALS[fault.kind])
        print(
            f"{times[-1] - began:6.0f} s, step {len(target.loss_times)}: {fault.kind} of worker "
            f"{fault.victim} ({number} of {len(faults)})",
            flush=True,
        )
        # A fault takes a moment to show, and the next must not be aimed at the same process.
        time.sleep(2 * TIMEOUT_SECONDS)
    time.sleep(max(0, began + seconds - time.monotonic()))
    ended, losses = time.monotonic(), list(target.loss_times)

    def pause(start: float, end: float) -> float:
        steps = losses[bisect_left(losses, start) - 1 : bisect_right(losses, end)]
        return max(b - a for a, b in pairwise([*steps, end]))

    pauses = [pause(start, end) for start, end in pairwise([*times, ended])]
    for kind in KINDS:
        if own := [p for fault, p in zip(faults, pauses, strict=True) if fault.kind == kind]:
            print(
                f"{kind}, {len(own)} times: no new step for {median(own):.1f} s "
                f"(at most {max(own):.1f})"
            )
    # The machine may have been busier while the undisturbed run was timed.
    step_seconds = min(step_seconds, median_step(losses))
    steps = bisect_right(losses, ended) - bisect_right(losses, began)
    print(f"{steps} steps in {ended - began:.0f} s, and {1000 * step_seconds:.1f} ms undisturbed")
    return steps * step_seconds / (ended - began)
