"""What JAX's CUDA plugin needs in a worker, beyond what any plugin does."""

import importlib
import os
import sys
from contextlib import suppress
from typing import Any

import jax
from jax._src import hardware_utils, lib

# JAX's settings for fault tolerance, with which NCCL's communicators can be aborted.
_FLAGS = (
    "--xla_gpu_nccl_terminate_on_error=false",
    "--xla_gpu_nccl_async_execution=true",
    "--xla_gpu_nccl_blocking_communicators=false",
)

# A script imports these to use their kernels, which is what tells XLA of them.
_KERNELS = ("jax.experimental.mosaic.gpu", "jax.experimental.sparse")

_NO_GPU = "--platform cuda needs an NVIDIA GPU, and this machine has none"


def configure() -> None:
    """Comes before the plugin is loaded. The user's own settings win."""
    os.environ["XLA_FLAGS"] = " ".join((*_FLAGS, os.environ.get("XLA_FLAGS", "")))
    os.environ.setdefault("XLA_PYTHON_CLIENT_ABORT_COLLECTIVES_ON_FAILURE", "1")


def explain_absence(failures: list[str]) -> str:
    """Why JAX has no CUDA backend, given what its plugins have raised."""
    if not hardware_utils.has_visible_nvidia_gpu():
        return _NO_GPU
    if failures:
        return f"JAX's CUDA plugin did not load: {'; '.join(failures)}"
    return f"--platform cuda needs JAX's CUDA plugin: pip install 'jax[cuda13]=={jax.__version__}'"


def claim(wanted: int | None, share: tuple[int, int]) -> int:
    """Takes this worker's share of the GPUs that the process sees, and returns their number."""
    from byway.calibration import _staging

    (index, workers), versions = share, lib.cuda_versions
    if versions is None:
        raise RuntimeError(explain_absence([]))
    try:
        found = versions.cuda_device_count()
    except (RuntimeError, SystemError) as error:
        raise RuntimeError(explain_absence([f"it cannot count the GPUs: {error}"])) from None
    count = wanted or max(found // workers, 1)
    if count * workers > found:
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise RuntimeError(
            f"{workers} x {count} GPUs are needed on this machine, and CUDA sees {found}"
            + ("" if mask is None else f" (CUDA_VISIBLE_DEVICES={mask})")
        )
    own = range(index * count, (index + 1) * count)
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
    for module in _KERNELS:
        try:
            importlib.import_module(module)
        except ImportError as error:
            with suppress(OSError):
                print(f"the kernels of {module} are missing: {error}", file=sys.stderr)
    _staging.register()
    return count


def adjust(options: Any) -> None:
    """Makes a client's compile options fit for this worker."""
    # One worker compiles for all. XLA would wait for the others to do their part of the tuning.
    overrides = dict(options.env_option_overrides) | {"xla_gpu_shard_autotuning": False}
    options.env_option_overrides = list(overrides.items())
    if lib.cuda_path is not None:
        options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = lib.cuda_path
