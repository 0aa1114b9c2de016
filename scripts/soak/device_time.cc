// A kernel that copies its argument and then sleeps, as a host does while its accelerator computes.
//
// It sleeps for SOAK_STEP_SECONDS. If the folder SOAK_FOLDER has a file hang-PID for its process,
// it removes that file and never returns.

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error DeviceTime(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
  static const std::chrono::duration<double> step(std::atof(std::getenv("SOAK_STEP_SECONDS")));
  static const std::string hang = std::getenv("SOAK_FOLDER") + ("/hang-" + std::to_string(getpid()));
  std::copy_n(x.typed_data(), x.element_count(), y->typed_data());
  if (unlink(hang.c_str()) == 0) {
    while (true) pause();
  }
  std::this_thread::sleep_for(step);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    device_time, DeviceTime,
    ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
