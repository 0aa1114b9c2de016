"""The checks that need only one process's view of its machine. Workers run them too."""

import os
import platform
import resource
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from byway._doctor.report import Finding, Verdict
from byway._patches import JAX_RELEASES

# XLA starts several pools with a thread for each CPU.
_THREADS, _THREADS_PER_CPU = 128, 8

# Libraries, logs and checkpoints, beside the sockets to the other workers.
_FILES = 256

_NCCL_SHARED_BYTES = 1 << 30


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in "byway", "jax", "jaxlib":
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "missing"
    return found


def check_versions() -> Finding:
    found = versions()
    listed = ", ".join(f"{package} {version}" for package, version in found.items())
    advice = f"Install jax and jaxlib in one of these versions: {', '.join(JAX_RELEASES)}."
    if "missing" in found.values():
        return Finding(Verdict.FAILED, "versions", listed, advice)
    if not {found["jax"], found["jaxlib"]} <= set(JAX_RELEASES):
        return Finding(Verdict.WARNING, "versions", listed, advice)
    return Finding(Verdict.OK, "versions", listed)


def check_limits(sockets: int, has_gpus: bool) -> Iterator[Finding]:
    """For a worker that keeps so many connections to the others."""
    # A worker raises its soft limit to this one.
    files, needed = _limit(resource.RLIMIT_NOFILE, hard=True), _FILES + sockets
    advice = f"A worker needs about {needed}. Raise `ulimit -Hn`, or LimitNOFILE under systemd."
    yield _judge("open files", f"at most {files:.0f}", files >= needed, Verdict.FAILED, advice)

    cpus = len(os.sched_getaffinity(0))
    advice = "Allow more, for instance with Slurm's --cpus-per-task or a wider cpuset."
    yield _judge("CPUs", str(cpus), cpus > 1, Verdict.WARNING, advice)

    threads = min([_limit(resource.RLIMIT_NPROC), *_cgroup_limits()])
    needed = _THREADS + _THREADS_PER_CPU * cpus
    detail = "no limit" if threads == float("inf") else f"at most {threads:.0f}"
    advice = f"A worker may start {needed}. Raise `ulimit -u`, and pids.max or TasksMax."
    yield _judge("threads", detail, threads >= needed, Verdict.FAILED, advice)

    if has_gpus:
        size = shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0
        advice = "NCCL needs more. Give the container --shm-size, or a memory-backed emptyDir."
        detail = f"{size >> 20} MiB"
        yield _judge("/dev/shm", detail, size >= _NCCL_SHARED_BYTES, Verdict.WARNING, advice)
    if has_gpus and any(Path("/sys/class/infiniband").glob("*")):
        is_free = _limit(resource.RLIMIT_MEMLOCK) == float("inf")
        advice = "NCCL locks memory for InfiniBand. Set `ulimit -l unlimited`."
        detail = "no limit" if is_free else "limited"
        yield _judge("locked memory", detail, is_free, Verdict.WARNING, advice)


def check_shared(probe: Path, name: str) -> Finding:
    """Writes a file with this name into a folder that the client has made."""
    check = "shared folder"
    try:
        # NFS remembers for a while that a name was missing, but not past a listing.
        with suppress(OSError):
            os.listdir(probe.parent)
        (probe / name).write_text(name)
    except FileNotFoundError:
        advice = "Mount the same storage at this path on every host, or save to a bucket."
        detail = f"{probe.parent} is not the folder that the client sees"
        return Finding(Verdict.FAILED, check, detail, advice)
    except OSError as error:
        advice = "Let the user who runs the workers write there, and see that it has room."
        detail = f"cannot write to {probe.parent}: {error.strerror}"
        return Finding(Verdict.FAILED, check, detail, advice)
    return Finding(Verdict.OK, check, f"can write to {probe.parent}")


def _judge(check: str, detail: str, is_fine: bool, otherwise: Verdict, advice: str) -> Finding:
    if is_fine:
        return Finding(Verdict.OK, check, detail)
    return Finding(otherwise, check, detail, advice)


def _limit(kind: int, hard: bool = False) -> float:
    limit = resource.getrlimit(kind)[hard]
    return float("inf") if limit == resource.RLIM_INFINITY else limit


def _cgroup_limits() -> Iterator[int]:
    """The limits on tasks of this process's control group and of those above it."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "pids"):
                own = Path(group.lstrip("/"))
                for folder in own, *own.parents:
                    with suppress(OSError, ValueError):
                        yield int(
                            Path("/sys/fs/cgroup", controllers, folder, "pids.max").read_text()
                        )
