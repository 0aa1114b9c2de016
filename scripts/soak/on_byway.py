"""The faults under byway, with a spare. The weights, the goodput and the memory are checked."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from scripts.chaos import leaks
from scripts.chaos.cluster import Run, Status, train
from scripts.chaos.saboteur import recovery

from . import faults
from .faults import SURVIVOR, TIMED_STEPS, TIMEOUT_SECONDS, WARM_UP_STEPS, Fault

LEAST_GOODPUT = 0.85

SCRIPT = (sys.executable, "-m", "scripts.soak.training")
KERNEL = f"--worker-import={Path(__file__).with_name('device_time.py')}"
UNPROTECTED = ("--recovery=off",)
PROTECTED = (
    "--spares=1",
    f"--heartbeat-timeout={TIMEOUT_SECONDS}",
    f"--launch-deadline={TIMEOUT_SECONDS}",
)

# The memory is first measured after a fault of each kind, when all has been used once.
EARLY_FAULTS = len(faults.KINDS)


class Training:
    """The disturbed run."""

    def __init__(self, run: Run) -> None:
        self.loss_times, self._run = run.loss_times, run

    def pid_when_training(self, worker: int) -> int:
        return int(self.settle()["workers"][worker]["pid"])

    def settle(self) -> Status:
        def is_settled(status: Status) -> bool:
            are_up = all(w["state"] == "up" and not w["preempted"] for w in status["workers"])
            return are_up and not recovery(status)["is_recovering"]

        self._run.wait_for_steps(1)
        return self._run.wait_for("a recovery", is_settled, 0.2)

    def footprints(self) -> dict[str, leaks.Footprint]:
        status = self.settle()
        pids = {f"worker {worker['id']}": worker["pid"] for worker in status["workers"]}
        pids["the controller"] = status["controller"]["pid"]
        return leaks.footprints(pids | {"the script": status["clients"][0]["pid"]})


def run(folder: Path, schedule: Sequence[Fault], seconds: float) -> tuple[float, list[str]]:
    """Returns the goodput and the problems."""
    with start(folder / "timed", UNPROTECTED, WARM_UP_STEPS + TIMED_STEPS) as timed:
        timed.finish()
    with start(folder / "disturbed", PROTECTED) as disturbed:
        training = Training(disturbed)
        samples: list[dict[str, leaks.Footprint]] = []
        disturbed.wait_for_steps(WARM_UP_STEPS)
        early_fault = min(EARLY_FAULTS, len(schedule) // 2)

        def measure() -> None:
            samples.append(training.footprints() if len(samples) == early_fault else {})

        step_seconds = faults.median_step(timed.loss_times)
        goodput = faults.disturb(training, schedule, seconds, step_seconds, measure)
        late, status = training.footprints(), disturbed.status()
        disturbed.stop()
        disturbed.finish()

    problems = [f"the goodput is under {LEAST_GOODPUT:.0%}"] * (goodput < LEAST_GOODPUT)
    if (lost := sum(worker["incarnation"] - 1 for worker in status["workers"])) != len(schedule):
        problems.append(f"{len(schedule)} faults have replaced {lost} workers")
    if status["workers"][SURVIVOR]["incarnation"] != 1:
        problems.append(f"worker {SURVIVOR} was replaced, and had had no fault")
    abandoned = {f"worker {w['id']}": w["abandoned_collectives"] for w in status["workers"]}
    for name, early in samples[early_fault].items():
        problems += leaks.report(name, early, late[name], abandoned.get(name))
    return goodput, problems + compare(folder, disturbed)


def compare(folder: Path, disturbed: Run) -> list[str]:
    """The undisturbed run has the same program, whose kernel does not sleep there."""
    flags = [*UNPROTECTED, "--worker-env=SOAK_STEP_SECONDS=0"]
    with start(folder / "undisturbed", flags, disturbed.steps) as calm:
        calm.finish()
    first, *_, last = (float.fromhex(loss) for _, loss in disturbed.lines["loss"])
    checks = {
        "the loss has fallen": last < first,
        "the losses equal an undisturbed run's": disturbed.lines["loss"] == calm.lines["loss"],
        "the weights equal an undisturbed run's": disturbed.lines["final"] == calm.lines["final"],
    }
    print(f"after {disturbed.steps} steps:", *(f"{k}: {v}" for k, v in checks.items()), sep="\n  ")
    return [f"it is not so that {claim}" for claim, holds in checks.items() if not holds]


def start(
    folder: Path, flags: Sequence[str], steps: int | None = None
) -> AbstractContextManager[Run]:
    return train(folder, [KERNEL, *flags], steps, SCRIPT)
