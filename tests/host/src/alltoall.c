// An alltoall of puts with signals, as in MoE dispatch. A rank learns only from
// its signals that data has come, and copies it out at that moment.
#include <sched.h>
#include <string.h>

#include "sweep.h"

// The window holds what to send and then what has come, each with one share per rank.
struct exchange {
  const struct rank *rank;
  struct group group;
  size_t half;
  uint32_t *result;
  uint64_t runs;
};

static size_t share_start(const struct exchange *x, size_t count, int rank) {
  return count * (size_t)rank / (size_t)x->rank->count;
}

// Every share has room for the largest.
static size_t stride(const struct exchange *x, size_t count) { return count / (size_t)x->rank->count + 1; }

static uint32_t element(int sender, size_t index, uint32_t round) { return pattern(index, round) + (uint32_t)sender; }

static void prepare(void *state, size_t count, uint32_t round) {
  struct exchange *x = state;
  uint32_t *outgoing = (uint32_t *)x->group.data;
  for (size_t i = 0; i < count; i++) outgoing[i] = element(x->rank->id, i, round);
}

static void run(void *state, size_t count) {
  struct exchange *x = state;
  const struct group *g = &x->group;
  const size_t unit = sizeof(uint32_t), share = stride(x, count) * unit;
  int me = x->rank->id, ranks = x->rank->count;
  void *requests[ranks];
  for (int i = 0; i < ranks; i++) {
    int peer = (me + i) % ranks;
    size_t start = share_start(x, count, peer), end = share_start(x, count, peer + 1);
    CHECK(g->rma->iputSignal(g->context, 0, start * unit, g->data_handle, (end - start) * unit, x->half + me * share,
                             g->data_handle, (uint32_t)peer, me * sizeof *g->signals, g->signal_handle, 1,
                             NCCL_NET_SIGNAL_OP_INC, true, ncclRmaOptFlagsDefault, &requests[i]));
  }
  group_wait(g, requests, (size_t)ranks);
  x->runs++;
  for (int peer = 0; peer < ranks; peer++) {
    while (__atomic_load_n(&g->signals[peer], __ATOMIC_ACQUIRE) != x->runs) {
      bool failed = false;
      CHECK(g->rma->queryLastError(g->context, &failed));
      REQUIRE(!failed, "the group failed before rank %d's signal came", peer);
      sched_yield();
    }
    memcpy((char *)x->result + peer * share, g->data + x->half + peer * share, share);
  }
}

static uint64_t count_wrong(void *state, size_t count, uint32_t round) {
  struct exchange *x = state;
  size_t start = share_start(x, count, x->rank->id), end = share_start(x, count, x->rank->id + 1);
  uint64_t wrong = 0;
  for (int peer = 0; peer < x->rank->count; peer++) {
    const uint32_t *arrived = x->result + peer * stride(x, count);
    for (size_t i = start; i < end; i++) wrong += arrived[i - start] != element(peer, i, round);
  }
  return wrong;
}

void alltoall_run(const struct rank *rank, const struct plugin *plugin) {
  size_t max_size = option("max");
  struct exchange x = {.rank = rank, .half = (max_size / sizeof(uint32_t) + (size_t)rank->count) * sizeof(uint32_t)};
  x.result = map_pages(x.half);
  group_open(&x.group, plugin, rank, 1);
  group_register(&x.group, 2 * x.half, (size_t)rank->count);
  double bus_factor = (rank->count - 1.0) / rank->count;
  sweep(rank, plugin,
        &(struct collective){"Put-with-signal alltoall", "none", bus_factor, max_size, prepare, run, count_wrong, &x});
  group_close(&x.group);
  unmap_pages(x.result, x.half);
}
