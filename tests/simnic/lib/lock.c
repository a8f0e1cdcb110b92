// A reader-writer lock whose readers share no cache line.
#include <pthread.h>
#include <sched.h>

#include "nic.h"

enum { SHARDS = 32, SPINS = 200 };

static struct shard shards[SHARDS];
// The default model costs a call, and can crash LeakSanitizer in a library opened with dlopen.
static __thread struct shard *own __attribute__((tls_model("initial-exec")));
static atomic_uint threads;
static pthread_mutex_t writers = PTHREAD_MUTEX_INITIALIZER;
static _Alignas(CACHE_LINES) atomic_bool writing;
uint64_t world_epoch = 1;

// The holder may have been preempted, and tests run on few cores.
__attribute__((cold, noinline)) static void await_clear(atomic_bool *flag) {
  for (int spins = 0; atomic_load_explicit(flag, memory_order_relaxed); spins++)
    if (spins > SPINS) sched_yield();
}

void spin_lock(spinlock *lock) {
  while (atomic_exchange_explicit(lock, true, memory_order_acquire)) await_clear(lock);
}

void spin_unlock(spinlock *lock) { PUBLISH(*lock, false); }

struct shard *lock_shared(void) {
  struct shard *shard = own;
  if (!shard) shard = own = &shards[threads++ % SHARDS];
  if (PEEK(writing)) await_clear(&writing);
  spin_lock(&shard->lock);
  return shard;
}

void unlock_shared(struct shard *shard) { spin_unlock(&shard->lock); }

struct shard *lock_world(void) {
  pthread_mutex_lock(&writers);
  PUBLISH(writing, true);
  for (int i = 0; i < SHARDS; i++) spin_lock(&shards[i].lock);
  return &shards[0];
}

void unlock_world(struct shard **unused) {
  (void)unused;
  int error = errno;
  world_epoch++;
  for (int i = 0; i < SHARDS; i++) spin_unlock(&shards[i].lock);
  PUBLISH(writing, false);
  pthread_mutex_unlock(&writers);
  errno = error;
}

void sum_totals(struct simnic_counters *out) {
  for (int i = 0; i < SHARDS; i++) {
    const struct simnic_counters *part = &shards[i].totals;
    out->calls += part->calls;
    out->registrations += part->registrations;
    out->send_posts += part->send_posts;
    out->recv_posts += part->recv_posts;
    out->send_wrs += part->send_wrs;
    out->recv_wrs += part->recv_wrs;
    out->completions += part->completions;
    out->bytes += part->bytes;
  }
}

void zero_totals(void) {
  for (int i = 0; i < SHARDS; i++) shards[i].totals = (struct simnic_counters){0};
}
