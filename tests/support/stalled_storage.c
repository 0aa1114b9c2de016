// For a worker's LD_PRELOAD: makes its syncs wait for as long as a file exists in $STALLS.
//
// `data` stalls the sync of any file. `commit` stalls that of a folder that has an OCDBT manifest,
// and `folder` that of one that has a zarr array or a safetensors model.

#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static void wait_while(const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("STALLS"), name);
  while (access(path, F_OK) == 0) usleep(5000);
}

int fdatasync(int file) {
  wait_while("data");
  return syscall(SYS_fdatasync, file);
}

int fsync(int file) {
  wait_while("data");
  if (faccessat(file, "manifest.ocdbt", F_OK, 0) == 0) wait_while("commit");
  if (faccessat(file, ".zarray", F_OK, 0) == 0) wait_while("folder");
  if (faccessat(file, "model.safetensors", F_OK, 0) == 0) wait_while("folder");
  return syscall(SYS_fsync, file);
}
