"""Workers in a Ray placement group, one `Supervisor` actor for each bundle.

Ray reserves the resources, assigns the GPUs, and restarts an actor that has died or lost its node.
The workers are processes of their own that talk to the controller, so no array passes through Ray.
"""

import logging
import sys
import threading
from collections import Counter
from typing import Any

from byway._schedulers.plan import Failure, Orders, Plan, Report, SchedulerError
from byway._schedulers.supervisor import Supervisor

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise SchedulerError("--ray needs Ray: pip install 'ray>=2.61'") from None

_REMINDER_SECONDS = 15

# One call keeps the process running, one lasts as long as each successor, and the others are brief.
_CALLS = 6


def place(plan: Plan, orders: Orders, report: Report) -> None:
    """Returns when the cluster stops. Ray then frees the group, which belongs to this process."""
    # `byway.start(ray=True)` arrives as text.
    address = "auto" if plan.ray_address == "True" else plan.ray_address
    if address == "local" or "://" in str(address):
        raise SchedulerError(f"--ray takes the HOST:PORT of a running Ray head, not {address}")
    supervisors: list[Any] = []
    threading.Thread(target=_run, args=(plan, address, supervisors, report), daemon=True).start()
    for verb, number, pid in orders:
        call = supervisors[number].obey.remote((verb, number, pid))
        if verb == "succeed":
            arguments = (call, Failure("", number, is_successor=True), report)
            threading.Thread(target=_await, args=arguments, daemon=True).start()
    if supervisors:
        ray.shutdown()


def _run(plan: Plan, address: str | None, supervisors: list[Any], report: Report) -> None:
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        running = _start(plan.with_default_host(_own_address()), supervisors)
    except Exception as error:  # noqa: BLE001
        report(Failure(f"cannot place the workers on Ray: {error}"))
        return
    numbers = {call: number for number, call in enumerate(running)}
    while running:
        (ended,), running = ray.wait(running)
        _await(ended, Failure("", numbers[ended]), report)


def _await(call: Any, failure: Failure, report: Report) -> None:
    try:
        ray.get(call)
    except ray.exceptions.RayError as error:
        report(failure._replace(cause=str(getattr(error, "cause", error))))


def _start(plan: Plan, supervisors: list[Any]) -> list[Any]:
    wanted = {"CPU": 1.0, "GPU": float(plan.gpus)} | dict(plan.ray_resources)
    bundle = {name: amount for name, amount in wanted.items() if amount}
    group = ray.util.placement_group([bundle] * plan.supervisors, plan.ray_strategy)
    while not group.wait(_REMINDER_SECONDS):
        free = {name: ray.available_resources().get(name, 0) for name in bundle}
        needed = f"{plan.supervisors} x {bundle}"
        print(f"byway: waiting for Ray to place {needed}; free are {free}", file=sys.stderr)
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    actor: Any = ray.remote(Supervisor)
    running, totals, seen = [], Counter(nodes.values()), Counter[str]()
    for number, index in enumerate(by_node(nodes)):
        supervisor = actor.options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            max_restarts=-1 if plan.max_restarts else 0,
            max_task_retries=-1 if plan.max_restarts else 0,
            max_concurrency=_CALLS,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        ).remote(plan, number)
        # Ray shows a worker only its own GPUs, but does not divide a node's memory.
        share = (0, 1) if plan.gpus else (seen[nodes[index]], totals[nodes[index]])
        seen[nodes[index]] += 1
        supervisors.append(supervisor)
        running.append(supervisor.keep.remote(share))
    return running


def by_node(nodes: dict[int, str]) -> list[int]:
    """Each supervisor's bundle, given the node of each bundle. A node's slots are consecutive."""
    first = {node: index for index, node in sorted(nodes.items(), reverse=True)}
    return sorted(nodes, key=lambda index: (first[nodes[index]], index))


def _own_address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
