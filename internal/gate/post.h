// Posting a one-sided operation. It is inline because passing its dozen arguments on
// costs as much as checking them.
#ifndef KEEL_GATE_POST_H
#define KEEL_GATE_POST_H

#include "head.h"

// KEEL_SIGNAL_ZERO stands for a signal whose operation was given as 0, which is refused.
enum keel_signal_op { KEEL_NO_SIGNAL, KEEL_SIGNAL_INC, KEEL_SIGNAL_ADD, KEEL_SIGNAL_ZERO = 1 << 30 };

__attribute__((cold)) int keel_rma_grow(struct keel_rma *c);
int keel_rma_submit(struct keel_rma *c);

// Returns KEEL_OK if there is a lane for this index and rank.
INLINE int admit_op(struct keel_rma *c, int index, uint32_t rank) {
  struct keel_head *h = &c->head;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  uint32_t status = LOAD(h->status);
  // A post may not ask for a retry. While an error is withheld, it yields a request that stays pending.
  if (RARELY(status) && (status = (uint32_t)keel_fail(h, status))) return (int)status;
  if (RARELY((uint32_t)index >= c->indices)) return failure(keel_refuse(h, KEEL_BAD_INDEX, (uint64_t)index, c->indices, 0));
  if (RARELY(rank >= c->ranks || !c->lanes[(uint32_t)index * c->ranks + rank].peer))
    return failure(keel_refuse(h, KEEL_BAD_RANK, rank, c->ranks, 0));
  return KEEL_OK;
}

INLINE int check_place(struct keel_rma *c, enum keel_reason side, struct keel_place p, uint64_t size, uint32_t rank) {
  if (RARELY(!p.window || p.window->team != c->team)) return failure(keel_refuse(&c->head, KEEL_FOREIGN_WINDOW, side, 0, 0));
  uint64_t room = side == KEEL_OUTSIDE_LOCAL ? p.window->size : p.window->remotes[rank].size;
  if (RARELY(!within(p.offset, size, room))) return failure(keel_refuse(&c->head, side, p.offset, size, room));
  if (side == KEEL_OUTSIDE_SIGNAL && RARELY((p.window->remotes[rank].addr + p.offset) % 8))
    return failure(keel_refuse(&c->head, KEEL_MISALIGNED, p.offset, p.window->remotes[rank].addr, rank));
  return KEEL_OK;
}

// For the thread that drives the context.
INLINE int keel_rma_post(struct keel_rma *c, int index, uint32_t rank, enum keel_kind kind, struct keel_transfer t,
                         uint32_t signal_op, bool hinted, struct keel_op **request) {
  *request = NULL;
  int class = admit_op(c, index, rank);
  if (!class && t.size) class = check_place(c, KEEL_OUTSIDE_LOCAL, t.local, t.size, rank);
  if (!class && t.size) class = check_place(c, KEEL_OUTSIDE_REMOTE, t.remote, t.size, rank);
  if (!class && RARELY(signal_op > KEEL_SIGNAL_ADD)) class = failure(keel_refuse(&c->head, KEEL_BAD_SIGNAL_OP, signal_op, 0, 0));
  if (!class && signal_op) class = check_place(c, KEEL_OUTSIDE_SIGNAL, t.signal, 8, rank);
  if (RARELY(class)) return class;
  uint32_t lane = (uint32_t)index * c->ranks + rank, status = LOAD(c->lanes[lane].status);
  if (RARELY(status) && (class = keel_fail(&c->head, status))) return class;
  if (RARELY(!c->head.free) && (class = keel_rma_grow(c))) return class;
  uint32_t in = c->staged_in;
  struct keel_op *op = *request = c->staged[in % KEEL_EAGER_OPS] = take(&c->head, kind);
  if (signal_op == KEEL_SIGNAL_INC) t.value = 1;
  op->t = t;
  op->r.signals = signal_op != KEEL_NO_SIGNAL;
  op->r.hinted = hinted;
  op->lane = lane;
  STORE(c->staged_in, ++in);
  bool waits = hinted && t.size <= KEEL_EAGER_BYTES && (c->held_bytes += t.size) <= KEEL_EAGER_BYTES &&
               in - LOAD(c->staged_out) < KEEL_EAGER_OPS;
  return waits ? KEEL_OK : keel_rma_submit(c);
}

#endif
