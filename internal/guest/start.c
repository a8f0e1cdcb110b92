// Starts the Go runtime when the library is loaded, and leaves the host as it was.
#define _GNU_SOURCE
#include <errno.h>
#include <semaphore.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <time.h>

#include "guest.h"

// Go's own constructor, which build/go-start.ld takes out of the loader's list. The
// symbol is absent from a program, whose runtime starts by itself.
extern void (*const keel_go_constructor[])(int argc, const union keel_word *argv) __attribute__((weak, visibility("hidden")));

static struct rlimit host_files;
static sem_t started;

void keel_go_started(void) {
  if (!keel_go_constructor) return;
  // Package syscall has just raised the soft limit to one below the hard one. The host
  // may rely on its own, since select takes no descriptor above 1023, and so may its children.
  struct rlimit files;
  bool raised = getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_max == host_files.rlim_max && files.rlim_cur == files.rlim_max - 1;
  if (raised) setrlimit(RLIMIT_NOFILE, &host_files);
  sem_post(&started);
}

// The runtime starts on a thread of its own, in a few milliseconds. Waiting for it keeps
// the host from seeing the raised limit. The wait is bounded because the loader's lock is
// held here, and some releases of glibc 2.34 want that lock to create a thread.
// sem_clockwait would ignore a step of the time of day, but glibc 2.28 lacks it.
static void await_go(void) {
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += 1;
  while (sem_timedwait(&started, &deadline) && errno == EINTR) continue;
}

__attribute__((constructor)) static void start_go(void) {
  if (!keel_go_constructor) return;
  getrlimit(RLIMIT_NOFILE, &host_files);
  sem_init(&started, 0, 0);
  keel_save_signals();
  keel_go_constructor[0](1, keel_go_arguments());
  keel_restore_signals();
  await_go();
}
