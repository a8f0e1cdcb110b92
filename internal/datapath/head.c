// The slow halves of head.h: waiting for the owner word, and the ways into Go.
#include "head.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>

bool keel_forked;

static void in_child(void) { keel_forked = true; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

// No holder waits for a peer, so this wait is short.
void keel_lock(struct keel_head *h) {
  __atomic_fetch_add(&h->wanted, 1, __ATOMIC_RELAXED);
  while (__atomic_exchange_n(&h->owner, 1, __ATOMIC_ACQUIRE)) sched_yield();
  __atomic_fetch_sub(&h->wanted, 1, __ATOMIC_RELAXED);
}

void keel_unlock(struct keel_head *h) { unlock(h); }

int keel_report(struct keel_head *h, uint32_t class) {
  bool withheld = !LOAD(h->reported) && enter(h, KEEL_REPORT, NULL) == KEEL_OK;
  return withheld && class == KEEL_REMOTE ? KEEL_OK : (int)class;
}

int keel_reject(struct keel_head *h, enum keel_reason reason, uint64_t a, uint64_t b, uint64_t c) {
  return enter(h, KEEL_REJECT, &(struct keel_detail){.reason = reason, .numbers = {a, b, c}});
}

// Providers return an errno, its negative, or -1 with errno set.
void keel_bad_post(struct keel_head *h, enum keel_event event, struct ibv_qp *qp, uint64_t id, int result) {
  int error = result == -1 ? errno : result < 0 ? -result : result;
  enter(h, event, &(struct keel_detail){.wc = {.wr_id = id}, .qp = qp, .error = error});
}

void keel_bad_completion(struct keel_head *h, uint32_t cq, const struct ibv_wc *wc) {
  struct keel_detail detail = {.cq = cq};
  if (wc) detail.wc = *wc;
  enter(h, wc ? KEEL_BAD_COMPLETION : KEEL_BAD_POLL, &detail);
}
