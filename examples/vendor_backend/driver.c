/* The driver of the Acme A1, a "device" that runs a kernel's programs one by one on the host. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "driver.h"

static int fail(char *error, const char *reason) {
  snprintf(error, KK_ERROR_SIZE, "acme: %s", reason);
  return -1;
}

static int open_device(int index, void **device, char *archs, int *version, char *error) {
  if (index != 0) return fail(error, "there is only device 0");
  *device = NULL;
  *version = 1000;
  snprintf(archs, KK_ARCHS_SIZE, "a1");
  return 0;
}

static int load(void *device, const char *path, const void *image, size_t size, const char *symbol,
                kk_kernel *kernel, char *error) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  kernel->function = library ? dlsym(library, symbol) : NULL;
  return kernel->function ? 0 : fail(error, dlerror());
}

static int launch(kk_kernel *kernel, const kk_call *call, char *error) {
  void *arena = aligned_alloc(64, (kernel->config.shared / 64 + 1) * 64);
  if (!arena) return fail(error, "out of memory");
  int64_t programs = (int64_t)call->grid[0] * call->grid[1] * call->grid[2];
  kk_cpu_entry entry = (kk_cpu_entry)kernel->function;
  const char *failed_assertion = entry(call->cells, call->grid, 0, programs, arena);
  int status = failed_assertion ? fail(error, failed_assertion) : 0;
  free(arena);
  return status;
}

const kk_driver kernelkiln_driver_v1 = {.open = open_device, .load = load, .launch = launch};
