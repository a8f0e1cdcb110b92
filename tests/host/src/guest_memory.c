// The plugin in a process that has all but used up its address space, as under ulimit -v.
#include <sys/resource.h>

#include "host.h"

enum { CALLERS = 4, CONNECTIONS = 4, ROUNDS = 20 };

// Less than a thread's stack.
static const rlim_t spare_bytes = 6 << 20;

// Callers that enter the plugin side by side make its runtime start more threads.
static void connect_in_cramped_space(const struct rank *rank) {
  rank_barrier(rank);
  int threads = 0;
  if (rank->id == 0) {
    threads = count_threads();
    struct rlimit limit = {(rlim_t)mapped_bytes() + spare_bytes, RLIM_INFINITY};
    REQUIRE(!setrlimit(RLIMIT_AS, &limit), "cannot limit the address space");
  }
  rank_barrier(rank);
  for (int round = 0; round < ROUNDS; round++) pairs_close(pairs_open(rank->arg, CONNECTIONS, 0), CONNECTIONS);
  rank_barrier(rank);
  if (rank->id == 0) report("threads_added", count_threads() - threads);
  rank_barrier(rank);
}

void guest_cramped(void) {
  struct plugin plugin;
  plugin_open(&plugin);
  run_threads(CALLERS, connect_in_cramped_space, &plugin);
  plugin_close(&plugin);
}
