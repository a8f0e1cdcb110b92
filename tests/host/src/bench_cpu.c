// What a call costs the host. One thread drives both ends, so on the simulated
// NIC there is no wire in these figures.
#include <sched.h>
#include <stdio.h>

#include "host.h"
#include "tests/simnic/simnic.h"

// Calls work, which does a batch of operations, until both limits are reached. Returns how many were done.
static double repeat(double ms, uint64_t at_least, uint64_t (*work)(void *), void *arg) {
  uint64_t operations = 0;
  // Reading the clock costs as much as a call, so it is done rarely.
  for (double end = now_ns() + ms * 1e6; now_ns() < end || operations < at_least;)
    for (uint64_t next = operations + 512; operations < next;) operations += work(arg);
  return (double)operations;
}

// Every rank works at once, and the figures are for all together. The marks let a
// driver tell which of the Go runtime's trace lines fall within steady traffic.
static void measure(const struct rank *rank, uint64_t (*work)(void *), void *arg) {
  repeat(20, 1, work, arg);
  rank_barrier(rank);
  if (rank->id == 0) fputs("steady\n", stderr);
  struct simnic_counters before, after;
  nic_counters(&before);
  double start = now_ns(), cpu = cpu_ns(), wakeups = other_threads_wakeups();
  rank_barrier(rank);
  double operations = rank_sum(rank, repeat((double)option("ms"), option("at_least"), work, arg));
  if (rank->id != 0) return;
  report("cpu_ns", (cpu_ns() - cpu) / operations);
  report("per_us", operations / (now_ns() - start) * 1e3);
  report("wakeups_per_s", (other_threads_wakeups() - wakeups) / (now_ns() - start) * 1e9);
  fputs("done\n", stderr);
  nic_counters(&after);
  report("operations", operations);
  report("posts", (double)(after.send_posts + after.recv_posts - before.send_posts - before.recv_posts) / operations);
  report("wrs", (double)(after.send_wrs + after.recv_wrs - before.send_wrs - before.recv_wrs) / operations);
  report("completions", (double)(after.completions - before.completions) / operations);
  report("qps", (double)after.qps);
  report("mrs", (double)after.mrs);
}

struct traffic {
  struct pair *pairs;
  size_t count, size;
  uint64_t burst, sent;
};

struct scenario {
  struct plugin plugin;
  size_t connections;
  uint64_t burst;
  void (*prepare)(struct traffic *);
  uint64_t (*work)(void *);
};

static void run_rank(const struct rank *rank) {
  const struct scenario *s = rank->arg;
  struct traffic t = {.count = s->connections, .size = option("size"), .burst = s->burst};
  t.pairs = pairs_open(&s->plugin, t.count, t.size);
  if (s->prepare) s->prepare(&t);
  measure(rank, s->work, &t);
  rank_barrier(rank);
  pairs_close(t.pairs, t.count);
}

static void run(struct scenario *s, int threads) {
  plugin_open(&s->plugin);
  run_threads(threads, run_rank, s);
  plugin_close(&s->plugin);
}

static uint64_t send_burst(void *arg) {
  struct traffic *t = arg;
  pair_transfer(t->pairs, t->burst, t->size);
  return t->burst;
}

void bench_stream(void) {
  run(&(struct scenario){.connections = 1, .burst = option("burst"), .work = send_burst}, (int)option("threads"));
}

// One receive offers every slot, each under its own tag, as when NCCL gathers several ranks' sends on one connection.
static uint64_t send_group(void *arg) {
  struct traffic *t = arg;
  struct channel *send = &t->pairs->send, *recv = &t->pairs->recv;
  void *data[STEPS], *handles[STEPS], *profiled[STEPS] = {0}, *receive = NULL;
  size_t rooms[STEPS];
  int tags[STEPS], sizes[STEPS];
  for (int i = 0; i < STEPS; i++) {
    data[i] = channel_slot(recv, i);
    handles[i] = recv->mhandle;
    rooms[i] = t->size;
    tags[i] = i;
  }
  while (!receive) CHECK(recv->net->irecv(recv->comm, STEPS, data, rooms, tags, handles, profiled, &receive));
  while (channel_has_room(send)) {
    send->tag = (int)(send->posted % STEPS);
    channel_post(send, t->size);
  }
  for (int done = 0; !done || send->done < send->posted; channel_reap(send))
    if (!done) CHECK(recv->net->test(receive, &done, sizes));
  return STEPS;
}

void bench_grouped(void) { run(&(struct scenario){.connections = 1, .work = send_group}, 1); }

// Receivers are always ahead, as in NCCL, where they wait for the sender's GPU.
static void post_receives(struct traffic *t) {
  for (struct pair *p = t->pairs; p < t->pairs + t->count; p++)
    while (channel_has_room(&p->recv)) channel_post(&p->recv, 0);
}

// One slice becomes ready, and the proxy makes passes over every connection until it is through.
static uint64_t send_slice(void *arg) {
  struct traffic *t = arg;
  struct pair *chosen = &t->pairs[t->sent++ % t->count];
  uint64_t ready = chosen->send.done + 1;
  while (chosen->send.done < ready || chosen->recv.done < ready) {
    for (struct pair *p = t->pairs; p < t->pairs + t->count; p++) {
      channel_pass(&p->send, p == chosen ? ready : 0, t->size);
      channel_pass(&p->recv, UINT64_MAX, 0);
    }
  }
  return 1;
}

void bench_trickle(void) {
  run(&(struct scenario){.connections = option("connections"), .prepare = post_receives, .work = send_slice}, 1);
}

static uint64_t poll_empty(void *arg) {
  struct traffic *t = arg;
  enum { POLLS = 64 };
  for (int i = 0; i < POLLS; i++) channel_reap(&t->pairs->recv);
  return POLLS;
}

void bench_empty(void) { run(&(struct scenario){.connections = 1, .prepare = post_receives, .work = poll_empty}, 1); }

void bench_gap(void) {
  struct plugin plugin;
  plugin_open(&plugin);
  struct traffic t = {.count = 1, .size = option("size")};
  t.pairs = pairs_open(&plugin, t.count, t.size);
  size_t count = option("count");
  double gap_ms = (double)option("gap_us") / 1e3, *samples = map_pages(count * sizeof *samples);
  bool polls = option("poll"), yields = option("yield");
  for (size_t i = 0; i < count; i++) {
    if (!polls) sleep_ms(gap_ms);
    // The receive waits through the gap, and its post is timed with the rest of the message.
    double start = now_ns();
    while (!channel_post(&t.pairs->recv, 0)) continue;
    samples[i] = now_ns() - start;
    while (polls && now_ns() < start + gap_ms * 1e6)
      if (!yields)
        poll_empty(&t);
      else if (!channel_reap(&t.pairs->recv))
        sched_yield();
    start = now_ns();
    pair_transfer(t.pairs, 1, t.size);
    samples[i] += now_ns() - start;
  }
  report("median_ns", quantile(samples, count, 0.5));
  report("p99_ns", quantile(samples, count, 0.99));
  pairs_close(t.pairs, t.count);
  plugin_close(&plugin);
}

struct puts {
  struct group group;
  size_t size, batch, signals;
  void **requests;
  int contexts, context;
  uint32_t peers, peer;
  uint32_t hint;
  uint64_t issued;
};

static uint64_t put_batch(void *arg) {
  struct puts *p = arg;
  const struct group *g = &p->group;
  void **requests = p->requests;
  for (size_t i = 0, signal = 0; i < p->batch; i++, signal = signal + 1 == p->signals ? 0 : signal + 1) {
    if (++p->context == p->contexts) {
      p->context = 0;
      p->peer = p->peer == p->peers ? 1 : p->peer + 1;
    }
    CHECK(g->rma->iputSignal(g->context, p->context, i * p->size, g->data_handle, p->size, i * p->size, g->data_handle, p->peer,
                             signal * sizeof *g->signals, g->signal_handle, 1, NCCL_NET_SIGNAL_OP_INC, true,
                             i + 1 < p->batch ? p->hint : ncclRmaOptFlagsDefault, &requests[i]));
  }
  group_wait(g, requests, p->batch);
  p->issued += p->batch;
  return p->batch;
}

static void put_from_one_thread(const struct rank *rank) { measure(rank, put_batch, rank->arg); }

static void put_rank(const struct rank *rank) {
  struct puts p = {.size = option("size"), .batch = option("batch"), .signals = option("signals")};
  p.hint = option("hint") ? ncclRmaOptFlagsAggregateRequests : ncclRmaOptFlagsDefault;
  p.contexts = (int)option("contexts");
  p.peers = (uint32_t)rank->count - 1;
  p.peer = 1;
  REQUIRE(p.batch >= 1 && p.contexts >= 1 && p.peers >= 1, "batch and contexts must be 1 or more, and ranks 2 or more");
  p.requests = map_pages(p.batch * sizeof *p.requests);
  group_open(&p.group, rank->arg, rank, p.contexts + (int)option("unused"));
  group_register(&p.group, p.batch * p.size, p.signals);
  rank_barrier(rank);
  if (rank->id == 0) run_threads(1, put_from_one_thread, &p);
  // A put may finish before its signal has landed.
  uint64_t issued = (uint64_t)rank_sum(rank, (double)p.issued), arrived = 0;
  for (int tries = 0; arrived != issued; tries++, sleep_ms(1)) {
    REQUIRE(tries < 5000, "%.0f signals arrived of %.0f", (double)arrived, (double)issued);
    uint64_t here = 0;
    for (size_t i = 0; i < p.signals; i++) here += __atomic_load_n(&p.group.signals[i], __ATOMIC_ACQUIRE);
    arrived = (uint64_t)rank_sum(rank, (double)here);
  }
  rank_barrier(rank);
  group_close(&p.group);
  unmap_pages(p.requests, p.batch * sizeof *p.requests);
}

void bench_put(void) {
  struct plugin plugin;
  plugin_open(&plugin);
  run_threads((int)option("ranks"), put_rank, &plugin);
  plugin_close(&plugin);
}
