#include "sweep.h"

#include <stdio.h>

// Small sizes run several times, for a steadier figure.
static int repeats(size_t size) { return size <= 256 << 10 ? 8 : 1; }

static void print_header(const struct rank *rank, const struct plugin *plugin, const struct collective *c) {
  printf("# %s: %d processes, %s on %s\n#\n", c->title, rank->count, plugin->net->name, plugin->props.name);
  printf("#%11s %12s %8s %6s %11s %8s %8s %7s\n", "size", "count", "type", "redop", "time", "algbw", "busbw", "#wrong");
  printf("#%11s %12s %8s %6s %11s %8s %8s\n", "(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)");
}

// Returns the bus bandwidth.
static double measure(const struct rank *rank, const struct collective *c, size_t size, uint32_t *round) {
  size_t count = size / sizeof(uint32_t);
  double ns = 0, wrong = 0;
  for (int i = 0; i < repeats(size); i++, ++*round) {
    c->prepare(c->state, count, *round);
    rank_barrier(rank);
    double start = now_ns();
    c->run(c->state, count);
    ns += now_ns() - start;
    rank_barrier(rank);
    wrong += (double)c->count_wrong(c->state, count, *round);
  }
  ns = rank_sum(rank, ns) / rank->count / repeats(size);
  wrong = rank_sum(rank, wrong);
  double bandwidth = (double)size / ns;
  if (rank->id == 0) {
    printf("%12zu %12zu %8s %6s %11.1f %8.3f %8.3f %7.0f\n", size, count, "uint32", c->operation, ns / 1e3, bandwidth,
           bandwidth * c->bus_factor, wrong);
    REQUIRE(wrong == 0, "%s: %.0f elements are wrong at %zu bytes", c->title, wrong, size);
  }
  return bandwidth * c->bus_factor;
}

void sweep(const struct rank *rank, const struct plugin *plugin, const struct collective *c) {
  size_t min_size = option("min");
  REQUIRE(min_size >= sizeof(uint32_t) && min_size <= c->max_size, "min must be from 4 to %zu", c->max_size);
  if (rank->id == 0) print_header(rank, plugin, c);
  double end = now_ns() + (double)option("seconds") * 1e9, total = 0;
  uint32_t round = 0, rows = 0;
  do {
    for (size_t size = min_size; size <= c->max_size; size *= 2, rows++) total += measure(rank, c, size, &round);
  } while (rank_sum(rank, now_ns() < end) == rank->count);
  if (rank->id == 0) printf("# Out of bounds values : 0 OK\n# Avg bus bandwidth    : %.3f\n#\n", total / rows);
}
