/* The host's processor: its SIMD level, loading, and the spreading of a grid over threads. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "symbols.h"
#include "threads.h"

#ifdef __x86_64__
#include <cpuid.h>

#define HAS(word, bits) (((word) & (bits)) == (bits))

/* The levels of the x86-64 psABI. The system must also save the wider registers. */
static const char *supported_archs(void) {
  static const char archs[] = "x86_64-v4 x86_64-v3 x86_64-v1";
  unsigned a, b, c, d, basic = 0, structured = 0, extended = 0, saved = 0;
  __get_cpuid(1, &a, &b, &basic, &d);
  __get_cpuid_count(7, 0, &a, &structured, &c, &d);
  __get_cpuid(0x80000001, &a, &b, &extended, &d);
  if (basic & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  int v3 = HAS(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) && HAS(extended, bit_LZCNT) &&
           HAS(structured, bit_AVX2 | bit_BMI | bit_BMI2) && HAS(saved, 0x06);
  int v4 = v3 && HAS(saved, 0xE0) &&
           HAS(structured, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL);
  return v4 ? archs : strstr(archs, v3 ? "x86_64-v3" : "x86_64-v1");
}
#else
static const char *supported_archs(void) { return "aarch64"; }
#endif

/* Waking a team costs a few microseconds, and more for each member. */
#define TEAM_NANOSECONDS 3500.0
#define MEMBER_NANOSECONDS 400.0
#define CHUNK_NANOSECONDS 4000

static pthread_key_t arena_key;
static void make_arena_key(void) { pthread_key_create(&arena_key, free); }

static int open_device(int index, void **device, char *archs, int *version, char *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_arena_key);
  const char *supported = supported_archs(), *cap = getenv("KERNELKILN_CPU");
  const char *allowed = cap ? strstr(supported, cap) : supported;
  if (!allowed || (cap && *cap && strlen(cap) != strcspn(allowed, " ")))
    return KK_FAIL("KERNELKILN_CPU is %s, but this processor runs: %s", cap, supported);
  snprintf(archs, KK_ARCHS_SIZE, "%s", allowed);
  return 0;
}

static int load(void *device, const char *path, const void *image, size_t size, const char *symbol,
                kk_kernel *kernel, char *error) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  kernel->function = library ? dlsym(library, symbol) : NULL;
  return kernel->function ? 0 : KK_FAIL("%s", dlerror());
}

/* This thread's arena, which only grows. Its size is kept in the 64 bytes before it. */
static void *arena(int64_t size) {
  int64_t *block = pthread_getspecific(arena_key);
  if (!block || block[0] < size) {
    free(block);
    if (posix_memalign((void **)&block, 64, size + 64)) block = NULL;
    pthread_setspecific(arena_key, block);
    if (!block) return NULL;
    block[0] = size;
  }
  return block + 8;
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* `cost` is the time of one program at the last launch. Launches that race may lose an update. */
static void remember(kk_kernel *kernel, int64_t elapsed, int64_t programs) {
  __atomic_store_n(&kernel->cost, elapsed / programs + 1, __ATOMIC_RELAXED);
}

/* Each member starts on a share of its own, which keeps data in the same core's cache from one
 * launch to the next, and then helps with the shares of the others. */
typedef struct {
  kk_kernel *kernel;
  const kk_call *call;
  int size;
  int64_t chunk;
  _Atomic(const char *) failure;
  struct {
    _Alignas(64) atomic_llong next;
    int64_t end;
  } shares[KK_MAX_THREADS];
} team;

static void work(void *data, int member) {
  team *all = data;
  kk_cpu_entry entry = (kk_cpu_entry)all->kernel->function;
  void *memory = arena(all->kernel->config.shared);
  if (!memory) return; /* the others take its share; member 0 is known to have an arena */
  int64_t start = member ? 0 : nanoseconds(), done = 0;
  for (int step = 0; step < all->size; step++) {
    int share = (member + step) % all->size;
    const int64_t end = all->shares[share].end;
    while (!all->failure && all->shares[share].next < end) {
      int64_t first = atomic_fetch_add(&all->shares[share].next, all->chunk);
      if (first >= end) break;
      int64_t last = first + all->chunk < end ? first + all->chunk : end;
      const char *failure = entry(all->call->cells, all->call->grid, first, last, memory);
      if (failure) all->failure = failure;
      done += last - first;
    }
  }
  if (!member && done) remember(all->kernel, nanoseconds() - start, done);
}

static const char *spread(kk_kernel *kernel, const kk_call *call, int64_t first, int64_t last,
                          int size) {
  team all;
  all.kernel = kernel;
  all.call = call;
  all.size = size = last - first < size ? last - first : size;
  all.failure = NULL;
  int64_t each = (last - first) / size, extra = (last - first) % size;
  /* Eight chunks a share even the load out, but claiming one moves a cache line between cores. */
  int64_t least = CHUNK_NANOSECONDS / __atomic_load_n(&kernel->cost, __ATOMIC_RELAXED) + 1;
  all.chunk = (each + 7) / 8 > least ? (each + 7) / 8 : least;
  for (int member = 0; member < size; member++) {
    atomic_init(&all.shares[member].next, first);
    all.shares[member].end = first += each + (member < extra);
  }
  kk_run_team(work, &all, size);
  return all.failure;
}

static int threads_for(const kk_kernel *kernel, int64_t programs) {
  double expected = (double)__atomic_load_n(&kernel->cost, __ATOMIC_RELAXED) * programs;
  if (programs < 2 || expected < TEAM_NANOSECONDS) return 1;
  int size = kk_team_size();
  return expected < TEAM_NANOSECONDS + MEMBER_NANOSECONDS * size ? 1 : size;
}

static const char *run(kk_kernel *kernel, const kk_call *call, void *memory) {
  kk_cpu_entry entry = (kk_cpu_entry)kernel->function;
  const int64_t programs = (int64_t)call->grid[0] * call->grid[1] * call->grid[2];
  if (programs == 1) return entry(call->cells, call->grid, 0, 1, memory);
  int size = threads_for(kernel, programs);
  if (size > 1) return spread(kernel, call, 0, programs, size);
  /* It looks small, but these arguments may mean more work than the last ones: time a sample. A
   * binary's very first program also pays for page faults, so it proves less. */
  const int cold = !__atomic_load_n(&kernel->cost, __ATOMIC_RELAXED);
  const int64_t sample = (programs + 15) / 16, start = nanoseconds();
  const char *failure = entry(call->cells, call->grid, 0, sample, memory);
  if (failure) return failure;
  const int64_t elapsed = nanoseconds() - start;
  remember(kernel, cold && elapsed < 200000 ? 0 : elapsed, sample);
  size = threads_for(kernel, programs - sample);
  if (size > 1) return spread(kernel, call, sample, programs, size);
  return entry(call->cells, call->grid, sample, programs, memory);
}

static int launch(kk_kernel *kernel, const kk_call *call, char *error) {
  void *memory = arena(kernel->config.shared);
  if (!memory) return KK_FAIL("no memory for %ld bytes of scratch", (long)kernel->config.shared);
  const char *failure = run(kernel, call, memory);
  return failure ? KK_FAIL("%s", failure) : 0;
}

const kk_driver kk_cpu_driver = {open_device, load, launch, NULL, NULL, NULL};
