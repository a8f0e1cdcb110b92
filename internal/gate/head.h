// What the two-sided and the one-sided gate share.
#ifndef KEEL_GATE_HEAD_H
#define KEEL_GATE_HEAD_H

#include "gate.h"

#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(&(word), (value), __ATOMIC_RELEASE)
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))

// The one way into Go.
void keelEnter(struct keel_head *h, int event);

// These need the lock.
void keel_ring(struct keel_head *h, enum keel_event event);
int keel_report(struct keel_head *h, uint32_t class);
int keel_reject(struct keel_head *h, enum keel_reason reason, uint64_t a, uint64_t b, uint64_t c);

// These take it.
__attribute__((cold)) int keel_fail(struct keel_head *h, uint32_t class);
__attribute__((cold)) int keel_refuse(struct keel_head *h, enum keel_reason reason, uint64_t a, uint64_t b, uint64_t c);

enum { WARM_POLLS = 32 };
__attribute__((cold)) void keel_warm(struct keel_head *h);

// Tells the compiler that a class is not KEEL_OK. The caller's other paths then end
// here, and keep no registers across the call.
static inline int failure(int class) {
  if (!class) __builtin_unreachable();
  return class;
}

// Gives way to a goroutine that is waiting, which a spinning caller would starve.
static inline bool try_lock(struct keel_head *h) {
  uint32_t nobody = 0;
  return !LOAD(h->wanted) &&
         __atomic_compare_exchange_n(&h->owner, &nobody, 1, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}

static inline void lock(struct keel_head *h) {
  if (RARELY(!try_lock(h))) keel_lock(h);
}

static inline void unlock(struct keel_head *h) { STORE(h->owner, 0); }

// Counts a call of the driving thread that found nothing to do.
static inline void idle(struct keel_head *h) {
  if (RARELY(h->warm-- == 0)) keel_warm(h);
}

static inline bool within(uint64_t offset, uint64_t size, uint64_t room) {
  return offset <= room && size <= room - offset;
}

// Only the driving thread takes and returns requests, so neither needs the lock.
static inline void *take(struct keel_head *h, enum keel_kind kind) {
  struct keel_request *r = h->free;
  h->free = r->next;
  h->warm = WARM_POLLS; // submitting it will enter Go
  *r = (struct keel_request){.pending = 1, .kind = (uint8_t)kind, .head = h};
  STORE(h->taken, h->taken + 1);
  return r;
}

static inline void give_back(struct keel_head *h, struct keel_request *r) {
  r->kind = KEEL_FREE;
  r->next = h->free;
  h->free = r;
  STORE(h->returned, h->returned + 1);
}

// Polls every CQ, and reports whether any had something. retire reports whether a
// successful completion was expected.
INLINE bool poll_cqs(struct keel_head *h, bool (*retire)(struct keel_head *, const struct ibv_wc *)) {
  enum { BATCH = 16 };
  struct ibv_wc wcs[BATCH];
  int found = 0;
  for (uint32_t q = 0; q < h->ncqs; q++) {
    for (int n = BATCH; n == BATCH; found |= n) {
      n = ibv_poll_cq(h->cqs[q], BATCH, wcs);
      if (RARELY(n < 0)) {
        h->detail[0] = q;
        keelEnter(h, KEEL_BAD_POLL);
      }
      for (const struct ibv_wc *wc = wcs; wc - wcs < n; wc++) {
        if (RARELY(wc->status != IBV_WC_SUCCESS)) {
        } else if ((wc->wr_id & KEEL_ID_MASK) == KEEL_ID_COUNTER) {
          uint32_t *counter = (uint32_t *)(uintptr_t)wc->wr_id;
          STORE(*counter, *counter - 1);
          continue;
        } else if (retire(h, wc)) {
          continue;
        }
        h->detail[0] = q;
        h->wc = *wc;
        keelEnter(h, KEEL_BAD_COMPLETION);
      }
    }
  }
  return found;
}

#endif
