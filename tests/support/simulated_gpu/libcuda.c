/* The driver's calls that calibration makes, under CUDA's names and under HIP's.
   As on a GPU, a copy happens only once it is awaited. */
#include <string.h>

static _Thread_local struct { void *to; const void *from; size_t bytes; } pending;

static int enqueue(void *to, const void *from, size_t bytes) {
  pending.to = to, pending.from = from, pending.bytes = bytes;
  return 0;
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
  return enqueue(to, from, bytes);
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
  return enqueue(to, from, bytes);
}

int cuStreamSynchronize(void *stream) {
  memcpy(pending.to, pending.from, pending.bytes);
  return 0;
}

int hipMemcpyDtoHAsync(void *, const void *, size_t, void *) __attribute__((alias("cuMemcpyDtoHAsync_v2")));
int hipMemcpyHtoDAsync(void *, const void *, size_t, void *) __attribute__((alias("cuMemcpyHtoDAsync_v2")));
int hipStreamSynchronize(void *) __attribute__((alias("cuStreamSynchronize")));
