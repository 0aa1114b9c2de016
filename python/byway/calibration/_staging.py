"""The saver for CUDA devices, which copies each observed shard to the host and counts it there."""

import ctypes
import functools

import jax

from byway import _native

_DRIVER_CALLS = ("cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2", "cuStreamSynchronize")


@functools.cache
def register() -> None:
    """Tells this process's XLA of it."""
    driver = ctypes.CDLL("libcuda.so.1")
    calls = [ctypes.cast(driver[name], ctypes.c_void_p).value or 0 for name in _DRIVER_CALLS]
    for name, handler in _native.staged_calibration_handlers(*calls):
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler))
        jax.ffi.register_ffi_target(name, capsule, "CUDA")
