#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "host.h"

typedef void collective_func(const struct rank *, const struct plugin *);

static void collective_rank(const struct rank *rank) {
  struct plugin plugin;
  plugin_open(&plugin);
  for (collective_func **run = rank->arg; *run; run++) (*run)(rank, &plugin);
  plugin_close(&plugin);
}

static void run_collectives(collective_func *first, collective_func *second) {
  run_processes((int)option("ranks"), collective_rank, (collective_func *[]){first, second, NULL});
}

static void demo(void) { run_collectives(allreduce_run, alltoall_run); }
static void allreduce(void) { run_collectives(allreduce_run, NULL); }
static void alltoall(void) { run_collectives(alltoall_run, NULL); }

#define COMMON "lib=keel dev=0 fuse=1"
#define TIMED "ms=20 at_least=1"
#define SWEEP "ranks=4 min=8 max=64M seconds=0"

static const struct scenario {
  const char *name;
  void (*run)(void);
  const char *options, *summary;
} scenarios[] = {
    {"demo", demo, SWEEP, "allreduce, then alltoall"},
    {"allreduce", allreduce, SWEEP, "a checked ring all-reduce between processes, repeated for some seconds"},
    {"alltoall", alltoall, SWEEP, "a checked put-with-signal alltoall, likewise"},
    {"driven", driven, "ranks=2 first=0 threads=1 links=1 size=16K onesided=0", "ranks that take each step on command"},

    {"stream", bench_stream, "size=64 burst=8 threads=1 " TIMED, "cost of a message, when steps become ready in bursts"},
    {"grouped", bench_grouped, "size=64 " TIMED, "the same, when 8 sends fill one receive"},
    {"trickle", bench_trickle, "size=64 connections=16 " TIMED, "the same, with one step ready at a time"},
    {"empty", bench_empty, "size=64 " TIMED, "cost of a test with nothing to report"},
    {"gap", bench_gap, "size=64 gap_us=1000 poll=1 yield=0 count=31", "cost of a message after polling, or after sleep"},
    {"put", bench_put, "size=64 batch=16 signals=16 hint=1 ranks=2 contexts=1 unused=0 " TIMED,
     "cost of a put with signal, to each peer and context in turn, beside so many unused contexts"},
    {"pingpong", bench_pingpong, "size=64 count=4000", "one-way latency between processes"},
    {"flow", bench_flow, "size=64K warm_ms=200 ms=120", "bandwidth between processes, with 8 steps in flight"},
    {"connect", bench_connect, "connections=500", "time and resources to open connections, both ends together"},
    {"serial", bench_serial, "connections=100 size=0", "time to open connections one after another, with a first message if it has a size"},
    {"mesh", bench_mesh, "ranks=64", "CPU of all ranks to connect all-to-all, to close, and to close and finalize"},
    {"setup", bench_setup, "ranks=8 contexts=4 late_ms=0", "time and resources per rank to set up a group"},
    {"idle", bench_idle, "connections=16 ms=500", "memory added by loading, and CPU used without calls"},

    {"settings", guest_settings, "", "settings made after the process started"},
    {"reload", guest_reload, "lives=400", "lives from dlopen to dlclose, each on a new thread"},
    {"exit", guest_exit, "", "exit in the middle of traffic"},
    {"pinned", guest_pinned, "widen=1", "loading while pinned to one CPU, then 8 calling threads"},
    {"cramped", guest_cramped, "", "calling threads, with less address space to spare than a thread's stack"},
    {"neighbour", guest_neighbour, "other=", "loading beside another library"},
    {"stderr", guest_stderr, "closed=0", "stderr a broken pipe, or closed"},
    {"fork", guest_fork, "", "forked children that call the plugin"},
    {"orphan", guest_orphan, "", "a peer that dies and leaves a forked child"},
    {"handlers", guest_handlers, "when=before-load onstack=0 rounds=200", "the host's signal handlers, during traffic"},
    {"sigwait", guest_sigwait, "", "signals that the host blocks and waits for"},
    {"faults", guest_faults, "when=before-load onstack=0", "the host's own recovery from SIGSEGV"},
    {"panic", guest_panic, "", "a panic in Go"},
    {"crash", guest_crash, "", "a fault in C code that Go called"},
};

static int usage(void) {
  fputs("usage: keel-host SCENARIO [NAME=VALUE...]\n\n"
        "Every scenario takes " COMMON ". lib is a path, a name as in NCCL_NET_PLUGIN, or IB\n"
        "or Socket for the transports inside $NCCL_LIB. fuse joins that many devices, from dev on.\n\n",
        stderr);
  for (const struct scenario *s = scenarios; s < scenarios + LENGTH(scenarios); s++)
    fprintf(stderr, "  %-10s %s%s%s\n", s->name, s->summary, *s->options ? "\n             " : "", s->options);
  return 2;
}

// As NCCL does when it starts.
static void raise_descriptor_limit(void) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit)) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

int main(int argc, char **argv) {
  for (const struct scenario *s = scenarios; argc > 1 && s < scenarios + LENGTH(scenarios); s++) {
    if (strcmp(argv[1], s->name) != 0) continue;
    char options[256];
    snprintf(options, sizeof options, COMMON " %s", s->options);
    options_parse(options, argv + 2);
    setvbuf(stdout, NULL, _IOLBF, 0);
    raise_descriptor_limit();
    s->run();
    return 0;
  }
  return usage();
}
