// A proxy thread that keeps connecting and moving checked data, so that it is often inside the plugin.
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "host.h"

struct background {
  const struct plugin *plugin;
  pthread_t thread;
  atomic_uint rounds;
  atomic_bool stop;
};

void exchange_once(const struct plugin *plugin) {
  struct pair *pair = pairs_open(plugin, 1, 64 << 10);
  pair_verify(pair, 2 * STEPS);
  pairs_close(pair, 1);
}

static void *run(void *arg) {
  struct background *b = arg;
  for (; !b->stop; b->rounds++) exchange_once(b->plugin);
  return NULL;
}

struct background *background_start(const struct plugin *plugin) {
  struct background *b = calloc(1, sizeof *b);
  REQUIRE(b, "out of memory");
  b->plugin = plugin;
  REQUIRE(!pthread_create(&b->thread, NULL, run, b), "cannot start a thread");
  return b;
}

void background_await(struct background *b) {
  for (unsigned start = b->rounds; b->rounds - start < 2;) sleep_ms(1);
}

void background_stop(struct background *b) {
  b->stop = true;
  pthread_join(b->thread, NULL);
  free(b);
}
