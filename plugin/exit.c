// Tells the peers when this process exits with status 0.
//
// Many programs never destroy their communicators. NCCL's own transports take no notice of a
// rank that ends in that way, so its peers must not take it for one that has died.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "_cgo_export.h"

static void *announce(void *unused) {
  keelAnnounceExit();
  return NULL;
}

// A signal handler may call exit on a thread that is inside Go, or that holds one of Keel's locks.
// So another thread makes the call, and gets a second for it. If it fails, the peers report a death.
static void at_exit(int status, void *unused) {
  pthread_t thread;
  if (status != EXIT_SUCCESS || keel_forked || pthread_create(&thread, NULL, announce, NULL)) return;
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += 1;
  pthread_timedjoin_np(thread, NULL, &deadline);
}

// Unlike atexit, on_exit gives the status. It does not allow for unloading, which never happens to this library.
__attribute__((constructor)) static void watch_exit(void) { on_exit(at_exit, NULL); }
