// A stand-in for NCCL: it opens a plugin as NCCL does, or reaches NCCL's own
// transports, and calls them in the order of NCCL's proxy loop. Any failure ends
// the process with one line on stderr.
#ifndef KEEL_HOST_H
#define KEEL_HOST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "include/nccl_net.h"
#include "include/nccl_rma.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

// util.c

__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);
#define REQUIRE(condition, ...) (__builtin_expect(!(condition), 0) ? die(__VA_ARGS__) : (void)0)
#define CHECK(call)                                                                       \
  do {                                                                                    \
    ncclResult_t result_ = (call);                                                        \
    REQUIRE(result_ == ncclSuccess, "%s:%d: %s gave %d", __FILE__, __LINE__, #call, result_); \
  } while (0)

// Zeroed pages of their own, as memory that a NIC registers must be.
void *map_pages(size_t size);
void unmap_pages(void *pages, size_t size);
void sleep_ms(double ms);
// Prints one figure as "name value", for the Go drivers.
void report(const char *name, double value);
// Sorts the samples and returns the one that a fraction of them lies below.
double quantile(double *samples, size_t count, double fraction);

// options.c: the name=value arguments. Numbers may end in K, M or G.

// usage lists the options allowed, each with its default.
void options_parse(const char *usage, char **args);
const char *option_text(const char *name);
uint64_t option(const char *name);

// usage.c: what this process consumes.

double now_ns(void);
double cpu_ns(void);
// How often the threads other than the calling one have gone to sleep, and so have been woken.
double other_threads_wakeups(void);
int count_descriptors(void);
int count_threads(void);
double mapped_bytes(void);
double resident_bytes(void);
struct simnic_counters;
// All zero unless the libibverbs in use is the simulated NIC.
void nic_counters(struct simnic_counters *out);

// plugin.c

struct plugin {
  void *library; // NULL for a built-in
  const ncclNet_v12_t *net;
  const ncclRma_v16_t *rma;
  void *ctx;
  int dev;
  ncclNetProperties_v12_t props;
};

// Prints warnings, and the rest too if NCCL_DEBUG is INFO.
void host_logger(ncclDebugLogLevel level, unsigned long subsystems, const char *file, int line, const char *format, ...);
// Finds the tables that the option lib names.
void plugin_load(struct plugin *plugin);
ncclResult_t plugin_try_init(struct plugin *plugin, ncclDebugLogger_t logger);
// Initialises the net table and chooses a device, by the options dev and fuse.
void plugin_init(struct plugin *plugin, ncclDebugLogger_t logger);
void plugin_open(struct plugin *plugin); // plugin_load and plugin_init
void plugin_close(struct plugin *plugin);

// ranks.c: what NCCL's bootstrap does, through shared memory.

struct rank {
  int id, count;
  struct board *board;
  void *arg;
};

// Each returns once every rank has. A process cannot be forked once it has loaded a plugin.
void run_processes(int count, void (*body)(const struct rank *), void *arg);
void run_threads(int count, void (*body)(const struct rank *), void *arg);
void rank_barrier(const struct rank *rank);
// Each rank gives size bytes, at most a handle's.
void rank_allgather(const struct rank *rank, const void *mine, void *all, size_t size);
double rank_sum(const struct rank *rank, double mine);

// channel.c: one end of a connection, with NCCL's ring of steps.

enum { STEPS = 8 };

struct channel {
  const ncclNet_v12_t *net;
  bool sends;
  void *comm, *mhandle;
  char *buffer;
  size_t slot_size;
  unsigned depth;        // steps in flight, at most STEPS
  uint64_t posted, done; // steps
  void *requests[STEPS];
  int tag;  // of the next step
  int size; // of the last step that finished
};

// Both ends of a connection, or one end each of two.
struct pair {
  struct channel send, recv;
};

static inline char *channel_slot(const struct channel *c, uint64_t step) {
  return c->buffer + step % STEPS * c->slot_size;
}
static inline bool channel_has_room(const struct channel *c) { return c->posted - c->done < c->depth; }
// Offers the next step. A receive offers its whole slot, whatever size says.
bool channel_post(struct channel *c, size_t size);
// Tests the oldest step, if there is one.
bool channel_reap(struct channel *c);
// One pass of the proxy: posts a step if fewer than ready have been, else tests. Tells whether anything moved.
bool channel_pass(struct channel *c, uint64_t ready, size_t size);
void channel_close(struct channel *c);

// Drives count connections to the given handles, and from the given listeners, side by side.
void pairs_establish(const struct plugin *plugin, struct pair *pairs, size_t count,
                     char (*handles)[NCCL_NET_HANDLE_MAXSIZE], void **listeners);
// The same in steps, for a caller that sleeps between them. pairs_advance tells whether all are made.
void pairs_reset(const struct plugin *plugin, struct pair *pairs, size_t count);
bool pairs_advance(const struct plugin *plugin, struct pair *pairs, size_t count,
                   char (*handles)[NCCL_NET_HANDLE_MAXSIZE], void **listeners);
void pair_register(struct pair *pair, size_t slot_size);
// Connections from this process to itself. With slot_size 0 they get no buffers.
struct pair *pairs_open(const struct plugin *plugin, size_t count, size_t slot_size);
void pairs_close(struct pair *pairs, size_t count);
// Sends to the next rank and receives from the one before.
void pair_join_ring(const struct plugin *plugin, const struct rank *rank, struct pair *pair, size_t slot_size);
void pair_close(struct pair *pair);
// Makes steps ready on a connection to oneself, and runs both ends until they are through.
void pair_transfer(struct pair *pair, uint64_t steps, size_t size);
// The same, one step at a time and with the data checked.
void pair_verify(struct pair *pair, uint64_t steps);

// group.c: a one-sided group with a data window and a signal window.

struct group {
  const ncclRma_v16_t *rma;
  void *ctx, *listener, *coll, *context;
  char *data;
  uint64_t *signals;
  size_t data_size, signal_size;
  void *data_handle, *signal_handle;
};

void group_open(struct group *group, const struct plugin *plugin, const struct rank *rank, int contexts);
// The two halves of group_open, for a caller that exchanges the handles itself.
void group_listen(struct group *group, const struct plugin *plugin, char handle[NCCL_NET_HANDLE_MAXSIZE]);
void group_connect(struct group *group, char (*all)[NCCL_NET_HANDLE_MAXSIZE], int ranks, int id, int contexts);
void group_register(struct group *group, size_t data_size, size_t signals);
// Calls progress and test, as the GIN proxy does, until every request has finished.
void group_wait(const struct group *group, void **requests, size_t count);
void group_close(struct group *group);

// background.c

// Connects to itself, moves checked data and closes.
void exchange_once(const struct plugin *plugin);
// Does so over and over on another thread.
struct background *background_start(const struct plugin *plugin);
// Returns once a whole exchange has run since the call.
void background_await(struct background *background);
void background_stop(struct background *background);

// The scenarios, described in main.c.

void allreduce_run(const struct rank *rank, const struct plugin *plugin);
void alltoall_run(const struct rank *rank, const struct plugin *plugin);
void bench_stream(void), bench_grouped(void), bench_trickle(void), bench_empty(void), bench_gap(void), bench_put(void);
void bench_pingpong(void), bench_flow(void);
void bench_connect(void), bench_serial(void), bench_mesh(void), bench_setup(void), bench_idle(void);
void driven(void);
void guest_settings(void), guest_reload(void), guest_exit(void), guest_pinned(void), guest_cramped(void);
void guest_neighbour(void), guest_stderr(void), guest_crash(void), guest_panic(void);
void guest_fork(void), guest_orphan(void);
void guest_handlers(void), guest_sigwait(void), guest_faults(void);

#endif
