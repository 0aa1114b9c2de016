"""The tasks of one `srun` as a cluster: each is a worker, and the first has the controller too.

The first leaves the plan, with the controller's address and the credentials, in a folder that only
its user can read. It leaves the controller's orders there too, and a task that gives up leaves the
cause.
"""

import dataclasses
import json
import os
import re
import shutil
import signal
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from byway._schedulers.plan import Failure, Order, Orders, Plan, Report, SchedulerError
from byway._schedulers.supervisor import Supervisor

_PLAN, _ENDED, _ORDERS = "plan.json", "ended", "orders"
_SEEN, _FAILURE, _GPUS = ".seen", ".failure", ".gpus"
_POLL_SECONDS = 0.25

# Slurm names a task's GPUs in the first of these by their ids on the node. The others may count
# from 0 in every task, or be all that a site sets.
_GPU_LISTS = ("SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def place(plan: Plan, orders: Orders, report: Report) -> None:
    """The first task's part. Returns when the cluster stops."""
    plan, folder = (
        plan.with_default_host(os.uname().nodename),
        _folder(Path(plan.slurm_folder or "")),
    )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)
        (folder / _ORDERS).mkdir()
        _publish(folder / _PLAN, json.dumps(dataclasses.asdict(plan)))
    except OSError as error:
        raise SchedulerError(f"cannot write to {folder}: {error.strerror}") from None
    if len(os.sched_getaffinity(0)) == 1 < (os.cpu_count() or 1):
        print(
            "byway: the script, the controller and a worker share one CPU: "
            "give srun --cpus-per-task",
            file=sys.stderr,
        )
    supervisor = _supervisor(plan)
    own = threading.Thread(target=_keep, args=(supervisor, plan, folder), daemon=True)
    own.start()
    threading.Thread(target=_pass_on_failures, args=(folder, report), daemon=True).start()
    try:
        for verb, number, pid in orders:
            with suppress(OSError):
                (folder / _ORDERS / f"{verb}-{number}-{pid}").touch()
    finally:
        _close(folder, plan)
        supervisor.leave(signal.SIGKILL)
        own.join(timeout=2)


def serve(base: Path, timeout: float) -> int:
    """Any other task's part. Gives its exit code."""
    folder, deadline = _folder(base), time.monotonic() + timeout
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    while (plan := _find_plan(folder)) is None:
        if (folder / _ENDED).exists():
            return 0
        if time.monotonic() > deadline:
            print(
                f"byway: the first task has left nothing in {folder} for {timeout:g} s. "
                "If the nodes do not share that folder, name one with --slurm=FOLDER",
                file=sys.stderr,
            )
            return 1
        time.sleep(_POLL_SECONDS)
    with suppress(OSError):
        (folder / f"{os.environ['SLURM_PROCID']}{_SEEN}").touch()
    return 0 if _keep(_supervisor(plan), plan, folder) else 1


def share(gpus: int, folder: Path) -> tuple[int, int]:
    """This task's place among those on its node, or with GPUs among those that see the same ones.

    Slurm's options do not tell which those are: `--gpu-bind=closest`, for one, may give each task
    its own GPUs or several tasks the same. So the tasks of a node compare what they were given.
    """
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    node, task = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_LOCALID"])
    if not gpus or counts[node] == 1:
        return task, counts[node]
    files = [folder / f"{node}-{number}{_GPUS}" for number in range(counts[node])]
    try:
        _publish(files[task], next(filter(None, map(os.environ.get, _GPU_LISTS)), ""))
        while missing := {file.name for file in files} - set(names := os.listdir(folder)):
            if _PLAN not in names:
                raise SchedulerError(f"{len(missing)} of this node's tasks have not started")
            time.sleep(_POLL_SECONDS)
        lists = [set(file.read_text().split(",")) for file in files]
    except OSError as error:
        raise SchedulerError(f"cannot use {folder}: {error.strerror}") from None
    own = lists[task]
    for other in lists:
        if other != own and other & own:
            raise SchedulerError(
                f"two tasks on {os.uname().nodename} have the GPUs {','.join(sorted(own))} and "
                f"{','.join(sorted(other))}, which overlap: use --gpus-per-task or --gpu-bind=none"
            )
    return lists[:task].count(own), lists.count(own)


def _folder(base: Path) -> Path:
    """A job that is requeued keeps its id."""
    if base == Path("True"):
        base = Path("~/.cache/byway/slurm")
    names = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return base.expanduser().absolute() / "-".join(os.environ.get(name, "0") for name in names)


def _find_plan(folder: Path) -> Plan | None:
    with suppress(FileNotFoundError):
        # NFS remembers for a while that a name was missing, but not past a listing.
        if folder.name in os.listdir(folder.parent) and _PLAN in os.listdir(folder):
            if folder.stat().st_uid != os.getuid():
                sys.exit(f"byway: {folder} belongs to another user")
            return Plan(**json.loads((folder / _PLAN).read_text()))
    return None


def _close(folder: Path, plan: Plan) -> None:
    """A task that has not started yet must learn that it is too late."""
    with suppress(OSError):
        (folder / _ENDED).touch()
        (folder / _PLAN).unlink()
        if len(list(folder.glob(f"*{_SEEN}"))) == plan.supervisors - 1:
            shutil.rmtree(folder)


def _publish(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.touch(mode=0o600)
    draft.write_text(text)
    draft.rename(path)


def _supervisor(plan: Plan) -> Supervisor:
    supervisor = Supervisor(plan, int(os.environ["SLURM_PROCID"]))
    signal.signal(signal.SIGTERM, lambda *_: supervisor.leave(signal.SIGTERM))
    return supervisor


def _keep(supervisor: Supervisor, plan: Plan, folder: Path) -> bool:
    number = int(os.environ["SLURM_PROCID"])
    threading.Thread(target=_take_orders, args=(supervisor, number, folder), daemon=True).start()
    try:
        supervisor.keep(share(plan.gpus, folder))
    except SchedulerError as error:
        # A short script may have ended before this task reached the controller.
        return not _report(folder, Failure(str(error), number))
    if supervisor.is_leaving():
        _report(folder, Failure(f"task {number} has had SIGTERM, and starts no worker", number))
    return True


def _take_orders(supervisor: Supervisor, number: int, folder: Path) -> None:
    def obey(order: Order) -> None:
        try:
            supervisor.obey(order)
        except SchedulerError as error:
            _report(folder, Failure(str(error), number, is_successor=True))

    while True:
        time.sleep(_POLL_SECONDS)
        with suppress(OSError):
            for file in (folder / _ORDERS).glob(f"*-{number}-*"):
                verb, _, pid = file.name.split("-")
                file.unlink()
                threading.Thread(target=obey, args=[(verb, number, int(pid))], daemon=True).start()


def _report(folder: Path, failure: Failure) -> bool:
    """Returns whether the first task is still there to hear of it."""
    with suppress(OSError):
        if _PLAN in os.listdir(folder):
            _publish(folder / f"{uuid.uuid4()}{_FAILURE}", json.dumps(failure))
            return True
    return False


def _pass_on_failures(folder: Path, report: Report) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        with suppress(OSError):
            for failure in folder.glob(f"*{_FAILURE}"):
                report(Failure(*json.loads(failure.read_text())))
                failure.unlink()
