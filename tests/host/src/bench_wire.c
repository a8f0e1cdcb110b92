// Latency and bandwidth between two processes. Like NCCL's proxy, each yields
// after a pass in which nothing moved.
#include <sched.h>

#include "host.h"

// A sender's first byte tells the receiver what follows.
enum mark { WARMING, TIMED, LAST };

static void between_processes(const struct rank *rank) {
  void (*const *body)(const struct rank *, struct pair *) = rank->arg;
  struct plugin plugin;
  struct pair pair;
  plugin_open(&plugin);
  pair_join_ring(&plugin, rank, &pair, option("size"));
  rank_barrier(rank);
  (*body)(rank, &pair);
  rank_barrier(rank);
  pair_close(&pair);
  plugin_close(&plugin);
}

static void run(void (*body)(const struct rank *, struct pair *)) { run_processes(2, between_processes, &body); }

static void advance(struct pair *pair, uint64_t sent, uint64_t received) {
  while (pair->send.done < sent || pair->recv.done < received) {
    bool moved = channel_pass(&pair->send, sent, pair->send.slot_size);
    if (!(channel_pass(&pair->recv, received, 0) || moved)) sched_yield();
  }
}

static void pingpong(const struct rank *rank, struct pair *pair) {
  size_t count = option("count"), warm_up = count / 10;
  double *samples = map_pages((warm_up + count) * sizeof *samples);
  for (size_t i = 0; i < warm_up + count; i++) {
    double start = now_ns();
    // Rank 1 answers the previous message while it waits for this one.
    advance(pair, i + (rank->id == 0), i + 1);
    samples[i] = (now_ns() - start) / 2e3;
  }
  advance(pair, warm_up + count, warm_up + count);
  if (rank->id != 0) return;
  report("median_us", quantile(samples + warm_up, count, 0.5));
  report("p99_us", quantile(samples + warm_up, count, 0.99));
}

void bench_pingpong(void) { run(pingpong); }

struct window {
  double start, cpu;
  uint64_t first;
};

static struct window window_open(uint64_t step) { return (struct window){now_ns(), cpu_ns(), step}; }

static double flow_out(struct channel *c) {
  double timed = now_ns() + (double)option("warm_ms") * 1e6, last = timed + (double)option("ms") * 1e6;
  struct window window = {0};
  enum mark mark = WARMING;
  for (uint64_t ready = 0; mark != LAST || c->done < ready;) {
    if (mark != LAST && ready == c->posted && channel_has_room(c)) {
      // A whole ring of steps passes between looks at the clock.
      if (ready % STEPS == 0 && now_ns() > (mark == WARMING ? timed : last) && ++mark == TIMED)
        window = window_open(ready);
      *channel_slot(c, ready++) = (char)mark;
    }
    if (!channel_pass(c, ready, c->slot_size)) sched_yield();
  }
  return cpu_ns() - window.cpu;
}

// The receives that are still posted at the end are abandoned.
static double flow_in(struct channel *c, double *bytes) {
  struct window window = {0};
  for (enum mark mark = WARMING; mark != LAST;) {
    uint64_t step = c->done;
    if (!channel_pass(c, UINT64_MAX, 0)) sched_yield();
    if (c->done == step) continue;
    REQUIRE((size_t)c->size == c->slot_size, "%d bytes arrived of %zu", c->size, c->slot_size);
    mark = (enum mark)*channel_slot(c, step);
    if (mark == TIMED && !window.start) window = window_open(c->done);
  }
  *bytes = (double)((c->done - window.first) * c->slot_size);
  report("mb_per_s", *bytes / (now_ns() - window.start) * 1e3);
  return cpu_ns() - window.cpu;
}

static void flow(const struct rank *rank, struct pair *pair) {
  double bytes = 0, cpu = rank_sum(rank, rank->id == 0 ? flow_out(&pair->send) : flow_in(&pair->recv, &bytes));
  if (rank->id == 1) report("cpu_s_per_gb", cpu / bytes);
}

void bench_flow(void) { run(flow); }
