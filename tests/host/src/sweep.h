// Runs a collective over a range of sizes and prints nccl-tests' table.
#ifndef KEEL_HOST_SWEEP_H
#define KEEL_HOST_SWEEP_H

#include "host.h"

struct collective {
  const char *title, *operation;
  double bus_factor; // from algorithm bandwidth to bus bandwidth
  size_t max_size;
  // Each works on count elements of uint32_t. No two runs of prepare get the same round.
  void (*prepare)(void *state, size_t count, uint32_t round);
  void (*run)(void *state, size_t count);
  uint64_t (*count_wrong)(void *state, size_t count, uint32_t round);
  void *state;
};

// Goes by the options min and seconds. Ends the process if an element was wrong.
void sweep(const struct rank *rank, const struct plugin *plugin, const struct collective *collective);

// Differs between neighbouring elements and rounds, so that stale or shifted data shows.
static inline uint32_t pattern(size_t index, uint32_t round) {
  return ((uint32_t)index + 1) * 2654435761u + round * 40503u;
}

#endif
