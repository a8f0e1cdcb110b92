// What connections and groups take to make, and to keep.
#include <string.h>

#include "host.h"
#include "tests/simnic/simnic.h"

struct snapshot {
  double ns, cpu_ns, descriptors, resident;
  struct simnic_counters nic;
};

static struct snapshot snapshot(void) {
  struct snapshot s = {.descriptors = count_descriptors(), .resident = resident_bytes()};
  nic_counters(&s.nic);
  s.ns = now_ns();
  s.cpu_ns = cpu_ns();
  return s;
}

static double objects(const struct simnic_counters *c) { return (double)(c->pds + c->cqs + c->qps + c->mrs); }

// Times are for the whole process, and holdings for each of its sharers.
static void report_since(const struct snapshot *before, int sharers) {
  double ms = (now_ns() - before->ns) / 1e6, cpu_ms = (cpu_ns() - before->cpu_ns) / 1e6;
  struct snapshot after = snapshot();
  report("ms", ms);
  report("cpu_percent", 100 * cpu_ms / ms);
  report("descriptors", (after.descriptors - before->descriptors) / sharers);
  report("resident_mb", (after.resident - before->resident) / 1e6 / sharers);
  report("qps", (double)(after.nic.qps - before->nic.qps) / sharers);
  report("objects", (objects(&after.nic) - objects(&before->nic)) / sharers);
  report("registered_kb", (double)(after.nic.registered_bytes - before->nic.registered_bytes) / 1e3 / sharers);
}

void bench_connect(void) {
  struct plugin plugin;
  plugin_open(&plugin);
  size_t count = option("connections");
  struct snapshot before = snapshot();
  struct pair *pairs = pairs_open(&plugin, count, 0);
  report_since(&before, 1);
  pairs_close(pairs, count);
  plugin_close(&plugin);
}

void bench_serial(void) {
  struct plugin plugin;
  plugin_open(&plugin);
  size_t count = option("connections");
  struct pair *pairs[count];
  size_t first_message = option("size");
  double descriptors = count_descriptors();
  pairs_close(pairs_open(&plugin, 1, 0), 1);
  double start = now_ns();
  for (size_t i = 0; i < count; i++) {
    pairs[i] = pairs_open(&plugin, 1, first_message);
    if (first_message) pair_verify(pairs[i], 1);
  }
  report("us_each", (now_ns() - start) / 1e3 / (double)count);
  report("descriptors", count_descriptors() - descriptors);
  for (size_t i = 0; i < count; i++) pairs_close(pairs[i], 1);
  plugin_close(&plugin);
}

// Reports the CPU that all ranks have used since each took its reading.
static void report_cpu(const struct rank *rank, const char *name, double since) {
  rank_barrier(rank);
  double all = rank_sum(rank, cpu_ns() - since);
  if (rank->id == 0) report(name, all / 1e6);
}

// Pair i sends to the rank that is i + 1 ahead, and receives from the one as far behind.
static void mesh_rank(const struct rank *rank) {
  struct plugin plugin;
  plugin_open(&plugin);
  size_t peers = (size_t)rank->count - 1;
  struct pair *pairs = map_pages(peers * sizeof *pairs);
  char mine[peers][NCCL_NET_HANDLE_MAXSIZE], theirs[peers][NCCL_NET_HANDLE_MAXSIZE], all[rank->count][NCCL_NET_HANDLE_MAXSIZE];
  void *listeners[peers];
  memset(mine, 0, sizeof mine);
  for (size_t i = 0; i < peers; i++) {
    CHECK(plugin.net->listen(plugin.ctx, plugin.dev, mine[i], &listeners[i]));
    rank_allgather(rank, mine[i], all, sizeof mine[i]);
    memcpy(theirs[i], all[(rank->id + i + 1) % rank->count], sizeof theirs[i]);
  }
  double cpu = cpu_ns();
  pairs_reset(&plugin, pairs, peers);
  while (!pairs_advance(&plugin, pairs, peers, theirs, listeners)) sleep_ms(1);
  report_cpu(rank, "connect_cpu_ms", cpu);
  cpu = cpu_ns();
  pairs_close(pairs, peers);
  report_cpu(rank, "close_cpu_ms", cpu);
  plugin_close(&plugin);
  report_cpu(rank, "finalize_cpu_ms", cpu);
}

void bench_mesh(void) {
  REQUIRE(option("ranks") > 1, "ranks=%s leaves nobody to connect to", option_text("ranks"));
  run_processes((int)option("ranks"), mesh_rank, NULL);
}

static void setup_rank(const struct rank *rank) {
  struct snapshot before = {0};
  struct group group;
  rank_barrier(rank);
  if (rank->id == 0) before = snapshot();
  rank_barrier(rank);
  group_open(&group, rank->arg, rank, (int)option("contexts"));
  // The others wait for this rank inside a collective call.
  if (option("late_ms")) {
    if (rank->id == 0) sleep_ms((double)option("late_ms"));
    group_register(&group, 1, 1);
  }
  rank_barrier(rank);
  if (rank->id == 0) report_since(&before, rank->count);
  rank_barrier(rank);
  group_close(&group);
}

void bench_setup(void) {
  struct plugin plugin;
  plugin_open(&plugin);
  run_threads((int)option("ranks"), setup_rank, &plugin);
  plugin_close(&plugin);
}

void bench_idle(void) {
  struct plugin plugin;
  double resident = resident_bytes();
  plugin_open(&plugin);
  report("load_mb", (resident_bytes() - resident) / 1e6);
  size_t count = option("connections");
  struct pair *pairs = pairs_open(&plugin, count, 64);
  for (size_t i = 0; i < count; i++) pair_verify(&pairs[i], 1);
  sleep_ms(100);
  struct snapshot before = snapshot();
  sleep_ms((double)option("ms"));
  report_since(&before, 1);
  pairs_close(pairs, count);
  plugin_close(&plugin);
}
