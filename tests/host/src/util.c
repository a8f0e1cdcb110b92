#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "host.h"

void die(const char *format, ...) {
  char line[1024];
  va_list args;
  va_start(args, format);
  vsnprintf(line, sizeof line, format, args);
  va_end(args);
  fflush(stdout);
  fprintf(stderr, "keel-host: %s\n", line);
  _exit(1);
}

void *map_pages(size_t size) {
  void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  REQUIRE(pages != MAP_FAILED, "mapping %zu bytes: %s", size, strerror(errno));
  return pages;
}

void unmap_pages(void *pages, size_t size) { REQUIRE(!munmap(pages, size), "munmap: %s", strerror(errno)); }

void sleep_ms(double ms) {
  int64_t ns = (int64_t)(ms * 1e6);
  struct timespec left = {.tv_sec = ns / 1000000000, .tv_nsec = ns % 1000000000};
  while (nanosleep(&left, &left) && errno == EINTR) continue;
}

void report(const char *name, double value) { printf("%s %.9g\n", name, value); }

static int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

double quantile(double *samples, size_t count, double fraction) {
  qsort(samples, count, sizeof *samples, ascending);
  return samples[(size_t)(fraction * (double)(count - 1))];
}
