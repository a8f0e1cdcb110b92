// The one-sided gate.
#include "post.h"

static inline void list(struct keel_rma *c, struct keel_lane *lane) {
  if (lane->listed) return;
  lane->listed = 1;
  lane->link = c->listed;
  STORE(c->listed, lane);
}

static inline void enqueue(struct keel_rma *c, struct keel_lane *lane, struct keel_op *op) {
  if (RARELY(op->r.failed = (uint8_t)lane->status)) {
    STORE(op->r.pending, 0);
    return;
  }
  op->r.next = NULL;
  if (lane->oldest)
    lane->newest->r.next = &op->r;
  else
    lane->oldest = op;
  lane->newest = op;
  if (!lane->waiting) lane->waiting = op;
  list(c, lane);
}

// A flush visits the loopback lane of each NIC in its value, one after another.
static void read_back(struct keel_rma *c, struct keel_op *op) {
  op->lane = c->indices * c->ranks + (uint32_t)__builtin_ctzll(op->t.value);
  op->t.value &= op->t.value - 1;
  enqueue(c, &c->lanes[op->lane], op);
}

void keel_lane_retire(struct keel_rma *c, struct keel_lane *lane, uint32_t ops) {
  uint64_t bytes = 0;
  for (; ops; ops--) {
    struct keel_op *op = lane->oldest;
    lane->oldest = (struct keel_op *)op->r.next;
    bytes += op->t.size;
    if (RARELY(op->r.kind == KEEL_READBACK && op->t.value))
      read_back(c, op);
    else
      STORE(op->r.pending, 0);
  }
  STORE(c->head.bytes, c->head.bytes + bytes);
}

// The id is made by LaneID.
static inline bool retire(struct keel_head *h, const struct ibv_wc *wc) {
  struct keel_rma *c = (struct keel_rma *)h;
  struct keel_lane *lane = &c->lanes[wc->wr_id >> 32];
  uint32_t slots = wc->wr_id >> 17 & 0x7fff;
  if (RARELY(lane->status)) return true;
  lane->slots += slots;
  c->budgets[lane->nic] += slots;
  keel_lane_retire(c, lane, wc->wr_id >> 2 & 0x7fff);
  if (lane->waiting) list(c, lane);
  return true;
}

// A post takes no lock, which would cost as much as all the rest of it. It stages its
// operation in a ring, from where whoever next holds the lock moves it to its lane.
static inline void unstage(struct keel_rma *c) {
  uint32_t out = c->staged_out;
  for (uint32_t in = LOAD(c->staged_in); out != in; out++) {
    struct keel_op *op = c->staged[out % KEEL_EAGER_OPS];
    enqueue(c, &c->lanes[op->lane], op);
  }
  STORE(c->staged_out, out);
}

static inline void submit(struct keel_rma *c) {
  unstage(c);
  c->held_bytes = 0;
  if (c->listed && !LOAD(c->head.status)) keel_ring(&c->head, KEEL_SUBMIT);
}

static inline bool poll(struct keel_rma *c) {
  if (!c->head.software) return poll_cqs(&c->head, retire);
  keelEnter(&c->head, KEEL_POLL);
  return true;
}

void keel_rma_poll(struct keel_rma *c) {
  unstage(c);
  poll(c);
}

int keel_rma_grow(struct keel_rma *c) {
  lock(&c->head);
  keelEnter(&c->head, KEEL_GROW);
  unlock(&c->head);
  return c->head.free ? KEEL_OK : KEEL_SYSTEM;
}

// A post may not ask for a retry, so it waits for the lock.
int keel_rma_submit(struct keel_rma *c) {
  lock(&c->head);
  submit(c);
  unlock(&c->head);
  return KEEL_OK;
}

int keel_rma_flush(struct keel_rma *c, int index, uint32_t rank, struct keel_op **request) {
  *request = NULL;
  int class = admit_op(c, index, rank);
  if (class || (!c->head.free && (class = keel_rma_grow(c)))) return class;
  lock(&c->head);
  submit(c);
  if (c->unflushed) {
    *request = take(&c->head, KEEL_READBACK);
    (*request)->t = (struct keel_transfer){.value = c->unflushed};
    read_back(c, *request);
    submit(c);
  }
  unlock(&c->head);
  return KEEL_OK;
}

static inline bool waiting(const struct keel_rma *c) { return c->staged_in != LOAD(c->staged_out) || LOAD(c->listed); }

INLINE int reap(struct keel_op *op, int *done) {
  if (RARELY(op->r.failed)) return keel_fail(op->r.head, op->r.failed);
  give_back(op->r.head, &op->r);
  *done = 1;
  return KEEL_OK;
}

APART int advance_and_reap(struct keel_rma *c, struct keel_op *op, int *done) {
  struct keel_head *h = &c->head;
  if (try_lock(h)) {
    submit(c);
    if (op->r.pending && !poll(c)) idle(h);
    unlock(h);
  }
  if (!LOAD(op->r.pending)) return reap(op, done);
  uint32_t status = LOAD(h->status);
  return RARELY(status) ? keel_fail(h, status) : KEEL_OK;
}

int keel_rma_test(struct keel_op *op, int *done) {
  *done = 0;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  if (RARELY(!op || op->r.kind == KEEL_FREE)) return KEEL_ARGUMENT;
  struct keel_rma *c = (struct keel_rma *)op->r.head;
  return LOAD(op->r.pending) || waiting(c) ? advance_and_reap(c, op, done) : reap(op, done);
}

int keel_rma_progress(struct keel_rma *c) {
  struct keel_head *h = &c->head;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  if (h->taken == h->returned) {
    idle(h);
  } else if (try_lock(h)) {
    submit(c);
    if (!poll(c)) idle(h);
    unlock(h);
  }
  uint32_t status = LOAD(h->status);
  return RARELY(status) ? keel_fail(h, status) : KEEL_OK;
}

int keel_rma_faulted(struct keel_rma *c, bool *faulted) {
  if (RARELY(keel_forked)) return KEEL_USAGE;
  *faulted = (LOAD(c->faulted) || LOAD(c->head.status)) && keel_fail(&c->head, KEEL_REMOTE);
  return KEEL_OK;
}
