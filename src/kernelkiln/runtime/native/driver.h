/* The interface between the launcher and one kind of device.
 *
 * cpu, cuda and hip implement it inside the launcher. A vendor implements it in a shared library
 * that exports `const kk_driver kernelkiln_driver_v1`. They run without the GIL, on any
 * thread. They return 0, or a failure with its text in `error` (KK_ERROR_SIZE bytes). */
#ifndef KK_DRIVER_H
#define KK_DRIVER_H

#include <stddef.h>
#include <stdint.h>

#define KK_ERROR_SIZE 512
#define KK_TOO_LARGE (-2) /* from `load`: the kernel needs more than this device has */
#define KK_ARCHS_SIZE 256
#define KK_MAX_RANK 5
#define KK_TENSOR_MAP_SIZE 128

typedef struct {
  int64_t threads;     /* in one program */
  int64_t shared;      /* bytes of shared memory; on a CPU, of each thread's arena */
  int64_t cluster;     /* blocks in one program */
  int64_t scratch;     /* bytes of global scratch for each block */
  int64_t cooperative; /* flag */
  int64_t dependent;   /* flag: programmatic dependent launch */
} kk_config;

typedef struct {
  void *function;
  kk_config config;
  int64_t cost; /* the driver's own; the CPU keeps a program's running time here */
} kk_kernel;

typedef struct {
  void *device;
  void *stream;
  uint32_t grid[3];
  void **parameters; /* a pointer to each slot's value */
  uint64_t *cells;   /* the same values, each in the low bytes of a cell (no tensor maps) */
  int count;
} kk_call;

typedef struct {
  void *base;
  int rank, element_type, element_size, swizzle, nan_padding;
  const int64_t *shape, *strides; /* in elements, outermost first */
  const int64_t *box;
} kk_tensor_map;

typedef struct {
  /* `archs` gets the instruction sets that the device runs, best first, with spaces between,
   * and `version` the driver's, as 1000 * major + 10 * minor. */
  int (*open)(int index, void **device, char *archs, int *version, char *error);
  /* `path` names the file whose verified contents are `image`. Fills `kernel->function`. */
  int (*load)(void *device, const char *path, const void *image, size_t size, const char *symbol,
              kk_kernel *kernel, char *error);
  int (*launch)(kk_kernel *kernel, const kk_call *call, char *error);
  /* These three may be NULL. Memory is allocated and released in the stream's order. */
  int (*allocate)(void *device, void *stream, size_t size, void **memory, char *error);
  int (*release)(void *device, void *stream, void *memory, char *error);
  int (*encode)(void *device, const kk_tensor_map *description, void *map, char *error);
} kk_driver;

/* A CPU kernel runs the programs `first` to `last` - 1, numbered with axis 0 fastest. `arena` is
 * 64-byte aligned and holds `shared` bytes. It returns NULL, or the text of a failed assertion. */
typedef const char *(*kk_cpu_entry)(const uint64_t *cells, const uint32_t grid[3], int64_t first,
                                    int64_t last, void *arena);

#endif
