#include "head.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>

bool keel_forked;

static void in_child(void) { keel_forked = true; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

// No holder waits for anything, so this wait is short.
void keel_lock(struct keel_head *h) {
  __atomic_fetch_add(&h->wanted, 1, __ATOMIC_RELAXED);
  while (__atomic_exchange_n(&h->owner, 1, __ATOMIC_ACQUIRE)) sched_yield();
  __atomic_fetch_sub(&h->wanted, 1, __ATOMIC_RELAXED);
}

void keel_unlock(struct keel_head *h) { unlock(h); }

// Posting here, once Go has returned, spares a call from Go back into C.
void keel_ring(struct keel_head *h, enum keel_event event) {
  do {
    h->nbells = h->again = 0;
    keelEnter(h, event);
    for (uint32_t i = 0; i < h->nbells; i++) {
      struct ibv_send_wr *bad;
      int err = ibv_post_send(h->bells[i].qp, h->bells[i].first, &bad);
      if (RARELY(err)) {
        h->detail[0] = i;
        h->detail[1] = (uint64_t)(err == -1 ? errno : err < 0 ? -err : err);
        keelEnter(h, KEEL_BAD_POST);
      }
    }
  } while (h->again);
}

// Returns KEEL_OK while the error is withheld, and then the caller makes no progress.
int keel_report(struct keel_head *h, uint32_t class) {
  if (!h->reported) keelEnter(h, KEEL_REPORT);
  return h->reported || class != KEEL_REMOTE ? (int)class : KEEL_OK;
}

int keel_reject(struct keel_head *h, enum keel_reason reason, uint64_t a, uint64_t b, uint64_t c) {
  h->detail[0] = reason;
  h->detail[1] = a;
  h->detail[2] = b;
  h->detail[3] = c;
  keelEnter(h, KEEL_REJECT);
  return reason >= KEEL_OVERSIZE ? keel_report(h, LOAD(h->status)) : (int)h->detail[0];
}

int keel_fail(struct keel_head *h, uint32_t class) {
  lock(h);
  int result = keel_report(h, class);
  unlock(h);
  return result;
}

int keel_refuse(struct keel_head *h, enum keel_reason reason, uint64_t a, uint64_t b, uint64_t c) {
  lock(h);
  int class = keel_reject(h, reason, a, b, c);
  unlock(h);
  return class;
}

// An entry costs 100 ns while the runtime is awake and 3 to 7 us once it has gone
// to sleep, which takes it 20 us: some 30 polls, if the caller yields after each as
// NCCL does. The interval varies so that the connections of one thread do not all
// take their turn in the same pass.
void keel_warm(struct keel_head *h) {
  h->dice = h->dice * 1664525 + 1013904223;
  h->warm = WARM_POLLS / 2 + (h->dice >> 16) % WARM_POLLS;
  keelEnter(h, KEEL_WARM);
}
