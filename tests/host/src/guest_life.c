// The plugin's life in someone else's process: loading, settings, threads and exit.
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host.h"

// Each init must go by the environment as it is then, which NCCL fills from nccl.conf.
void guest_settings(void) {
  struct plugin plugin;
  setenv("NCCL_KEEL_TRANSPORT", "set-before-load", true);
  plugin_load(&plugin);
  REQUIRE(plugin_try_init(&plugin, host_logger) != ncclSuccess, "a setting made before loading was missed");
  setenv("NCCL_KEEL_TRANSPORT", "set-after-load", true);
  REQUIRE(plugin_try_init(&plugin, host_logger) != ncclSuccess, "a setting made after loading was missed");
  for (int round = 0; round < 4; round++) {
    setenv("NCCL_KEEL_TRANSPORT", round % 2 ? "verbs" : "tcp", true);
    plugin_open(&plugin);
    printf("device %s\n", plugin.props.name);
    plugin_close(&plugin);
  }
}

static void live_once(const struct rank *rank) {
  (void)rank;
  struct plugin plugin;
  plugin_open(&plugin);
  // Every other life ends with a connection half made, which finalize must reap.
  static unsigned lives;
  if (lives++ % 2) {
    char handle[NCCL_NET_HANDLE_MAXSIZE] = {0};
    void *listener, *comm = NULL;
    CHECK(plugin.net->listen(plugin.ctx, plugin.dev, handle, &listener));
    CHECK(plugin.net->connect(plugin.ctx, plugin.dev, handle, &comm, NULL));
  } else {
    exchange_once(&plugin);
  }
  plugin_close(&plugin);
}

// Each life ends with dlclose, and then its thread exits and runs Go's thread destructor.
void guest_reload(void) {
  uint64_t lives = option("lives");
  // Go's heap and threads take a while to reach their working size.
  for (uint64_t i = 0; i < lives / 2; i++) run_threads(1, live_once, NULL);
  double descriptors = count_descriptors(), threads = count_threads(), resident = resident_bytes();
  for (uint64_t i = 0; i < lives / 2; i++) run_threads(1, live_once, NULL);
  report("descriptors", count_descriptors() - descriptors);
  report("threads", count_threads() - threads);
  report("resident_mb", (resident_bytes() - resident) / 1e6);
}

static void *exchange_for_ever(void *pair) {
  for (;;) pair_verify(pair, 1);
  return NULL;
}

void guest_exit(void) {
  static struct plugin plugin;
  plugin_open(&plugin);
  struct pair *pairs = pairs_open(&plugin, 2, 256 << 10);
  while (channel_has_room(&pairs[0].recv)) channel_post(&pairs[0].recv, 0);
  pthread_t proxy;
  REQUIRE(!pthread_create(&proxy, NULL, exchange_for_ever, &pairs[1]), "cannot start a thread");
  sleep_ms(50);
  exit(0);
}

static void exchange_for_a_while(const struct rank *rank) {
  struct pair *pair = pairs_open(rank->arg, 1, 4 << 10);
  rank_barrier(rank);
  pair_verify(pair, 500);
  pairs_close(pair, 1);
}

// libgomp pins the thread that loads libraries, and NCCL pins the one that initialises.
void guest_pinned(void) {
  cpu_set_t all, one;
  REQUIRE(!sched_getaffinity(0, sizeof all, &all), "cannot read the affinity");
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  REQUIRE(!sched_setaffinity(0, sizeof one, &one), "cannot pin");
  struct plugin plugin;
  plugin_open(&plugin);
  if (option("widen")) REQUIRE(!sched_setaffinity(0, sizeof all, &all), "cannot widen");
  run_threads(8, exchange_for_a_while, &plugin);
  plugin_close(&plugin);
}

void guest_neighbour(void) {
  void *library = dlopen(option_text("other"), RTLD_NOW | RTLD_LOCAL);
  REQUIRE(library, "%s", dlerror());
  int (*work)(void) = dlsym(library, "neighbour_work");
  REQUIRE(work, "%s", dlerror());
  struct plugin plugin;
  plugin_open(&plugin);
  struct pair *pair = pairs_open(&plugin, 1, 4 << 10);
  for (int i = 0; i < 100; i++) {
    REQUIRE(work() == 1, "the other library failed");
    pair_verify(pair, 1);
  }
  pairs_close(pair, 1);
  plugin_close(&plugin);
}

static void silent_logger(ncclDebugLogLevel level, unsigned long subsystems, const char *file, int line,
                          const char *format, ...) {
  (void)level, (void)subsystems, (void)file, (void)line, (void)format;
}

// A stray write to stderr would end the process with SIGPIPE, or land in whatever
// took descriptor 2.
void guest_stderr(void) {
  int ends[2];
  REQUIRE(!pipe(ends) && dup2(ends[1], STDERR_FILENO) >= 0, "cannot replace stderr");
  close(ends[0]);
  close(ends[1]);
  if (option("closed")) close(STDERR_FILENO);
  signal(SIGPIPE, SIG_DFL);
  struct plugin plugin;
  plugin_load(&plugin);
  plugin_init(&plugin, silent_logger);
  struct pair *pair = pairs_open(&plugin, 1, 4 << 10);
  ncclNetProperties_v12_t props;
  REQUIRE(plugin.net->getProperties(-1, &props) != ncclSuccess, "a wrong device was accepted");
  // As the host's own logging would.
  if (option("closed")) fputs("a line for a closed stderr\n", stderr);
  pair_verify(pair, 10);
  pairs_close(pair, 1);
  plugin_close(&plugin);
}
