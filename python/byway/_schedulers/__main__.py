"""The process that talks to a scheduler, or that is one of Slurm's other tasks."""

import json
import os
import sys
from pathlib import Path

from byway._schedulers import slurm
from byway._schedulers.plan import Plan, SchedulerError


def main(role: str, *args: str) -> int:
    if role == "slurm-task":
        return slurm.serve(Path(args[0]), float(args[1]))
    # What a library prints must not be taken for a report.
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def report(cause: str) -> None:
        print(json.dumps(cause), file=reports, flush=True)

    plan = Plan(**json.loads(sys.stdin.readline()))
    losses = ((int(slot), int(pid)) for slot, pid in map(str.split, sys.stdin))
    try:
        if role == "ray":
            from byway._schedulers import ray

            ray.place(plan, losses, report)
        else:
            slurm.place(plan, losses, report)
    except SchedulerError as error:
        report(str(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
