"""`XLA_FLAGS` and the variables of XLA's libraries, set in a script whose XLA runs elsewhere.

A flag for the compiler travels with each program, and dumps come back. Whatever only a worker's
own environment can set gives a warning, unless the workers have it too.
"""

import functools
import json
import os
import re
import shlex
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax._src.interpreters import mlir
from jaxlib import _jax

from byway import _native, _plugin
from byway._native import Session
from byway._patches import backend

# Flags that name a file, which the controller drops, and flags that XLA reads as it starts or runs.
_PROCESS_FLAG = re.compile(
    r"^(?!xla_)|_(dump|dumping|dir|directory|file|filename|path|load"
    r"|timeout|nccl|nvshmem|host_platform)(_|$)"
)

_DEVICE_COUNT = "xla_force_host_platform_device_count"

# How the flags begin that mean nothing on each platform.
_FOREIGN_FLAGS: dict[str | None, tuple[str, ...]] = {
    "cpu": ("xla_gpu_", "xla_tpu_"),
    "cuda": ("xla_cpu_", "xla_tpu_"),
    "rocm": ("xla_cpu_", "xla_tpu_"),
    "tpu": ("xla_cpu_", "xla_gpu_"),
}

# The variables that the workers of each backend were started with.
_environments: "weakref.WeakKeyDictionary[Any, dict[str, str]]" = weakref.WeakKeyDictionary()

# Flags that XLA does not take for a single program.
_refused: set[tuple[str, str]] = set()


def compile_with(client: Any, module: Any, load: Callable[[Any], Any], options: Any) -> Any:
    """Calls `load` with the options and the script's flags."""
    overrides, dump = _review(client, dict(options.env_option_overrides))
    while True:
        amended = _amend(options, overrides)
        if "xla_dump_to" in dump:
            _fetch_dump(backend.session_of(client), module, amended, dump)
        try:
            return load(amended)
        except jax.errors.JaxRuntimeError as error:
            named = re.search(r"(?:compile|setting) option:? '?(\w+)", str(error))
            if named is None or named[1] not in overrides:
                raise
            value = overrides.pop(named[1])
            _refused.add((named[1], value))
            _warn(
                f"--{named[1]}={value} in XLA_FLAGS has no effect: XLA had read its flags, and "
                "does not take this one for a single program. Set it before JAX starts, or "
                "with --worker-env."
            )


def adopt(client: Any) -> None:
    _review(client, {})
    wanted = jax.config.jax_num_cpu_devices
    if wanted != -1 and not _has_cpus(client, str(wanted)):
        _warn_unheard(f"jax_num_cpu_devices={wanted}", None)


def _review(client: Any, explicit: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Warns of what cannot take effect. Gives the flags to add to a program, and those of dumps."""
    if client not in _environments:
        with suppress(_native.ClusterError):
            _environments[client] = json.loads(backend.session_of(client).environment())
    theirs = _environments.get(client, os.environ)
    platform = client._raw_platform if client._raw_platform in _FOREIGN_FLAGS else None
    for name in [name for name in list(os.environ) if _native.concerns_xla(name, platform)]:
        value = os.environ.get(name)
        is_own_choice = name != "CUDA_VISIBLE_DEVICES" or value != _inherited().get(name)
        if name != "XLA_FLAGS" and value != theirs.get(name) and is_own_choice:
            _warn_unheard(f"{name}={value}", f"{name}={value}")
    own, workers = _parse(os.environ.get("XLA_FLAGS", "")), _parse(theirs.get("XLA_FLAGS", ""))
    flags = workers | own
    dump = {k: _text(v) for k, v in {**flags, **explicit}.items() if k.startswith("xla_dump_")}
    dump = {k: v for k, v in dump.items() if k == "xla_dump_to" or not k.endswith("_to")}
    dump = dump if dump.get("xla_dump_to") else {}
    # These are in each program's options already.
    parsed = _parse(_plugin.first_xla_flags)
    overrides = {}
    for name, value in flags.items():
        if name in dump or name in explicit or name.startswith(_FOREIGN_FLAGS.get(platform, ())):
            continue
        if not _PROCESS_FLAG.search(name):
            if parsed.get(name) != value and (name, value) not in _refused:
                overrides[name] = value
        elif workers.get(name) != value:
            flag = f"--{name}={value}"
            if name != _DEVICE_COUNT:
                _warn_unheard(f"{flag} in XLA_FLAGS", f"XLA_FLAGS={flag}")
            elif not _has_cpus(client, value):
                _warn_unheard(f"{flag} in XLA_FLAGS", None)
    return overrides, dump


def _has_cpus(client: Any, count: str) -> bool:
    """Whether the cluster or each worker has this many, or else the number is the local CPU's."""
    of_one_worker = [device for device in client.devices() if device.byway_worker == 0]
    counts = client.device_count(), len(of_one_worker)
    return client._raw_platform != "cpu" or count in map(str, counts)


def _amend(options: Any, overrides: Mapping[str, str]) -> Any:
    if not overrides:
        return options
    amended = _jax.CompileOptions.ParseFromString(options.SerializeAsString())
    added = [(name, _text(value)) for name, value in overrides.items()]
    amended.env_option_overrides = [*added, *options.env_option_overrides]
    return amended


def _fetch_dump(session: Session, module: Any, options: Any, flags: Mapping[str, str]) -> None:
    folder = Path(flags["xla_dump_to"]).expanduser()
    wanted = [flag for flag in flags.items() if flag[0] != "xla_dump_to"]
    try:
        files = session.dump(mlir.module_to_bytecode(module), options.SerializeAsString(), wanted)
        folder.mkdir(parents=True, exist_ok=True)
        for name, contents in files:
            (folder / Path(os.fsdecode(name)).name).write_bytes(contents)
    except (_native.ClusterError, OSError) as error:
        _warn(f"cannot dump a program to {folder} for --xla_dump_to: {error}")


def _parse(flags: str) -> dict[str, str]:
    try:
        words = shlex.split(flags)
    except ValueError:
        words = flags.split()
    pairs = (word[2:].partition("=") for word in words if word.startswith("--"))
    return {name: value if equals else "true" for name, equals, value in pairs}


def _text(value: object) -> str:
    """As an override, XLA takes truth only in Python's spelling."""
    return {"true": "True", "false": "False"}.get(str(value), str(value))


@functools.cache
def _inherited() -> dict[str, str]:
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def _warn_unheard(what: str, assignment: str | None) -> None:
    """Without an assignment, the setting is the number of devices."""
    remedy = "--workers and --devices-per-worker, which not even --worker-env overrides"
    if assignment is not None:
        remedy = f"--worker-env {shlex.quote(assignment)}"
    _warn(f"{what} has no effect on the workers, which have started. Start byway with {remedy}.")


@functools.cache
def _warn(message: str) -> None:
    warnings.warn(f"byway: {message}", RuntimeWarning, stacklevel=1)
