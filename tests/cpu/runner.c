/* Runs one aarch64 kernel under an emulator, with no C library. emulator.py lays the memory out.
 * It comes in on standard input, and goes back on standard error. */
#include "driver.h"

typedef struct {
  kk_cpu_entry entry;
  const uint64_t *cells;
  void *arena;
  const long *guards; /* pages that the kernel may not touch, then 0 */
  int64_t programs;
  uint32_t grid[3];
} launch;

enum { READ = 63, WRITE = 64, EXIT = 93, MMAP = 222, MPROTECT = 226 };

static long system_call(long number, long a, long b, long c, long d) {
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b,
                   x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = -1,
                   x5 __asm__("x5") = 0;
  __asm__ volatile("svc 0"
                   : "+r"(x0)
                   : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                   : "memory");
  return x0;
}

void _start(void) {
  long size = 0, sent = 0, count;
  system_call(MMAP, BASE, LIMIT, 7 /* read, write, execute */, 0x32 /* fixed, anonymous */);
  while ((count = system_call(READ, 0, BASE + size, LIMIT - size, 0)) > 0) size += count;
  const launch *it = (const launch *)BASE;
  for (const long *page = it->guards; *page; page++) system_call(MPROTECT, *page, 4096, 0, 0);
  const char *failure = it->entry(it->cells, it->grid, 0, it->programs, it->arena);
  system_call(MPROTECT, BASE, LIMIT, 7, 0);
  while ((count = system_call(WRITE, 2, BASE + sent, size - sent, 0)) > 0) sent += count;
  system_call(EXIT, failure != NULL, 0, 0, 0);
}
