// A one-sided operation, from NCCL's call to its end:
//
//  1. keel_rma_post, in rma.h, checks the arguments and turns windows and offsets into addresses and keys.
//  2. The operation joins its lane. It is submitted at once, unless it carries NCCL's hint that more will follow.
//     Then it waits for the next one without, for a test or progress call, or until 64 operations or 64 KiB wait.
//  3. Submitting builds one chain for each lane that is ready: a write or a read for each operation, and behind it a
//     fetch-and-add for its signal. Hinted signals to one address become one. Only a chain's last request is signalled.
//  4. A lane whose send queue is full waits for its own completion. One whose NIC's CQ is full waits in line for that.
//     So no call looks at a lane that it cannot advance.
//  5. A test or a progress call polls. A completion gives the chain's room back, and finishes its operations.
//
// A flush is an operation too. It reads GPU memory back through each NIC that has completed a get into some.
// A completion that has failed goes to Go, which fails the lane. On TCP, Go does steps 3 to 5.
#include "rma.h"

enum {
  MAX_HELD_OPS = 64,
  // The most requests that one step of building adds: a piece of data, and a signal.
  STEP = 2,
  // The id of a chain's last request holds its lane, and so many bits each for its requests and its operations.
  COUNT_BITS = 15,
  MAX_COUNT = (1 << COUNT_BITS) - 1,
};

static inline void append(struct keel_lane_list *list, struct keel_lane *lane) {
  lane->listed = true;
  lane->link = NULL;
  if (list->first) {
    list->last->link = lane;
  } else {
    STORE(list->first, lane);
  }
  list->last = lane;
}

static inline struct keel_lane *pop(struct keel_lane_list *list) {
  struct keel_lane *lane = list->first;
  lane->listed = false;
  STORE(list->first, lane->link);
  return lane;
}

static inline struct keel_op *next_op(const struct keel_op *op) { return (struct keel_op *)op->r.next; }

// Step 3.

// A signal that waits for others to the same address.
struct addition {
  const struct keel_target *to;  // NULL if none waits
  uint64_t value;
  uint64_t behind;  // the bytes that it vouches for
};

// Whether the addition may wait until after the next operation.
static inline bool may_wait(const struct addition *sum, const struct keel_op *op, const struct keel_op *next) {
  if (!next || (op->r.signals && !op->r.hinted) || next->r.kind != KEEL_PUT) return false;
  return (!next->r.signals || next->signal.addr == sum->to->addr) && sum->behind + next->size <= KEEL_EAGER_BYTES;
}

INLINE void add(struct keel_wr *w, uint64_t id, const struct keel_nic *nic, const struct addition *sum) {
  set_wr(w, IBV_WR_ATOMIC_FETCH_AND_ADD, id, nic->sink.addr, nic->sink.key, sizeof(uint64_t));
  w->wr.wr.atomic.remote_addr = sum->to->addr;
  w->wr.wr.atomic.compare_add = sum->value;
  w->wr.wr.atomic.swap = 0;
  w->wr.wr.atomic.rkey = sum->to->key;
}

INLINE void move(struct keel_wr *w, uint64_t id, const struct keel_lane *lane, const struct keel_op *op, uint64_t offset, uint32_t size) {
  bool reads = op->r.kind == KEEL_GET;
  set_wr(w, reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, id, op->local.addr + offset, op->local.key, size);
  set_remote(w, op->remote.addr + offset, op->remote.key);
  if (!reads && size <= lane->max_inline && !op->opaque) w->wr.send_flags = IBV_SEND_INLINE;
}

// Whether the operation has data, and one request takes it all.
static inline bool in_one_piece(const struct keel_lane *lane, const struct keel_op *op) { return op->size - 1 < lane->max_piece; }

// Builds the next piece of data that is more than the port takes at once, and reports whether that was the last.
APART bool move_piece(struct keel_wr *w, uint64_t id, struct keel_lane *lane, const struct keel_op *op) {
  uint64_t left = op->size - lane->sent;
  uint32_t piece = left < lane->max_piece ? (uint32_t)left : lane->max_piece;
  move(w, id, lane, op, lane->sent, piece);
  lane->sent = piece == left ? 0 : lane->sent + piece;
  return piece == left;
}

// Builds the request of an operation with neither data nor signal. Unless it is a flush, it only completes in its turn.
APART void complete_in_turn(struct keel_wr *w, uint64_t id, const struct keel_lane *lane, const struct keel_nic *nic, struct keel_op *op) {
  if (op->r.kind == KEEL_READBACK && nic->read_back.window) {
    set_wr(w, IBV_WR_RDMA_READ, id, nic->sink.addr, nic->sink.key, 1);
    set_remote(w, nic->read_back.addr, nic->read_back.key);
    // Whoever closes that window must wait for this read.
    op->local = nic->read_back;
  } else {
    set_wr(w, IBV_WR_RDMA_WRITE, id, nic->sink.addr, nic->sink.key, 0);
    set_remote(w, lane->far_sink.addr, lane->far_sink.key);
  }
}

static inline uint64_t id_of(const struct keel_op *op) { return (uint64_t)op->lane << 32 | KEEL_ID_LANE; }

// Posts a chain of so many requests, whose completion finishes so many operations.
INLINE void end_chain(struct keel_rma *c, struct keel_lane *lane, struct keel_nic *nic, struct keel_wr *chain, uint32_t used, uint32_t ops) {
  struct keel_wr *last = &chain[used - 1];
  last->wr.wr_id |= (used << COUNT_BITS | ops) << KEEL_ID_BITS;
  last->wr.send_flags |= IBV_SEND_SIGNALED;
  // A chain that is refused has no signalled end to give its room back. The CQ has slack for the part that was taken.
  if (RARELY(!post_chain(&c->head, lane->qp, chain, last))) {
    lane->paused = true;
    return;
  }
  lane->slots -= used;
  nic->budget -= used;
}

// Posts as many of a lane's waiting operations as fit in so many requests.
INLINE void post_lane(struct keel_rma *c, struct keel_lane *lane, struct keel_nic *nic, uint32_t room) {
  struct keel_wr chain[KEEL_CHAIN];
  struct keel_wr *w = chain;
  struct keel_op *op = lane->waiting;
  uint64_t id = id_of(op);
  struct addition sum = {0};
  uint32_t ops = 0;
  while (op && w + STEP <= chain + room && ops < MAX_COUNT) {
    if (in_one_piece(lane, op)) {
      move(w++, id, lane, op, 0, (uint32_t)op->size);
    } else if (RARELY(op->size)) {
      if (!move_piece(w++, id, lane, op)) continue;
    } else if (!op->r.signals) {
      complete_in_turn(w++, id, lane, nic, op);
    }
    if (op->r.signals) {
      sum.to = &op->signal;
      sum.value += op->value;
    }
    if (sum.to) {
      sum.behind += op->size;
      if (!may_wait(&sum, op, next_op(op))) {
        add(w++, id, nic, &sum);
        sum = (struct addition){0};
      }
    }
    ops++;
    op = next_op(op);
  }
  if (RARELY(sum.to)) add(w++, id, nic, &sum);
  lane->waiting = op;
  end_chain(c, lane, nic, chain, (uint32_t)(w - chain), ops);
}

// Step 4.

APART void submit_lane(struct keel_rma *c, struct keel_lane *lane) {
  struct keel_nic *nic = &c->nics[lane->nic];
  while (lane->waiting && !lane->paused && lane->slots >= STEP) {
    if (RARELY(nic->budget < STEP)) {
      append(&nic->starved, lane);
      c->starved |= 1u << lane->nic;
      return;
    }
    uint32_t room = lane->slots < nic->budget ? lane->slots : nic->budget;
    post_lane(c, lane, nic, room < KEEL_CHAIN ? room : KEEL_CHAIN);
  }
}

APART void feed_starved(struct keel_rma *c) {
  for (uint32_t nics = c->starved; nics; nics &= nics - 1) {
    uint32_t position = (uint32_t)__builtin_ctz(nics);
    struct keel_nic *nic = &c->nics[position];
    while (nic->starved.first && nic->budget >= STEP) submit_lane(c, pop(&nic->starved));
    if (!nic->starved.first) c->starved &= ~(1u << position);
  }
}

INLINE void submit(struct keel_rma *c) {
  c->held_ops = 0;
  c->held_bytes = 0;
  if (RARELY(LOAD(c->head.status))) return;
  // They have waited longer than those that are ready.
  if (RARELY(c->starved)) feed_starved(c);
  if (!c->head.software) {
    while (c->ready.first) submit_lane(c, pop(&c->ready));
  } else if (c->ready.first) {
    enter(&c->head, KEEL_SUBMIT, NULL);
  }
}

// Step 2.

INLINE void join_lane(struct keel_lane *lane, struct keel_op *op) {
  if (lane->oldest) {
    lane->newest->r.next = &op->r;
  } else {
    lane->oldest = op;
  }
  lane->newest = op;
  STORE(lane->posted, lane->posted + 1);
}

INLINE void enqueue(struct keel_rma *c, struct keel_lane *lane, struct keel_op *op) {
  if (RARELY(lane->status)) {
    op->r.failed = (uint8_t)lane->status;
    STORE(op->r.pending, 0);
    return;
  }
  join_lane(lane, op);
  if (!lane->waiting) lane->waiting = op;
  if (!lane->listed) append(&c->ready, lane);
}

APART int submit_and_unlock(struct keel_rma *c) {
  submit(c);
  unlock(&c->head);
  return KEEL_OK;
}

// Whether nothing waits ahead of an operation, and nothing stands in the way of posting it whole.
static inline bool may_go_alone(const struct keel_rma *c, const struct keel_lane *lane, const struct keel_op *op) {
  return !c->head.software && !c->ready.first && !c->starved && !LOAD(c->head.status) && !lane->status && !lane->waiting &&
         !lane->paused && lane->slots >= STEP && c->nics[lane->nic].budget >= STEP && in_one_piece(lane, op);
}

// Steps 2 and 3 for such an operation, in half the instructions.
APART int post_alone_and_unlock(struct keel_rma *c, struct keel_lane *lane, struct keel_op *op) {
  struct keel_nic *nic = &c->nics[lane->nic];
  struct keel_wr chain[STEP];
  join_lane(lane, op);
  move(&chain[0], id_of(op), lane, op, 0, (uint32_t)op->size);
  if (op->r.signals) {
    add(&chain[1], id_of(op), nic, &(struct addition){.to = &op->signal, .value = op->value});
    end_chain(c, lane, nic, chain, 2, 1);
  } else {
    end_chain(c, lane, nic, chain, 1, 1);
  }
  unlock(&c->head);
  return KEEL_OK;
}

INLINE int enqueue_and_unlock(struct keel_rma *c, struct keel_lane *lane, struct keel_op *op) {
  bool hinted = op->r.hinted;
  if (!hinted && may_go_alone(c, lane, op)) return post_alone_and_unlock(c, lane, op);
  c->held_ops++;
  c->held_bytes += op->size;
  enqueue(c, lane, op);
  if (!hinted || c->held_ops >= MAX_HELD_OPS || c->held_bytes > KEEL_EAGER_BYTES) return submit_and_unlock(c);
  unlock(&c->head);
  return KEEL_OK;
}

// A post may not ask for a retry, so it waits for the owner word.
APART int wait_and_enqueue(struct keel_rma *c, struct keel_lane *lane, struct keel_op *op) {
  keel_lock_after_rival(&c->head);
  return enqueue_and_unlock(c, lane, op);
}

// Each way out is a jump, so a hinted operation saves no registers.
int keel_rma_enqueue(struct keel_rma *c, struct keel_lane *lane, struct keel_op *op) {
  return RARELY(!try_lock(&c->head)) ? wait_and_enqueue(c, lane, op) : enqueue_and_unlock(c, lane, op);
}

// Flushes.

static inline struct keel_lane *flush_lane(struct keel_rma *c, uint32_t nic) { return &c->lanes[c->indices * c->ranks + nic]; }

// A read of any GPU memory flushes all of a NIC's earlier writes, so the latest place will do.
void keel_rma_note_get(struct keel_rma *c, const struct keel_lane *lane, struct keel_place into) {
  if (!flush_lane(c, lane->nic)->connected) return;
  if (!LOAD(into.window->read_into)) STORE(into.window->read_into, 1);
  lock(&c->head);
  c->nics[lane->nic].read_back = remote_target(into, c->rank, lane->nic);
  c->unflushed |= 1u << lane->nic;
  unlock(&c->head);
}

// A flush visits its NICs one after another.
APART void visit_next_nic(struct keel_rma *c, struct keel_op *op) {
  struct keel_lane *lane = flush_lane(c, (uint32_t)__builtin_ctzll(op->value));
  op->value &= op->value - 1;
  op->lane = (uint32_t)(lane - c->lanes);
  op->local = (struct keel_target){0};
  op->r.next = NULL;
  enqueue(c, lane, op);
}

int keel_rma_flush(struct keel_rma *c, int index, uint32_t rank, struct keel_op **request) {
  *request = NULL;
  struct keel_lane *lane = NULL;
  uint32_t position = 0;
  int result = admit_op(c, index, rank, &lane, &position);
  if (result) return result;
  lock(&c->head);
  if (c->unflushed) {
    struct keel_op *op = take(&c->head, KEEL_READBACK);
    *op = (struct keel_op){.r = op->r, .value = c->unflushed};
    *request = op;
    visit_next_nic(c, op);
  }
  submit(c);
  unlock(&c->head);
  return KEEL_OK;
}

// Step 5.

INLINE void finish(struct keel_rma *c, struct keel_lane *lane, uint32_t ops) {
  uint64_t bytes = 0;
  struct keel_op *op = lane->oldest;
  for (uint32_t i = 0; i < ops; i++) {
    // The caller may reuse a finished request at once, so it is not touched again.
    struct keel_op *next = next_op(op);
    bytes += op->size;
    if (RARELY(op->r.kind == KEEL_READBACK && op->value)) {
      visit_next_nic(c, op);
    } else {
      STORE(op->r.pending, 0);
    }
    op = next;
  }
  lane->oldest = op;
  STORE(lane->bytes, lane->bytes + bytes);
  STORE(lane->finished, lane->finished + ops);
}

void keel_lane_retire(struct keel_rma *c, struct keel_lane *lane, uint32_t ops) { finish(c, lane, ops); }

// A failed lane's requests come back flushed, and only then is their room in the CQ free.
INLINE bool retire(struct keel_head *h, const struct ibv_wc *wc) {
  struct keel_rma *c = (struct keel_rma *)h;
  struct keel_lane *lane = &c->lanes[wc->wr_id >> 32];
  uint32_t used = wc->wr_id >> (KEEL_ID_BITS + COUNT_BITS) & MAX_COUNT;
  if (RARELY(lane->written_off)) return true;
  lane->slots += used;
  c->nics[lane->nic].budget += used;
  if (RARELY(lane->status)) return true;
  if (RARELY(wc->status != IBV_WC_SUCCESS)) return false;
  finish(c, lane, wc->wr_id >> KEEL_ID_BITS & MAX_COUNT);
  if (lane->waiting && !lane->listed) append(&c->ready, lane);
  return true;
}

INLINE void poll(struct keel_rma *c) {
  if (c->head.software) {
    enter(&c->head, KEEL_POLL, NULL);
  } else {
    poll_cqs(&c->head, retire);
  }
}

void keel_rma_poll(struct keel_rma *c) { poll(c); }

// If a goroutine has the owner word, the next call will do.
APART void try_progress(struct keel_rma *c, const struct keel_op *awaited) {
  if (RARELY(!try_lock(&c->head))) return;
  if (c->ready.first || c->starved) submit(c);
  if (!awaited || awaited->r.pending) poll(c);
  unlock(&c->head);
}

INLINE int reap(struct keel_op *op, int *done) {
  if (RARELY(op->r.failed)) return keel_report(op->r.head, op->r.failed);
  give_back(op->r.head, &op->r);
  *done = 1;
  return KEEL_OK;
}

APART int progress_and_reap(struct keel_rma *c, struct keel_op *op, int *done) {
  try_progress(c, op);
  // The status is read first, so that an operation which finished before the context failed is not failed with it.
  uint32_t status = LOAD(c->head.status);
  if (!LOAD(op->r.pending)) return reap(op, done);
  return RARELY(status) ? keel_report(&c->head, status) : KEEL_OK;
}

int keel_rma_test(struct keel_op *op, int *done) {
  *done = 0;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  if (RARELY(!op || op->r.kind == KEEL_FREE)) return KEEL_ARGUMENT;
  struct keel_rma *c = (struct keel_rma *)op->r.head;
  return LOAD(op->r.pending) || LOAD(c->ready.first) ? progress_and_reap(c, op, done) : reap(op, done);
}

int keel_rma_progress(struct keel_rma *c) {
  if (RARELY(keel_forked)) return KEEL_USAGE;
  if (c->head.taken != c->head.returned) try_progress(c, NULL);
  uint32_t status = LOAD(c->head.status);
  return RARELY(status) ? keel_report(&c->head, status) : KEEL_OK;
}

int keel_rma_faulted(struct keel_rma *c, bool *faulted) {
  if (RARELY(keel_forked)) return KEEL_USAGE;
  *faulted = (LOAD(c->faulted) || LOAD(c->head.status)) && keel_report(&c->head, KEEL_REMOTE);
  return KEEL_OK;
}
