"""Chooses the moments and the victims of faults, and times what follows.

It stays within what recovery promises. A second fault comes only once the replay has begun, by when
the first victim's replacement holds its copies again. No step meets a third, at which its program
would be blamed.
"""

import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from .cluster import WORKERS, Run, Status

# This worker is never hit, so that its growth can be measured. Callbacks come from the first.
SURVIVOR = WORKERS - 1

# The chances that a fault waits for a snapshot, and that another follows during its replay.
AT_SNAPSHOT, AT_REPLAY = 0.25, 0.3

# More steps than the script runs ahead, so that all which a fault has met are finished.
SETTLING_STEPS = 6

SNAPSHOT_TASKS = ("snapshot", "mirror")
QUICK_POLL = 0.001


@dataclass
class Fault:
    kind: signal.Signals
    # The seconds until the controller had noticed it.
    detection: float
    # Whether a snapshot or a replay ran just before it, and was unfinished when it was noticed.
    in_snapshot: bool
    in_replay: bool
    in_save: bool
    # The longest time between two of the script's steps, for a fault that came alone.
    pause: float | None = None


class Saboteur:
    def __init__(self, run: Run, kinds: list[signal.Signals], chance: random.Random) -> None:
        self.faults: list[Fault] = []
        self.remaining = list(kinds)
        self._run, self._random = run, chance

    def strike(self) -> None:
        """Hits a worker, perhaps hits one again, and waits until the script is under way again."""
        run, first = self._run, len(self.faults)
        if self._random.random() < AT_SNAPSHOT:
            status = run.wait_for("a snapshot", _is_taking_snapshot, QUICK_POLL)
        else:
            time.sleep(self._random.uniform(0, 0.3))
            status = run.status()
        steps = run.steps
        victim = self._hit(status)
        if self.remaining and self._random.random() < AT_REPLAY:
            run.wait_for("a replacement", _is_whole)
            status = run.wait_for("a replay", _has_begun_replay(victim), QUICK_POLL)
            self._hit(status)
        run.wait_for("a recovery", lambda now: _is_whole(now) and not _is_recovering(now), 0.05)
        run.wait_for_steps(SETTLING_STEPS)
        if len(self.faults) == first + 1:
            self.faults[-1].pause = max(b - a for a, b in pairwise(run.loss_times[steps - 1 :]))

    def _hit(self, before: Status) -> int:
        kind, victim = self.remaining.pop(), self._random.randrange(SURVIVOR)
        old = before["workers"][victim]
        os.kill(old["pid"], kind)
        began = time.monotonic()
        in_save = any(self._run.checkpoints.glob("*.orbax-checkpoint-tmp*"))

        def is_noticed(status: Status) -> bool:
            now = status["workers"][victim]
            return bool(now["state"] != "up" or now["incarnation"] != old["incarnation"])

        poll = QUICK_POLL if kind == signal.SIGKILL else 0.02
        after = self._run.wait_for(f"the loss of worker {victim}", is_noticed, poll)
        detection = time.monotonic() - began

        def has_same(count: str) -> bool:
            return bool(recovery(before)[count] == recovery(after)[count])

        in_snapshot = _is_taking_snapshot(before) and has_same("snapshots")
        in_replay = _is_recovering(before) and has_same("recoveries")
        self.faults.append(Fault(kind, detection, in_snapshot, in_replay, in_save))
        return victim


def recovery(status: Status) -> Any:
    return status["clients"][0]["recovery"]


def _is_recovering(status: Status) -> bool:
    return bool(recovery(status)["is_recovering"])


def _is_whole(status: Status) -> bool:
    return all(worker["state"] == "up" for worker in status["workers"])


def _is_taking_snapshot(status: Status) -> bool:
    tasks = [worker["running"] for worker in status["workers"]]
    return not _is_recovering(status) and any(task in SNAPSHOT_TASKS for task in tasks)


def _has_begun_replay(replaced: int) -> Callable[[Status], bool]:
    """A replacement gets nothing but copies of snapshots until the replay begins."""

    def test(status: Status) -> bool:
        running = status["workers"][replaced]["running"]
        return not _is_recovering(status) or running not in (None, *SNAPSHOT_TASKS)

    return test
