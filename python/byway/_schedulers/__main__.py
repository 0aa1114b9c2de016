"""The process that talks to a scheduler, or that is one of Slurm's other tasks."""

import json
import os
import sys
from pathlib import Path

from byway._schedulers import slurm
from byway._schedulers.plan import Failure, Plan, SchedulerError


def main(role: str, *args: str) -> int:
    if role == "slurm-task":
        return slurm.serve(Path(args[0]), float(args[1]))
    # What a library prints must not be taken for a report.
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def report(failure: Failure) -> None:
        reports.write(json.dumps(failure) + "\n")
        reports.flush()

    plan = Plan(**json.loads(sys.stdin.readline()))
    orders = map(json.loads, sys.stdin)
    try:
        if role == "ray":
            from byway._schedulers import ray

            ray.place(plan, orders, report)
        else:
            slurm.place(plan, orders, report)
    except SchedulerError as error:
        report(Failure(str(error)))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
