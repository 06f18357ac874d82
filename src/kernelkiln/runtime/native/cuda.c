/* NVIDIA GPUs, through the driver API of CUDA 12 and later. Constants are those of cuda.h. */
#include <stdlib.h>

#include "symbols.h"

typedef struct {
  int id;
  union {
    char size[64];
    unsigned values[3];
    uint64_t alignment;
  };
} launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
  launch_attribute *attributes;
  unsigned count;
} launch_config;

#define FUNCTIONS(X)                                                                               \
  X(cuInit, unsigned)                                                                              \
  X(cuGetErrorString, int, const char **)                                                          \
  X(cuDriverGetVersion, int *)                                                                     \
  X(cuDeviceGet, int *, int)                                                                       \
  X(cuDeviceGetAttribute, int *, int, int)                                                         \
  X(cuDevicePrimaryCtxRetain, void **, int)                                                        \
  X(cuCtxGetCurrent, void **)                                                                      \
  X(cuCtxSetCurrent, void *)                                                                       \
  X(cuThreadExchangeStreamCaptureMode, int *)                                                      \
  X(cuModuleLoadData, void **, const void *)                                                       \
  X(cuModuleGetFunction, void **, void *, const char *)                                            \
  X(cuFuncGetAttribute, int *, int, void *)                                                        \
  X(cuFuncSetAttribute, void *, int, int)                                                          \
  X(cuFuncSetCacheConfig, void *, int)                                                             \
  X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,  \
    void *, void **, void **)                                                                      \
  X(cuLaunchKernelEx, const launch_config *, void *, void **, void **)                             \
  X(cuMemAllocAsync, void **, size_t, void *)                                                      \
  X(cuMemFreeAsync, void *, void *)                                                                \
  X(cuTensorMapEncodeTiled, void *, int, uint32_t, void *, const uint64_t *, const uint64_t *,     \
    const uint32_t *, const uint32_t *, int, int, int, int)
FUNCTIONS(KK_DECLARE)

enum { DEVICE_MAJOR = 75, DEVICE_MINOR = 76, DEVICE_SHARED_LIMIT = 97 };
enum { FUNCTION_THREAD_LIMIT = 0, FUNCTION_STATIC_SHARED = 1, FUNCTION_DYNAMIC_SHARED = 8,
       FUNCTION_LARGE_CLUSTERS = 14 };
enum { LAUNCH_COOPERATIVE = 2, LAUNCH_CLUSTER = 4, LAUNCH_SCHEDULING = 5, LAUNCH_DEPENDENT = 6 };
enum { CAPTURE_RELAXED = 2, PREFER_SHARED = 1, SPREAD = 1, L2_PROMOTION_128 = 2 };

typedef struct {
  void *context;
  int shared_limit, version;
} device;

static int failure(int code, const char *call, char *error) {
  const char *text = NULL;
  cuGetErrorString(code, &text);
  return KK_FAIL("%s failed with CUDA error %d: %s", call, code, text ? text : "unknown");
}

#define CALL(name, ...) ((code = name(__VA_ARGS__)) ? failure(code, #name, error) : 0)

/* A thread with no context keeps the device's. Any other is put back by `leave`. */
static int enter(const device *gpu, void **previous, char *error) {
  int code;
  if (CALL(cuCtxGetCurrent, previous)) return -1;
  return *previous == gpu->context ? 0 : CALL(cuCtxSetCurrent, gpu->context);
}

static int leave(const device *gpu, void *previous, int result) {
  if (previous && previous != gpu->context) cuCtxSetCurrent(previous);
  return result;
}

static int open_device(int index, void **handle, char *archs, int *version, char *error) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return KK_FAIL("NVIDIA's driver is not installed: %s", dlerror());
  FUNCTIONS(KK_RESOLVE)
  device gpu, *kept;
  int code, id, major, minor;
  if (CALL(cuInit, 0) || CALL(cuDriverGetVersion, &gpu.version) || CALL(cuDeviceGet, &id, index) ||
      CALL(cuDeviceGetAttribute, &major, DEVICE_MAJOR, id) ||
      CALL(cuDeviceGetAttribute, &minor, DEVICE_MINOR, id) ||
      CALL(cuDeviceGetAttribute, &gpu.shared_limit, DEVICE_SHARED_LIMIT, id) ||
      CALL(cuDevicePrimaryCtxRetain, &gpu.context, id))
    return -1;
  /* A cubin runs on later minor versions of its major one. From sm_90 on, though, Triton builds
   * for the "a" targets, whose code runs on exactly one version. */
  for (int each = minor, used = 0; each >= (major < 9 ? 0 : minor); each--)
    used += snprintf(archs + used, KK_ARCHS_SIZE - used, "sm_%d%d ", major, each);
  if (!(*handle = kept = malloc(sizeof gpu))) return KK_FAIL("out of memory");
  *kept = gpu;
  *version = gpu.version;
  return 0;
}

static int prepare(const device *gpu, const void *image, const char *symbol, kk_kernel *kernel,
                   char *error) {
  const kk_config *config = &kernel->config;
  void *module;
  int code, fixed, threads;
  if (CALL(cuModuleLoadData, &module, image) ||
      CALL(cuModuleGetFunction, &kernel->function, module, symbol) ||
      CALL(cuFuncGetAttribute, &fixed, FUNCTION_STATIC_SHARED, kernel->function) ||
      CALL(cuFuncGetAttribute, &threads, FUNCTION_THREAD_LIMIT, kernel->function))
    return -1;
  if (config->shared + fixed > gpu->shared_limit)
    return KK_EXCEEDS("it needs %ld bytes of shared memory and the device has %d. Use smaller "
                      "blocks or fewer stages.", (long)config->shared + fixed, gpu->shared_limit);
  if (config->threads > threads)
    return KK_EXCEEDS("it needs %ld threads and its registers allow %d. Use fewer warps.",
                      (long)config->threads, threads);
  if (config->shared + fixed > 48 * 1024 &&
      (CALL(cuFuncSetCacheConfig, kernel->function, PREFER_SHARED) ||
       CALL(cuFuncSetAttribute, kernel->function, FUNCTION_DYNAMIC_SHARED, (int)config->shared)))
    return -1;
  if (config->cluster <= 8) return 0;
  return CALL(cuFuncSetAttribute, kernel->function, FUNCTION_LARGE_CLUSTERS, 1);
}

static int load(void *gpu, const char *path, const void *image, size_t size, const char *symbol,
                kk_kernel *kernel, char *error) {
  void *previous;
  if (enter(gpu, &previous, error)) return -1;
  int mode = CAPTURE_RELAXED; /* the very first call may come during graph capture */
  cuThreadExchangeStreamCaptureMode(&mode);
  int result = prepare(gpu, image, symbol, kernel, error);
  cuThreadExchangeStreamCaptureMode(&mode);
  return leave(gpu, previous, result);
}

static int launch_with_attributes(const kk_kernel *kernel, const kk_call *call, char *error) {
  const kk_config *config = &kernel->config;
  if (call->grid[0] * config->cluster > INT32_MAX)
    return KK_FAIL("grid axis 0 times the cluster size is above the limit of %d", INT32_MAX);
  launch_attribute attributes[4];
  unsigned count = 0;
  if (config->cooperative)
    attributes[count++] = (launch_attribute){LAUNCH_COOPERATIVE, .values = {1}};
  if (config->dependent) attributes[count++] = (launch_attribute){LAUNCH_DEPENDENT, .values = {1}};
  if (config->cluster > 1) {
    attributes[count++] = (launch_attribute){LAUNCH_CLUSTER, .values = {config->cluster, 1, 1}};
    attributes[count++] = (launch_attribute){LAUNCH_SCHEDULING, .values = {SPREAD}};
  }
  launch_config whole = {{call->grid[0] * config->cluster, call->grid[1], call->grid[2]},
                         {config->threads, 1, 1}, config->shared, call->stream, attributes, count};
  int code;
  return CALL(cuLaunchKernelEx, &whole, kernel->function, call->parameters, NULL);
}

static int launch(kk_kernel *kernel, const kk_call *call, char *error) {
  const kk_config *config = &kernel->config;
  void *previous;
  if (enter(call->device, &previous, error)) return -1;
  int code, result;
  if (config->cluster > 1 || config->cooperative || config->dependent)
    result = launch_with_attributes(kernel, call, error);
  else
    result = CALL(cuLaunchKernel, kernel->function, call->grid[0], call->grid[1], call->grid[2],
                  config->threads, 1, 1, config->shared, call->stream, call->parameters, NULL);
  return leave(call->device, previous, result);
}

static int allocate(void *gpu, void *stream, size_t size, void **memory, char *error) {
  void *previous;
  int code;
  if (enter(gpu, &previous, error)) return -1;
  return leave(gpu, previous, CALL(cuMemAllocAsync, memory, size, stream));
}

static int release(void *gpu, void *stream, void *memory, char *error) {
  void *previous;
  int code;
  if (enter(gpu, &previous, error)) return -1;
  return leave(gpu, previous, CALL(cuMemFreeAsync, memory, stream));
}

static int encode(void *handle, const kk_tensor_map *tensor, void *map, char *error) {
  const device *gpu = handle;
  /* The driver counts axes from the innermost, and strides in bytes from the second axis on. */
  uint64_t shape[KK_MAX_RANK], strides[KK_MAX_RANK] = {0}, last_byte = 0;
  uint32_t box[KK_MAX_RANK], steps[KK_MAX_RANK];
  for (int inner = 0, outer = tensor->rank - 1; outer >= 0; inner++, outer--) {
    uint64_t stride = tensor->strides[outer] * tensor->element_size;
    shape[inner] = tensor->shape[outer];
    box[inner] = tensor->box[outer];
    steps[inner] = 1;
    if (inner) strides[inner - 1] = stride;
    last_byte += (shape[inner] - 1) * stride;
  }
  void *previous;
  int code;
  if (enter(gpu, &previous, error)) return -1;
  int result = CALL(cuTensorMapEncodeTiled, map, tensor->element_type, tensor->rank, tensor->base,
                    shape, strides, box, steps, 0, tensor->swizzle, L2_PROMOTION_128,
                    tensor->nan_padding);
  /* Drivers up to CUDA 13.1 set a bit that is wrong for tensors under 128 KiB. CUTLASS and Triton
   * clear it too. */
  if (gpu->version <= 13010 && last_byte + 1 < 128 * 1024) ((uint64_t *)map)[1] &= ~(1ull << 21);
  return leave(gpu, previous, result);
}

const kk_driver kk_cuda_driver = {open_device, load, launch, allocate, release, encode};
