"""Faults under a script that has no recovery code, and must notice none of them.

Its losses, its callbacks, its checkpoints and its final state must be those of an undisturbed run
under `--recovery off`, bit for bit. The processes that outlive the faults must not have grown.
"""

import math
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import jax
import numpy as np
import orbax.checkpoint as ocp

from . import leaks
from .cluster import BYWAY, ChaosError, Run, Status, train
from .saboteur import SURVIVOR, Fault, Saboteur, recovery

# Shorter than the default, which a freeze would only have to wait out.
HEARTBEAT_SECONDS = 2
DETECTION_LIMITS = {signal.SIGKILL: 1.0, signal.SIGSTOP: 1.5 * HEARTBEAT_SECONDS}

# By then the script has compiled, and saved twice.
WARM_UP_STEPS = 150

# From this many faults on, some must have come during a snapshot and some during a replay.
ENOUGH_FAULTS = 50
REPORT_EVERY = 20


def run(
    kinds: list[signal.Signals], chance: random.Random, team_size: int | None, mode: str
) -> list[str]:
    """Prints what the faults cost, and returns the problems. A failed run's files are kept."""
    folder = Path(tempfile.mkdtemp(prefix="byway-chaos-"))
    flags = [f"--team-size={team_size}"] if team_size else []
    recovering = [*flags, f"--recovery={mode}", f"--heartbeat-timeout={HEARTBEAT_SECONDS}"]
    try:
        with train(folder / "disturbed", recovering) as disturbed:
            problems = disturb(disturbed, Saboteur(disturbed, kinds, chance))
        with train(folder / "undisturbed", [*flags, "--recovery=off"], disturbed.steps) as calm:
            calm.finish()
        problems += compare_lines(disturbed, calm) + compare_checkpoints(disturbed, calm)
    except ChaosError as error:
        problems = [str(error)]
    if problems:
        print(f"the logs and checkpoints are in {folder}")
    else:
        shutil.rmtree(folder)
    return problems


def disturb(run: Run, saboteur: Saboteur) -> list[str]:
    status = run.wait_for_steps(WARM_UP_STEPS)
    survivor = f"worker {SURVIVOR}"
    pids = {
        survivor: status["workers"][SURVIVOR]["pid"],
        "the controller": status["controller"]["pid"],
        "the script": status["clients"][0]["pid"],
    }
    saboteur.strike()
    early, reported = leaks.footprints(pids), 0
    while saboteur.remaining:
        saboteur.strike()
        if len(saboteur.faults) >= reported + REPORT_EVERY:
            reported += REPORT_EVERY
            print(f"{len(saboteur.faults)} faults by step {run.steps}", flush=True)
    late, status = leaks.footprints(pids), run.status()
    run.stop()
    run.finish()

    problems = report_faults(saboteur.faults, status)
    abandoned = {survivor: status["workers"][SURVIVOR]["abandoned_collectives"]}
    for name in pids:
        problems += leaks.report(name, early[name], late[name], abandoned.get(name))
    return problems + leftovers(run)


def report_faults(faults: Sequence[Fault], status: Status) -> list[str]:
    problems = []
    for kind, limit in DETECTION_LIMITS.items():
        if not (own := [fault for fault in faults if fault.kind == kind]):
            continue
        detections = [fault.detection for fault in own]
        line = (
            f"{kind.name}, {len(own)} times: noticed after {median(detections):.3f} s "
            f"(at most {max(detections):.3f}, limit {limit:g})"
        )
        if pauses := [fault.pause for fault in own if fault.pause is not None]:
            line += (
                f"; the {len(pauses)} that came alone paused the script for "
                f"{median(pauses):.1f} s (at most {max(pauses):.1f})"
            )
        print(line)
        problems += [f"a {kind.name} was noticed too late"] * (max(detections) >= limit)

    during = {
        "a snapshot": sum(fault.in_snapshot for fault in faults),
        "a replay": sum(fault.in_replay for fault in faults),
        "a save": sum(fault.in_save for fault in faults),
    }
    print("faults during " + ", ".join(f"{what}: {count}" for what, count in during.items()))
    if len(faults) >= ENOUGH_FAULTS:
        problems += [f"no fault came during {what}" for what, count in during.items() if not count]
    counts = recovery(status)
    print(f"{counts['recoveries']} recoveries and {counts['snapshots']} snapshots")
    if (lost := sum(worker["incarnation"] - 1 for worker in status["workers"])) != len(faults):
        problems.append(f"{lost} workers were lost")
    if counts["protection"] == "none":
        problems.append(f"the script ended unprotected: {counts['unprotected_because']}")
    return problems


def leftovers(run: Run) -> list[str]:
    """Names the workers that do not let go of all arrays and snapshots."""
    for _ in range(300):
        holders = [w for w in run.status()["workers"] if w["bytes_in_use"] or w["snapshot_bytes"]]
        if not holders:
            break
        time.sleep(0.1)
    return [
        f"after the script's end, worker {w['id']} holds {w['bytes_in_use']} bytes of arrays, "
        f"{w['snapshot_bytes']} of snapshots and {w['abandoned_collectives']} abandoned collectives"
        for w in holders
    ]


def compare_lines(ours: Run, theirs: Run) -> list[str]:
    every_step = list(range(1, ours.steps + 1))
    losses = [float.fromhex(loss) for _, loss in ours.lines["loss"]]

    def is_same(kind: str, steps: list[int]) -> bool:
        lines = sorted(ours.lines[kind])
        return [step for step, _ in lines] == steps and lines == sorted(theirs.lines[kind])

    checks = {
        "the loss has fallen": all(map(math.isfinite, losses)) and losses[-1] < losses[0],
        "the losses equal an undisturbed run's": is_same("loss", every_step),
        "the final state equals an undisturbed run's": is_same("final", every_step[-1:]),
        "each io_callback ran once": is_same("io_callback", every_step),
        "each debug.callback ran once": is_same("debug_callback", every_step),
    }
    print(f"after {ours.steps} steps:", *(f"{k}: {v}" for k, v in checks.items()), sep="\n  ")
    return [f"it is not so that {claim}" for claim, holds in checks.items() if not holds]


def compare_checkpoints(ours: Run, theirs: Run) -> list[str]:
    """Restores each one in this process, which is on native JAX."""
    names, expected = (sorted(p.name for p in run.checkpoints.iterdir()) for run in (ours, theirs))
    if names != expected or not names:
        return [f"only one of the runs has the checkpoints {sorted({*names} ^ {*expected})}"]
    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    args = {part: {"in": as_numpy, "out": as_numpy} for part in ("weights", "momentum")}

    def restore(run: Run, name: str) -> bytes:
        state = ocp.PyTreeCheckpointer().restore(
            run.checkpoints / name / "default", restore_args=args
        )
        return np.stack(jax.tree.leaves(state)).tobytes()

    wrong = [name for name in names if restore(ours, name) != restore(theirs, name)]
    print(f"  {len(names) - len(wrong)} of {len(names)} checkpoints restore to that run's bits")
    verify = [BYWAY, "checkpoint", "verify", str(ours.checkpoints)]
    verdict = subprocess.run(verify, capture_output=True, text=True, check=False)
    problems = [f"the checkpoints {', '.join(wrong)} differ"] * bool(wrong)
    return problems + [f"{verdict.stdout}{verdict.stderr}"] * bool(verdict.returncode)
