// Keeps the Go runtime going in a process whose address space is limited, as by ulimit -v.
//
// The runtime starts threads and maps memory whenever it sees fit, and aborts the process if it
// cannot. So some addresses are set aside at load. Under a limit, as many are given up as the
// runtime is about to take, so that it neither fails nor uses up what the host has to spare.
// The linker sends this library's calls of mmap and pthread_create here, and not the host's.
#include "reserve.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum {
  GRAIN = 64 << 10, // a multiple of every page size
  // This is what glibc gives a thread where ulimit -s is unlimited. The usual size is 8 MiB.
  STACK = 2 << 20,
  // For the stack's guard page, and for what libc allocates for a thread.
  THREAD_EXTRA = 2 * GRAIN,
  // Enough for 40 threads, and for the 64 MiB by which the runtime extends its heap.
  RESERVE = 160 << 20,
};

void *__real_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset);
int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument);

// The store to bytes_left publishes reserve, whose first so many bytes are still mapped.
static char *reserve;
static atomic_size_t bytes_left;

void keel_set_addresses_aside(void) {
  reserve = __real_mmap(NULL, RESERVE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserve != MAP_FAILED) bytes_left = RESERVE;
}

static bool space_is_limited(void) {
  struct rlimit space;
  return getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY;
}

// Does nothing if less is left.
static void give_up(size_t size) {
  size = (size + GRAIN - 1) / GRAIN * GRAIN;
  size_t left = bytes_left;
  while (size <= left && !atomic_compare_exchange_weak(&bytes_left, &left, left - size)) continue;
  if (size <= left) munmap(reserve + left - size, size);
}

void *__wrap_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
  // A fixed mapping replaces one that the runtime has made before.
  if (!(flags & MAP_FIXED) && space_is_limited()) give_up(size);
  return __real_mmap(address, size, protection, flags, fd, offset);
}

int __wrap_pthread_create(pthread_t *thread, pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
  if (attributes && space_is_limited()) {
    give_up(STACK + THREAD_EXTRA);
    pthread_attr_setstacksize(attributes, STACK);
  }
  return __real_pthread_create(thread, attributes, run, argument);
}
