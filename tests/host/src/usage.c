#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "host.h"
#include "tests/simnic/simnic.h"

static double read_clock(clockid_t clock) {
  struct timespec t;
  clock_gettime(clock, &t);
  return (double)t.tv_sec * 1e9 + (double)t.tv_nsec;
}

double now_ns(void) { return read_clock(CLOCK_MONOTONIC); }
double cpu_ns(void) { return read_clock(CLOCK_PROCESS_CPUTIME_ID); }

double other_threads_wakeups(void) {
  struct rusage process, thread;
  getrusage(RUSAGE_SELF, &process);
  getrusage(RUSAGE_THREAD, &thread);
  return (double)(process.ru_nvcsw - thread.ru_nvcsw);
}

static int count_entries(const char *path) {
  DIR *dir = opendir(path);
  REQUIRE(dir, "cannot list %s", path);
  int count = 0;
  for (struct dirent *entry; (entry = readdir(dir));) count += entry->d_name[0] != '.';
  closedir(dir);
  return count;
}

// Less the one that the listing itself takes.
int count_descriptors(void) { return count_entries("/proc/self/fd") - 1; }
int count_threads(void) { return count_entries("/proc/self/task"); }

// format picks a figure of /proc/self/statm.
static double statm_bytes(const char *format) {
  FILE *file = fopen("/proc/self/statm", "r");
  double pages;
  REQUIRE(file && fscanf(file, format, &pages) == 1, "cannot read /proc/self/statm");
  fclose(file);
  return pages * (double)sysconf(_SC_PAGESIZE);
}

double mapped_bytes(void) { return statm_bytes("%lf"); }
double resident_bytes(void) { return statm_bytes("%*f %lf"); }

void nic_counters(struct simnic_counters *out) {
  *out = (struct simnic_counters){0};
  void *verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!verbs) return;
  typeof(simnic_counters) *read = dlsym(verbs, "simnic_counters");
  if (read) read(out);
  dlclose(verbs);
  REQUIRE(out->violations == 0, "the simulated NIC saw its rules broken");
}
