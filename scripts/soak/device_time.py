"""Registers the kernel of `device_time.cc`, which has been built in SOAK_FOLDER."""

import ctypes
import os

import jax

_library = ctypes.cdll.LoadLibrary(f"{os.environ['SOAK_FOLDER']}/device_time.so")
jax.ffi.register_ffi_target("device_time", jax.ffi.pycapsule(_library.device_time))
