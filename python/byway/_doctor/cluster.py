"""The checks of the cluster that JAX uses. Each takes the path that a script's work would."""

import json
import os
import shutil
import statistics
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import colocated_python
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from byway._doctor import machine
from byway._doctor.report import Finding, Verdict, merged, name

_PROBE = f"byway-doctor-{uuid.uuid4().hex}"

_SURVEY_BYTES = 16 << 10
_PROBE_BYTES = 16 << 20

# Up to so many workers, every pair is tried.
_ALL_PAIRS = 16

# About what gigabit Ethernet carries, in bytes a second.
_SLOW = 100e6

_LISTED_FAILURES = 8

_NETWORK = (
    "Let the workers reach each other on all ports, without NAT. "
    "`byway worker --advertise` chooses the address."
)


def check_devices() -> Iterator[Finding]:
    kinds = Counter(device.device_kind for device in jax.devices())
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    client = jax.devices()[0].client
    version = " ".join(client.platform_version.split())
    yield Finding(Verdict.OK, "devices", f"{listed} ({version})")


def check_workers(folder: Path | None, with_limits: bool) -> Iterator[Finding]:
    """Has each worker look at its own machine."""
    probe = None if folder is None else folder / _PROBE
    if probe is not None:
        try:
            probe.mkdir()
        except OSError as error:
            advice = "Make the folder, and let this user write to it."
            detail = f"cannot write to {folder}: {error.strerror}"
            yield Finding(Verdict.FAILED, "shared folder", detail, advice)
            probe = None
    try:
        surveys = _survey_all(probe, with_limits)
        written = [] if probe is None else os.listdir(probe)
    finally:
        remove_probe(folder)
    own, findings = machine.versions(), {}
    for worker, (theirs, rows) in enumerate(surveys):
        found = [Finding(Verdict(verdict), *rest) for verdict, *rest in rows]
        if theirs["jaxlib"] != own["jaxlib"]:
            detail = f"{theirs['jaxlib']}, and {own['jaxlib']} here"
            found.append(Finding(Verdict.WARNING, "jaxlib", detail, "Install the same everywhere."))
        has_written = any(f.check == "shared folder" and f.verdict == Verdict.OK for f in found)
        if has_written and str(worker) not in written:
            advice = "Use storage on which a file shows on all hosts once it has been closed."
            detail = f"a file written to {folder} does not show here"
            found.append(Finding(Verdict.FAILED, "shared folder", detail, advice))
        findings[worker] = found
    yield from merged(findings)


def remove_probe(folder: Path | None) -> None:
    if folder is not None:
        shutil.rmtree(folder / _PROBE, ignore_errors=True)


def check_network() -> Iterator[Finding]:
    devices = _one_of_each_worker()
    if len(devices) > 1:
        unreachable = list(_find_unreachable(devices))
        yield from unreachable or [Finding(Verdict.OK, "reach", "the workers reach each other")]
        if unreachable:
            # Gloo would try to connect for minutes.
            yield Finding(Verdict.SKIPPED, "speed and collectives", "they need all connections")
            return
        try:
            yield _measure_speed(devices)
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith("RESOURCE_EXHAUSTED"):
                raise
            yield Finding(Verdict.SKIPPED, "speed", "the running scripts leave no memory for this")
    yield _check_collective()


def _one_of_each_worker() -> list[Any]:
    firsts = {device.byway_worker: device for device in reversed(jax.devices())}
    return [firsts[worker] for worker in sorted(firsts)]


def _survey_all(probe: Path | None, with_limits: bool) -> list[Any]:
    counts = Counter(device.byway_worker for device in jax.devices())
    # Gloo connects each pair of devices, and byway each pair of workers in both directions.
    has_gpus = jax.devices()[0].platform == "gpu"
    pairs = 0 if has_gpus or len(counts) == 1 else max(counts.values()) * jax.device_count()
    sockets = pairs + 2 * len(counts) if with_limits else None
    hosts = colocated_python.colocated_cpu_devices(_one_of_each_worker())
    rows = NamedSharding(Mesh(np.array(hosts), "workers"), PartitionSpec("workers"))
    spec = jax.ShapeDtypeStruct((len(hosts), _SURVEY_BYTES), np.uint8, sharding=rows)
    survey: Any = colocated_python.colocated_python(
        lambda ids: _survey(probe, sockets, has_gpus, ids)
    )
    texts = survey.specialize(out_specs_fn=lambda _: spec)(
        jax.device_put(np.arange(len(hosts)), rows)
    )
    return [json.loads(text.tobytes()) for text in np.asarray(texts)]


def _survey(probe: Path | None, sockets: int | None, has_gpus: bool, workers: jax.Array) -> Any:
    """Runs on a worker, and gives JSON as a row of bytes."""
    (own,) = workers.addressable_shards
    findings = []
    if sockets is not None:
        findings += [machine.check_versions(), *machine.check_limits(sockets, has_gpus)]
    if probe is not None:
        findings.append(machine.check_shared(probe, str(own.data.item())))
    text = json.dumps([machine.versions(), findings]).encode().ljust(_SURVEY_BYTES)
    row = jax.device_put(np.frombuffer(text, np.uint8)[None], own.device)
    shape = len(workers), _SURVEY_BYTES
    return jax.make_array_from_single_device_arrays(shape, workers.sharding, [row])


def _find_unreachable(devices: list[Any]) -> Iterator[Finding]:
    """A worker connects to the one whose bytes it needs."""
    count = len(devices)
    steps = range(1, count) if count <= _ALL_PAIRS else [1, count // 2, count - 1]
    held = [jax.device_put(np.int32(0), device) for device in devices]
    pairs = [(worker, (worker + step) % count) for worker in range(count) for step in steps]
    copies = [jax.device_put(held[holder], devices[worker]) for worker, holder in pairs]
    failures: dict[int, dict[int, str]] = {}
    for (worker, holder), copy in zip(pairs, copies, strict=True):
        try:
            copy.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            failures.setdefault(holder, {})[worker] = str(error).splitlines()[0]
    worst = sorted(failures.items(), key=lambda entry: (-len(entry[1]), entry[0]))
    for holder, errors in worst[:_LISTED_FAILURES]:
        detail = f"{name(sorted(errors))} cannot reach worker {holder}\n{errors[min(errors)]}"
        yield Finding(Verdict.FAILED, "reach", detail, _NETWORK)
    if rest := sorted(holder for holder, _ in worst[_LISTED_FAILURES:]):
        yield Finding(Verdict.FAILED, "reach", f"some cannot reach {name(rest)} either", _NETWORK)


def _measure_speed(devices: list[Any]) -> Finding:
    """Passes one array around all workers twice, and takes the better time of each hop."""
    array = jax.device_put(np.zeros(_PROBE_BYTES, np.uint8), devices[0]).block_until_ready()
    speeds = [0.0] * len(devices)
    for worker in [*range(len(devices))] * 2:
        began = time.perf_counter()
        array = jax.device_put(array, devices[(worker + 1) % len(devices)]).block_until_ready()
        speeds[worker] = max(speeds[worker], _PROBE_BYTES / (time.perf_counter() - began))
    slowest = speeds.index(min(speeds))
    detail = (
        f"{statistics.median(speeds) / 1e6:.0f} MB/s between workers, and at least "
        f"{speeds[slowest] / 1e6:.0f} MB/s (worker {slowest} to {(slowest + 1) % len(devices)})"
    )
    if speeds[slowest] >= _SLOW:
        return Finding(Verdict.OK, "speed", detail)
    advice = "If the hosts have a faster network, name its interface in `byway worker --advertise`."
    return Finding(Verdict.WARNING, "speed", detail, advice)


def _check_collective() -> Finding:
    count = jax.device_count()
    rows = NamedSharding(Mesh(np.array(jax.devices()), "all"), PartitionSpec("all"))
    total = int(jax.device_put(np.ones(count, np.int32), rows).sum())
    if total != count:
        advice = "Run the same sum in native JAX on these hosts, to tell XLA's fault from byway's."
        return Finding(Verdict.FAILED, "collectives", f"{count} ones add up to {total}", advice)
    return Finding(Verdict.OK, "collectives", "a sum over all devices is right")
