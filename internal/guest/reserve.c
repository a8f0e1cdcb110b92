// Keeps the Go runtime going in a process that has used up its address space, as under ulimit -v.
//
// The runtime starts threads and maps memory whenever it sees fit, and aborts the process if it
// cannot. So some addresses are set aside at load, and given up share by share as it needs them.
// The linker sends this library's calls of mmap and pthread_create here, and not the host's.
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum {
  // This is what glibc gives a thread where ulimit -s is unlimited. The usual size is 8 MiB.
  STACK = 2 << 20,
  // The rest is for the stack's guard page, and for what libc allocates for a thread.
  SHARE = STACK + (256 << 10),
  // Half of them for threads, and half for the 64 MiB by which the runtime extends its heap.
  SHARES = 64,
};

void *__real_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset);
int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument);

static char *reserve;
static atomic_int shares_left;

// This runs before the constructor that starts Go. It takes addresses, and no memory.
__attribute__((constructor(101))) static void set_aside(void) {
  reserve = __real_mmap(NULL, SHARES * SHARE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserve != MAP_FAILED) shares_left = SHARES;
}

static bool give_up_share(void) {
  int share = --shares_left;
  return share >= 0 && munmap(reserve + share * SHARE, SHARE) == 0;
}

void *__wrap_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
  void *mapped = __real_mmap(address, size, protection, flags, fd, offset);
  bool was_short = false;
  while (mapped == MAP_FAILED && errno == ENOMEM && give_up_share()) {
    was_short = true;
    mapped = __real_mmap(address, size, protection, flags, fd, offset);
  }
  // The mapping has also taken whatever the host had to spare.
  if (was_short) give_up_share();
  return mapped;
}

// Under any limit a stack comes out of the reserve, so that it takes nothing from the host.
int __wrap_pthread_create(pthread_t *thread, pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
  struct rlimit space;
  if (attributes && getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY) {
    give_up_share();
    pthread_attr_setstacksize(attributes, STACK);
  }
  return __real_pthread_create(thread, attributes, run, argument);
}
