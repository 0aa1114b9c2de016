"""What JAX's plugins for CUDA and ROCm need in a worker, beyond what any plugin does."""

import importlib
import os
import sys
from contextlib import suppress
from typing import Any

import jax
from jax._src import hardware_utils, lib

PLATFORMS = ("cuda", "rocm")

# JAX's settings for fault tolerance, with which NCCL's communicators can be aborted.
_ABORTABLE = (
    "--xla_gpu_nccl_terminate_on_error=false",
    "--xla_gpu_nccl_async_execution=true",
    "--xla_gpu_nccl_blocking_communicators=false",
)

# XLA ends the process when a GPU has waited 30 or 40 s for the others, which may be waiting for a
# slow peer. The controller decides when a collective has failed.
_PATIENT_SECONDS = 604800
_EXECUTABLE_TIMEOUT = "xla_gpu_executable_terminate_timeout"
_FIRST_CALL_TIMEOUT = "xla_gpu_first_collective_call_terminate_timeout_seconds"

# A script imports these to use their kernels, which is what tells XLA of them.
_KERNELS = {
    "cuda": ("jax.experimental.mosaic.gpu", "jax.experimental.sparse"),
    "rocm": ("jax.experimental.sparse",),
}

# The variables that hide GPUs from a process. Of those in one group, the first that is set counts.
_MASKS: dict[str, list[tuple[str, ...]]] = {
    "cuda": [("CUDA_VISIBLE_DEVICES",)],
    "rocm": [("ROCR_VISIBLE_DEVICES",), ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")],
}

_NAMES = {"cuda": "CUDA", "rocm": "ROCm"}


def choose_platform() -> str:
    """What `gpu` means on this machine."""
    return "rocm" if not _has_gpu("cuda") and _has_gpu("rocm") else "cuda"


def configure() -> None:
    """Comes before the plugin is loaded. The user's own settings win."""
    timeouts = (
        f"--{flag}={_PATIENT_SECONDS}" for flag in (_EXECUTABLE_TIMEOUT, _FIRST_CALL_TIMEOUT)
    )
    os.environ["XLA_FLAGS"] = " ".join((*_ABORTABLE, *timeouts, os.environ.get("XLA_FLAGS", "")))
    os.environ.setdefault("XLA_PYTHON_CLIENT_ABORT_COLLECTIVES_ON_FAILURE", "1")


def configure_alone() -> None:
    """Comes before the client of a cluster's only worker is made. XLA aborts communicators only
    for a peer's sake, so this one need not pay for that in every collective."""
    os.environ["XLA_FLAGS"] = os.environ["XLA_FLAGS"].replace(" ".join(_ABORTABLE), "", 1).lstrip()


def explain_absence(platform: str, failures: list[str]) -> str:
    """Why JAX has no backend for the platform, given what its plugins have raised."""
    if not _has_gpu(platform):
        vendor = "NVIDIA" if platform == "cuda" else "AMD"
        return f"--platform {platform} needs an {vendor} GPU, and this machine has none"
    if failures:
        return f"JAX's {_NAMES[platform]} plugin did not load: {'; '.join(failures)}"
    extra = "cuda13" if platform == "cuda" else "rocm7-local"
    needs = f"--platform {platform} needs JAX's {_NAMES[platform]} plugin"
    return f"{needs}: pip install 'jax[{extra}]=={jax.__version__}'"


def claim(platform: str, wanted: int | None, share: tuple[int, int]) -> int:
    """Takes this worker's share of the GPUs that the process sees, and returns their number."""
    from byway.calibration import _staging

    (index, workers), found = share, _count_cuda() if platform == "cuda" else _count_rocm()
    count = wanted or max(found // workers, 1)
    if count * workers > found:
        masks = "".join(f" ({name}={value})" for name, value in _masks(platform))
        raise RuntimeError(
            f"{workers} x {count} GPUs are needed on this machine, "
            f"and {_NAMES[platform]} sees {found}{masks}"
        )
    select(platform, index * count, count)
    for module in _KERNELS[platform]:
        try:
            importlib.import_module(module)
        except ImportError as error:
            _warn(f"the kernels of {module} are missing: {error}")
    try:
        _staging.register(platform)
    except OSError as error:
        _warn(f"the kernels of byway.calibration are missing: {error}")
    return count


def select(platform: str, first: int, count: int) -> None:
    """Names the GPUs of the client that is made next."""
    own = range(first, first + count)
    jax.config.update(f"jax_{platform}_visible_devices", ",".join(map(str, own)))


def adjust(platform: str, options: Any) -> None:
    """Makes a client's compile options fit for this worker."""
    own = {
        # One worker compiles for all. XLA would wait for the others to do their part of the tuning.
        "xla_gpu_shard_autotuning": False,
        # A program carries this timeout with it, and the client has given it the usual one.
        f"{_EXECUTABLE_TIMEOUT}_seconds": int(_flag(_EXECUTABLE_TIMEOUT)),
    }
    options.env_option_overrides = list((dict(options.env_option_overrides) | own).items())
    if platform == "cuda" and lib.cuda_path is not None:
        options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = lib.cuda_path


def _flag(name: str) -> str:
    """The value that counts, of a flag that `configure` has set."""
    return os.environ["XLA_FLAGS"].rpartition(f"--{name}=")[2].split()[0].strip("\"'")


def _has_gpu(platform: str) -> bool:
    if platform == "cuda":
        return bool(hardware_utils.has_visible_nvidia_gpu())
    return hardware_utils.num_available_amd_gpus(stop_at=1) > 0


def _count_cuda() -> int:
    if lib.cuda_versions is None:
        raise RuntimeError(explain_absence("cuda", []))
    try:
        return int(lib.cuda_versions.cuda_device_count())
    except (RuntimeError, SystemError) as error:
        failure = f"it cannot count the GPUs: {error}"
        raise RuntimeError(explain_absence("cuda", [failure])) from None


def _count_rocm() -> int:
    """Asks the kernel, which knows of no masks: the profiler breaks if HIP starts before XLA."""
    listed = (sum(map(bool, value.split(","))) for _, value in _masks("rocm"))
    return min([max(hardware_utils.num_available_amd_gpus(), 0), *listed])


def _masks(platform: str) -> list[tuple[str, str]]:
    groups = ([name for name in group if name in os.environ] for group in _MASKS[platform])
    return [(names[0], os.environ[names[0]]) for names in groups if names]


def _warn(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr)
