"""Runs the checks in order, as far as each leaves the next a chance."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import byway
from byway import _threads
from byway._doctor import machine
from byway._doctor.report import Finding, Report, Verdict, name

_GPUS = ("cuda", "gpu", "rocm")


def main(
    address: str | None,
    credentials: str | None,
    platform: str | None,
    folder: str | None,
    timeout: float,
) -> int:
    report = Report()
    report.add([machine.check_versions()])
    if not report.has_failed:
        if address is None:
            opened = _start(report, platform, timeout)
        else:
            opened = _connect(report, address, credentials, timeout)
        if opened is not None:
            is_idle = _examine(report, folder, timeout, is_own=address is None)
            # Closing would wait for whatever hangs. The cluster ends with this process anyway.
            if is_idle:
                opened.close()
    print(report.summary(), flush=True)
    return int(report.has_failed)


def _start(report: Report, platform: str | None, timeout: float) -> byway.Cluster | None:
    """Checks this machine, and starts a small cluster on it."""
    has_nvidia = any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg"]))
    has_amd = os.path.exists("/dev/kfd")
    platform = platform or ("cuda" if has_nvidia else "rocm" if has_amd else "cpu")
    report.add(machine.check_limits(0, platform in _GPUS))
    try:
        # Two workers on CPUs use Gloo. One worker on GPUs takes them all.
        return byway.start(2 if platform == "cpu" else 1, platform=platform, start_timeout=timeout)
    except byway.ClusterError as error:
        advice = (
            "Install the platform's driver and JAX plugin if they are missing, name another with "
            "--platform, or give a slow machine a longer --timeout."
        )
        report.add([Finding(Verdict.FAILED, "devices", str(error), advice)])
        return None


def _connect(
    report: Report, address: str, credentials: str | None, timeout: float
) -> byway.Cluster | None:
    def check() -> Iterator[Finding]:
        status = byway.status(address, credentials=credentials)
        yield Finding(Verdict.OK, "controller", f"answers at {address}")
        # `byway run` starts its command while the cluster is forming.
        while "JAX_BACKEND_TARGET" in os.environ and _is_forming(status["workers"]):
            time.sleep(0.5)
            status = byway.status(address, credentials=credentials)
        yield from _check_membership(status["workers"])

    advice = "Check the address, that the controller runs, and that you have its credentials."
    if not _attempt(report, "controller", check, advice, timeout) or report.has_failed:
        return None
    try:
        return byway.connect(address, credentials=credentials)
    except byway.ClusterError as error:
        report.add([Finding(Verdict.FAILED, "controller", str(error), advice)])
        return None


def _is_forming(workers: list[dict[str, Any]]) -> bool:
    states = {worker["state"] for worker in workers}
    return "lost" not in states and states != {"up"}


def _check_membership(workers: list[dict[str, Any]]) -> Iterator[Finding]:
    advice = {
        "missing": "Start each with `byway worker --join`, and read what it prints.",
        "starting": "Try again when all have joined. `byway logs` shows how far each has come.",
        "lost": "`byway status` says why. Start a replacement for each.",
    }
    for state, hint in advice.items():
        if ids := [worker["id"] for worker in workers if worker["state"] == state]:
            yield Finding(Verdict.FAILED, "workers", f"{state}: {name(ids)}", hint)
    if any(worker["state"] in advice for worker in workers):
        return
    hosts: dict[str, list[int]] = {}
    for worker in workers:
        hosts.setdefault(worker["host"], []).append(worker["id"])
    yield Finding(Verdict.OK, "workers", f"all {len(workers)} are up; hosts: {len(hosts)}")
    if split := [host for host, ids in hosts.items() if ids[-1] - ids[0] >= len(ids)]:
        detail = f"those of {split[0]} are not consecutive: it has {name(hosts[split[0]])}"
        hint = "Meshes will cross the network. Leave out --slot, or give a host consecutive slots."
        yield Finding(Verdict.WARNING, "device ids", detail, hint)


def _examine(report: Report, folder: str | None, timeout: float, is_own: bool) -> bool:
    """Returns whether every check has ended in time."""
    from byway._doctor import cluster

    shared = None if folder is None else Path(folder).expanduser().absolute()
    if shared is None:
        report.add([Finding(Verdict.SKIPPED, "shared folder", "name one with --folder")])
    logs = "`byway logs` shows what the workers have printed."
    nccl = "On GPUs, NCCL_DEBUG=INFO shows more, and NCCL_SOCKET_IFNAME chooses the interface."
    steps: list[tuple[str, Callable[[], Iterable[Finding]], str]] = [
        ("devices", cluster.check_devices, logs),
        (
            "workers",
            lambda: cluster.check_workers(shared, with_limits=not is_own),
            f"Install the same Python and packages on every host. {logs}",
        ),
        ("network", cluster.check_network, f"Open all ports between the workers. {logs}\n{nccl}"),
    ]
    has_ended = all(_attempt(report, *step, timeout) for step in steps)
    # The folder may be what hangs.
    wait([_threads.submit("doctor", lambda: cluster.remove_probe(shared))], timeout=2)
    return has_ended


def _attempt(
    report: Report, check: str, run: Callable[[], Iterable[Finding]], advice: str, timeout: float
) -> bool:
    """Reports an error as the check's failure. Returns whether the check has ended in time."""
    try:
        outcome = _threads.submit("doctor", lambda: report.add(run()))
        error = outcome.exception(min(timeout, threading.TIMEOUT_MAX))
    except TimeoutError:
        detail = f"no answer in {timeout:g} s (--timeout)"
        stacks = "`byway stacks` names a worker that is frozen or stuck."
        hints = {"controller": advice, "network": f"{stacks}\n{advice}"}
        report.add([Finding(Verdict.FAILED, check, detail, hints.get(check, stacks))])
        return False
    if error is not None:
        report.add([Finding(Verdict.FAILED, check, str(error) or repr(error), advice)])
    return True


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Unlike a script's other children, this one is to use the script's cluster.
    os.environ.pop("BYWAY_CLIENT_PID", None)
    # A check that hangs has a thread inside JAX, which cannot be joined.
    os._exit(main(**json.loads(sys.argv[1])))
