"""The saver for GPUs, which copies each observed shard to the host and counts it there."""

import ctypes
import functools
from contextlib import suppress

import jax

from byway import _native

# The names of each platform's driver, and its calls that copy out, copy in, and wait for a stream.
_DRIVERS = {
    "cuda": (
        ["libcuda.so.1"],
        ["cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2", "cuStreamSynchronize"],
    ),
    "rocm": (
        ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"],
        ["hipMemcpyDtoHAsync", "hipMemcpyHtoDAsync", "hipStreamSynchronize"],
    ),
}

PLATFORMS = tuple(_DRIVERS)


@functools.cache
def register(platform: str) -> None:
    """Tells this process's XLA of it."""
    libraries, names = _DRIVERS[platform]
    driver = _load(libraries)
    calls = [ctypes.cast(driver[name], ctypes.c_void_p).value or 0 for name in names]
    for name, handler in _native.staged_calibration_handlers(*calls):
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler))
        jax.ffi.register_ffi_target(name, capsule, platform.upper())


def _load(libraries: list[str]) -> ctypes.CDLL:
    for library in libraries[:-1]:
        with suppress(OSError):
            return ctypes.CDLL(library)
    return ctypes.CDLL(libraries[-1])
