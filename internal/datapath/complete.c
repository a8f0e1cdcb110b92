// How a send or a receive ends, once send.c or receive.c has posted it:
//
//  1. keel_test finds the request unfinished, and takes the owner word. If a goroutine has that, it says "not done".
//  2. It submits the groups that have waited for a batch.
//  3. It polls. Each completion clears its lane's bit in one group, or at a sender in all groups up to one.
//  4. Groups with no lane left finish, in order, and their requests stop being pending.
//  5. keel_test gives the sizes and frees the request. If the caller has now caught up, what waits is submitted.
//
// A completion that has failed goes to Go, which pauses the connection and replaces its path.
#include "net.h"

// Step 4.

// Replaces each buffer's room with what the sender has put there, and reports whether that fits.
INLINE bool take_sizes(struct keel_net *c, struct keel_recv_group *g) {
  const uint32_t *sizes = &c->rings->sizes[g->position % KEEL_CREDITS];
  for (struct keel_message *m = g->first; m; m = next_of(m)) {
    uint32_t size = LOAD(*sizes++);
    if (RARELY(size > m->size)) {
      g->lanes = UINT64_MAX;
      keel_reject(&c->head, KEEL_FALSE_SIZE, size, m->size, 0);
      return false;
    }
    m->size = size;
  }
  return true;
}

// Finishes the oldest group, whose lanes are all done, and reports whether it could.
INLINE bool finish(struct keel_net *c, struct keel_recv_group *g, bool receives) {
  if (receives && !c->head.software && !take_sizes(c, g)) return false;
  uint64_t bytes = c->head.bytes;
  // The caller may reuse a finished request at once, so it is not touched again.
  for (struct keel_message *m = g->first, *next; m; m = next) {
    next = next_of(m);
    bytes += m->size;
    if (!receives) STORE(m->r.pending, 0);
  }
  if (receives) STORE(g->first->r.pending, 0);
  c->done_position += g->width;
  STORE(c->head.bytes, bytes);
  STORE(c->done, c->done + 1);
  return true;
}

INLINE void advance(struct keel_net *c, bool receives) {
  while (c->done != c->submitted && !group_at(c, c->done)->lanes && finish(c, group_at(c, c->done), receives)) continue;
}

__attribute__((noinline)) void keel_net_advance(struct keel_net *c) { advance(c, c->kind == KEEL_RECEIVE); }

// Step 3.

INLINE bool retire(struct keel_head *h, const struct ibv_wc *wc) {
  struct keel_net *c = (struct keel_net *)h;
  if (RARELY(wc->status != IBV_WC_SUCCESS)) return false;
  uint64_t lane = 1ull << (wc->wr_id >> KEEL_ID_BITS) % KEEL_LANES;
  uint32_t seq = c->done;
  if ((wc->wr_id & KEEL_ID_MASK) == KEEL_ID_SEND) {
    uint32_t end = (uint32_t)(wc->wr_id >> 32) + 1;
    for (; (int32_t)(end - seq) > 0; seq++) group_at(c, seq)->lanes &= ~lane;
    advance(c, false);
  } else if ((wc->wr_id & KEEL_ID_MASK) == KEEL_ID_RECEIVE) {
    // A lane's receives complete in the order of the groups that were given it.
    while (seq != c->submitted && !(group_at(c, seq)->lanes & lane)) seq++;
    if (RARELY(seq == c->submitted)) return false;
    struct keel_recv_group *g = group_at(c, seq);
    g->lanes &= ~lane;
    if (g->width == 1) c->rings->sizes[g->position % KEEL_CREDITS] = wc->imm_data;
    advance(c, true);
  } else {
    uint32_t *counter = (uint32_t *)(uintptr_t)wc->wr_id;
    // A completion earlier in this batch may have failed the flush that this one belongs to.
    if (*counter) STORE(*counter, *counter - 1);
  }
  return true;
}

void keel_net_poll(struct keel_net *c) {
  poll_cqs(&c->head, retire);
  keel_net_advance(c);
  if (c->meter.lanes) keel_meter_update(c);
}

// Step 2.

INLINE void submit(struct keel_net *c) {
  if (c->submitted == LOAD(c->posted) || RARELY(c->paused || LOAD(c->head.status))) return;
  if (c->head.software) {
    enter(&c->head, KEEL_SUBMIT, NULL);
    // A send that the socket has taken is finished. Were that left for its test to find,
    // the test would submit the next batch early.
    keel_net_advance(c);
  } else if (c->kind == KEEL_SEND) {
    keel_post_sends(c);
  } else {
    keel_post_credits(c);
  }
}

void keel_net_submit(struct keel_net *c) { submit(c); }

// What is left waiting because a goroutine has the owner word leaves with the next test.
int keel_net_try_submit(struct keel_net *c) {
  if (RARELY(!try_lock(&c->head))) return KEEL_OK;
  submit(c);
  unlock(&c->head);
  return KEEL_OK;
}

// Steps 1 to 4. Reports whether it had the owner word.
INLINE bool try_progress(struct keel_net *c) {
  if (RARELY(!try_lock(&c->head))) return false;
  if (c->head.software) {
    enter(&c->head, KEEL_POLL, NULL);
    keel_net_advance(c);
  } else {
    submit(c);
    poll_cqs(&c->head, retire);
    if (RARELY(c->meter.lanes)) keel_meter_update(c);
  }
  unlock(&c->head);
  return true;
}

int keel_net_try_progress(struct keel_net *c) {
  try_progress(c);
  return KEEL_OK;
}

// Step 5.

INLINE int reap(struct keel_net *c, struct keel_message *m, int *done, int *sizes) {
  if ((int32_t)(m->seq + 1 - c->tested) > 0) c->tested = m->seq + 1;
  do {
    struct keel_message *next = RARELY(m->r.next) && m->r.kind == KEEL_RECEIVE ? next_of(m) : NULL;
    if (sizes) *sizes++ = (int)m->size;
    give_back(&c->head, &m->r);
    m = next;
  } while (m);
  *done = 1;
  // Submitting at every test would break a sliding window into batches of one.
  return c->tested != c->posted && caught_up(c) ? keel_net_try_submit(c) : KEEL_OK;
}

APART int progress_and_reap(struct keel_net *c, struct keel_message *m, int *done, int *sizes) {
  if (!try_progress(c)) return KEEL_OK;
  // The status is read first, so that a request which finished before the connection failed is not failed with it.
  uint32_t status = LOAD(c->head.status);
  if (!LOAD(m->r.pending)) return reap(c, m, done, sizes);
  return RARELY(status) ? keel_report(&c->head, status) : KEEL_OK;
}

// A flush is local, and so outlives the peer. It is freed with the owner word, since Go looks through all flushes.
APART int test_flush(struct keel_net *c, struct keel_message *m, int *done) {
  if (LOAD(m->r.pending)) keel_net_try_progress(c);
  if (LOAD(m->r.pending)) return KEEL_OK;
  if (RARELY(m->r.failed)) return keel_report(&c->head, m->r.failed);
  if (RARELY(!try_lock(&c->head))) return KEEL_OK;
  STORE(c->flushes, c->flushes - 1);
  give_back(&c->head, &m->r);
  unlock(&c->head);
  *done = 1;
  return KEEL_OK;
}

int keel_test(struct keel_message *m, int *done, int *sizes) {
  *done = 0;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  if (RARELY(!m || m->r.kind == KEEL_FREE)) return KEEL_ARGUMENT;
  struct keel_net *c = (struct keel_net *)m->r.head;
  if (m->r.kind == KEEL_READBACK) return test_flush(c, m, done);
  return LOAD(m->r.pending) ? progress_and_reap(c, m, done, sizes) : reap(c, m, done, sizes);
}
