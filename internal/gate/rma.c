// The one-sided gate.
#include "head.h"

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

static __attribute__((noinline)) int grow(struct keel_head *h) {
  lock(h);
  keelEnter(h, KEEL_GROW);
  unlock(h);
  return h->free ? KEEL_OK : KEEL_SYSTEM;
}

// Returns KEEL_OK if there is a lane for this index and rank, and a request to take.
static inline int admit(struct keel_rma *c, int index, uint32_t rank) {
  struct keel_head *h = &c->head;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  uint32_t status = LOAD(h->status);
  if (RARELY(status)) return keel_fail(h, status);
  if (RARELY((uint32_t)index >= c->indices)) return keel_refuse(h, KEEL_BAD_INDEX, (uint64_t)index, c->indices, 0);
  if (RARELY(rank >= c->ranks || !c->lanes[(uint32_t)index * c->ranks + rank].peer))
    return keel_refuse(h, KEEL_BAD_RANK, rank, c->ranks, 0);
  return RARELY(!h->free) ? grow(h) : KEEL_OK;
}

static inline int check(struct keel_rma *c, enum keel_reason side, struct keel_place p, uint64_t size, uint32_t rank) {
  if (RARELY(!p.window || p.window->team != c->team)) return keel_refuse(&c->head, KEEL_FOREIGN_WINDOW, side, 0, 0);
  uint64_t room = side == KEEL_OUTSIDE_LOCAL ? p.window->size : p.window->remotes[rank].size;
  if (RARELY(!within(p.offset, size, room))) return keel_refuse(&c->head, side, p.offset, size, room);
  if (side == KEEL_OUTSIDE_SIGNAL && RARELY((p.window->remotes[rank].addr + p.offset) % 8))
    return keel_refuse(&c->head, KEEL_MISALIGNED, p.offset, p.window->remotes[rank].addr, rank);
  return KEEL_OK;
}

int keel_rma_post(struct keel_rma *c, int index, uint32_t rank, enum keel_kind kind, const struct keel_transfer *t,
                  uint32_t signal_op, bool hinted, struct keel_op **request) {
  *request = NULL;
  int class = admit(c, index, rank);
  if (!class && t->size) class = check(c, KEEL_OUTSIDE_LOCAL, t->local, t->size, rank);
  if (!class && t->size) class = check(c, KEEL_OUTSIDE_REMOTE, t->remote, t->size, rank);
  if (!class && RARELY(signal_op > KEEL_SIGNAL_ADD)) class = keel_refuse(&c->head, KEEL_BAD_SIGNAL_OP, signal_op, 0, 0);
  if (!class && signal_op) class = check(c, KEEL_OUTSIDE_SIGNAL, t->signal, 8, rank);
  if (RARELY(class)) return class;
  uint32_t lane = (uint32_t)index * c->ranks + rank, status = LOAD(c->lanes[lane].status), in = c->staged_in;
  if (RARELY(status)) return keel_fail(&c->head, status);
  struct keel_op *op = *request = c->staged[in % KEEL_EAGER_OPS] = take(&c->head, kind);
  op->t = *t;
  if (signal_op == KEEL_SIGNAL_INC) op->t.value = 1;
  op->r.signals = signal_op != KEEL_NO_SIGNAL;
  op->r.hinted = hinted;
  op->lane = lane;
  STORE(c->staged_in, ++in);
  if (hinted && t->size <= KEEL_EAGER_BYTES && (c->held_bytes += t->size) <= KEEL_EAGER_BYTES &&
      in - LOAD(c->staged_out) < KEEL_EAGER_OPS)
    return KEEL_OK;
  // A post may not ask for a retry, so it waits for the lock.
  lock(&c->head);
  submit(c);
  unlock(&c->head);
  return KEEL_OK;
}

int keel_rma_flush(struct keel_rma *c, int index, uint32_t rank, struct keel_op **request) {
  *request = NULL;
  int class = admit(c, index, rank);
  if (class) return class;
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

int keel_rma_test(struct keel_op *op, int *done) {
  *done = 0;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  if (RARELY(!op || op->r.kind == KEEL_FREE)) return KEEL_ARGUMENT;
  struct keel_head *h = op->r.head;
  struct keel_rma *c = (struct keel_rma *)h;
  if ((LOAD(op->r.pending) || waiting(c)) && try_lock(h)) {
    submit(c);
    if (op->r.pending && !poll(c)) idle(h);
    unlock(h);
  }
  bool pending = LOAD(op->r.pending);
  uint32_t class = pending ? LOAD(h->status) : op->r.failed;
  if (RARELY(class)) return keel_fail(h, class);
  if (!pending) {
    give_back(h, &op->r);
    *done = 1;
  }
  return KEEL_OK;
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
  *faulted = LOAD(c->faulted) || LOAD(c->head.status);
  return *faulted ? keel_fail(&c->head, KEEL_OK) : KEEL_OK;
}
