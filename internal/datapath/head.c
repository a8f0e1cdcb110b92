// The slow halves of head.h: waiting for the owner word, and the ways into Go.
#include "head.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

bool keel_forked;
bool keel_may_bias;

static bool membarrier(enum membarrier_cmd command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

static void in_child(void) { keel_forked = true; }

__attribute__((constructor)) static void start(void) {
  pthread_atfork(NULL, NULL, in_child);
  keel_may_bias = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
}

// No holder waits for a peer, so the waits below are short.

static void raise_rival(struct keel_head *h) {
  while (__atomic_exchange_n(&h->rival, 1, __ATOMIC_SEQ_CST)) sched_yield();
}

void keel_lock(struct keel_head *h) {
  // A filter that the host has installed since may refuse the call. No processor holds a store back for this long.
  enum { DRAIN_US = 1000 };
  raise_rival(h);
  if (h->biased && !membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED))
    while (usleep(DRAIN_US) && errno == EINTR) continue;
  while (__atomic_load_n(&h->caller, __ATOMIC_SEQ_CST)) sched_yield();
}

void keel_lock_before_use(struct keel_head *h) { raise_rival(h); }

void keel_unlock(struct keel_head *h) { STORE(h->rival, 0); }

// The caller takes its turn among the rivals. The next of them sees its half through their own.
void keel_lock_after_rival(struct keel_head *h) {
  raise_rival(h);
  STORE(h->caller, 1);
  keel_unlock(h);
}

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
