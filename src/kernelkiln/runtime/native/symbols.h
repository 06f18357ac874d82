/* Looks up a driver library's functions from a table. */
#ifndef KK_SYMBOLS_H
#define KK_SYMBOLS_H

#include <dlfcn.h>
#include <stdio.h>

#include "driver.h"

#define KK_FAIL(...) (snprintf(error, KK_ERROR_SIZE, __VA_ARGS__), -1)
#define KK_EXCEEDS(...) (snprintf(error, KK_ERROR_SIZE, __VA_ARGS__), KK_TOO_LARGE)
#define KK_DECLARE(name, ...) static int (*name)(__VA_ARGS__);
#define KK_RESOLVE(name, ...)                                                                      \
  if (!(*(void **)&name = dlsym(library, #name)))                                                  \
    return KK_FAIL("the driver is too old: it has no " #name);

#endif
