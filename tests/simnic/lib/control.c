// What the calls that go through the kernel cost: time, and pinned memory.
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include "nic.h"

enum { SECOND = 1000000000, NAMED_DELAYS = 8 };

// These have a lock of their own, because a call sleeps before it takes the world's.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t common_delay;
static struct {
  char call[SIMNIC_NAME];
  uint64_t ns;
} named_delays[NAMED_DELAYS];
static atomic_bool delaying;
static unsigned sleeping, most_sleeping;

// The world's lock guards these.
static uint64_t pinned, max_pinned;

void sleep_in_kernel(uint64_t ns) {
  pthread_mutex_lock(&lock);
  if (++sleeping > most_sleeping) most_sleeping = sleeping;
  pthread_mutex_unlock(&lock);
  struct timespec left = {ns / SECOND, ns % SECOND};
  while (nanosleep(&left, &left) && errno == EINTR) continue;
  pthread_mutex_lock(&lock);
  sleeping--;
  pthread_mutex_unlock(&lock);
}

void take_time(const char *call) {
  if (!PEEK(delaying)) return;
  pthread_mutex_lock(&lock);
  uint64_t ns = common_delay;
  for (int i = 0; i < NAMED_DELAYS; i++)
    if (strcmp(named_delays[i].call, call) == 0) ns = named_delays[i].ns;
  pthread_mutex_unlock(&lock);
  if (ns) sleep_in_kernel(ns);
}

static int name_delay(const char *call, uint64_t ns) {
  for (int i = 0; i < NAMED_DELAYS; i++) {
    if (named_delays[i].call[0] && strcmp(named_delays[i].call, call)) continue;
    snprintf(named_delays[i].call, SIMNIC_NAME, "%s", call);
    named_delays[i].ns = ns;
    return 0;
  }
  return ENOSPC;
}

int simnic_delay_calls(const char *only, uint64_t ns) {
  pthread_mutex_lock(&lock);
  int error = 0;
  if (only[0]) {
    error = name_delay(only, ns);
  } else {
    common_delay = ns;
    memset(named_delays, 0, sizeof named_delays);
    most_sleeping = sleeping;
  }
  delaying = only[0] || ns;
  pthread_mutex_unlock(&lock);
  return error;
}

void simnic_sleepers(unsigned *now, unsigned *most) {
  pthread_mutex_lock(&lock);
  *now = sleeping;
  *most = most_sleeping;
  pthread_mutex_unlock(&lock);
}

static uint64_t whole_pages(uint64_t bytes) {
  uint64_t page = sysconf(_SC_PAGESIZE);
  return (bytes + page - 1) / page * page;
}

bool pin(uint64_t bytes) {
  if (bytes && max_pinned && pinned + whole_pages(bytes) > max_pinned) return false;
  pinned += whole_pages(bytes);
  return true;
}

void unpin(uint64_t bytes) { pinned -= whole_pages(bytes); }

void simnic_limit_pinned(uint64_t bytes) {
  EXCLUSIVE;
  max_pinned = bytes;
}

uint64_t simnic_pinned(void) {
  EXCLUSIVE;
  return pinned;
}

__attribute__((constructor)) static void read_costs(void) {
  const char *delay = getenv("SIMNIC_CONTROL_US"), *limit = getenv("SIMNIC_MAX_PINNED");
  if (delay) simnic_delay_calls("", 1000 * strtoull(delay, NULL, 0));
  if (limit) max_pinned = strtoull(limit, NULL, 0);
}
