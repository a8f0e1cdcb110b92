// A ring all-reduce, staged through a connection's slots as NCCL's Simple protocol is.
#include <sched.h>
#include <string.h>

#include "sweep.h"

enum { SLOT_SIZE = 512 << 10, SLOT_COUNT = SLOT_SIZE / sizeof(uint32_t) };

struct ring {
  const struct rank *rank;
  struct pair pair;
  uint32_t *data;
  // Of the current run. The data is one segment per rank, and a segment moves in slices.
  size_t count, segment, slices;
};

struct slice {
  uint32_t *data;
  size_t count; // may be 0: NCCL too sends empty steps
};

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

// What the given rank sends as its nth step.
static struct slice slice_of(const struct ring *r, int sender, uint64_t n) {
  size_t ranks = (size_t)r->rank->count, segment = ((size_t)sender + 2 * ranks - n / r->slices) % ranks;
  size_t end = smaller((segment + 1) * r->segment, r->count);
  size_t start = smaller(segment * r->segment + n % r->slices * SLOT_COUNT, end);
  return (struct slice){r->data + start, smaller(end - start, SLOT_COUNT)};
}

static void consume(const struct ring *r, uint64_t n) {
  const struct channel *recv = &r->pair.recv;
  struct slice slice = slice_of(r, r->rank->id + r->rank->count - 1, n);
  const uint32_t *arrived = (const uint32_t *)channel_slot(recv, recv->done - 1);
  size_t size = slice.count * sizeof *arrived;
  REQUIRE((size_t)recv->size == size, "%d bytes arrived where %zu were sent", recv->size, size);
  if (n / r->slices >= (size_t)r->rank->count - 1)
    memcpy(slice.data, arrived, size);
  else
    for (size_t i = 0; i < slice.count; i++) slice.data[i] += arrived[i];
}

static void run(void *state, size_t count) {
  struct ring *r = state;
  struct channel *send = &r->pair.send, *recv = &r->pair.recv;
  size_t ranks = (size_t)r->rank->count;
  r->count = count;
  r->segment = (count + ranks - 1) / ranks;
  r->slices = (r->segment + SLOT_COUNT - 1) / SLOT_COUNT;
  uint64_t base = send->done, end = base + 2 * (ranks - 1) * r->slices, filled = base;
  while (send->done < end || recv->done < end) {
    uint64_t received = recv->done;
    bool moved = channel_pass(recv, end, 0);
    if (recv->done > received) consume(r, received - base);

    // A slice can leave once it has come in from the rank before.
    struct slice next = slice_of(r, r->rank->id, send->posted - base);
    size_t size = next.count * sizeof *next.data;
    if (filled == send->posted && filled < smaller(end, recv->done + r->slices) && channel_has_room(send))
      memcpy(channel_slot(send, filled++), next.data, size);
    moved |= channel_pass(send, filled, size);
    if (!moved) sched_yield();
  }
}

static void prepare(void *state, size_t count, uint32_t round) {
  struct ring *r = state;
  uint32_t weight = (uint32_t)r->rank->id + 1;
  for (size_t i = 0; i < count; i++) r->data[i] = pattern(i, round) * weight;
}

static uint64_t count_wrong(void *state, size_t count, uint32_t round) {
  struct ring *r = state;
  uint32_t weights = (uint32_t)(r->rank->count * (r->rank->count + 1) / 2);
  uint64_t wrong = 0;
  for (size_t i = 0; i < count; i++) wrong += r->data[i] != pattern(i, round) * weights;
  return wrong;
}

void allreduce_run(const struct rank *rank, const struct plugin *plugin) {
  size_t max_size = option("max");
  struct ring ring = {.rank = rank, .data = map_pages(max_size)};
  pair_join_ring(plugin, rank, &ring.pair, SLOT_SIZE);
  double bus_factor = 2.0 * (rank->count - 1) / rank->count;
  sweep(rank, plugin,
        &(struct collective){"Ring all-reduce", "sum", bus_factor, max_size, prepare, run, count_wrong, &ring});
  pair_close(&ring.pair);
  unmap_pages(ring.data, max_size);
}
