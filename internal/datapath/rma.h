// The one-sided data path: a context. head.h explains the comments on the fields, and rma.c lists an operation's steps.
//
// A lane is the queue of one context index to one rank, which keeps its order. On verbs it is one queue pair.
#ifndef KEEL_DATAPATH_RMA_H
#define KEEL_DATAPATH_RMA_H

#include "head.h"

// KEEL_SIGNAL_ZERO stands for a signal whose operation was given as 0, which is refused.
enum keel_signal_op { KEEL_NO_SIGNAL, KEEL_SIGNAL_INC, KEEL_SIGNAL_ADD, KEEL_SIGNAL_ZERO = 1 << 30 };

// The most work requests that one post of a lane takes.
enum { KEEL_CHAIN = 128 };

// One rank's part of a window. Set-up's.
struct keel_remote {
  uint64_t addr, size;
  uint32_t rkeys[KEEL_NICS];  // by member NIC; TCP has its own key in the first
};

// Memory that a group has registered. Its address is NCCL's mhandle. Set-up's, but for read_into.
struct keel_window {
  uint64_t addr, size;
  uint64_t team;  // tells the windows and contexts of one group from those of another
  struct keel_remote *remotes;  // by rank
  uint32_t id;                  // never 0, and not reused when the memory of this struct is
  uint32_t read_into;           // any caller, with STORE: 1 once a get into it may need a flush
  bool gpu;
  bool opaque;  // the CPU may not be allowed to read it, so it is never sent inline
  uint32_t lkeys[KEEL_NICS];
};

struct keel_place {
  struct keel_window *window;
  uint64_t offset;
};

// The arguments of a put or a get. Its local and remote places count only if it has a size.
struct keel_transfer {
  struct keel_place local, remote, signal;
  uint64_t size, value;
};

// A place as a NIC takes it. It does not point to its window, which may be closed while the operation is under way.
struct keel_target {
  uint64_t addr;
  uint32_t key;
  uint32_t window;  // its id, or 0 if the operation has no such place
};

// The caller writes it, and it belongs to the owner once it is in its lane.
struct keel_op {
  struct keel_request r;
  struct keel_target local, remote, signal;
  uint64_t size;
  uint64_t value;  // what a signal adds; for a flush, a bit for each NIC that it has yet to visit
  uint32_t lane;
  bool gpu, opaque;        // of the local window
  struct keel_op *behind;  // owner: on TCP, the next on the stream that several lanes share
};

struct keel_lane {
  // Owner: the first unfinished operation, the first that is not wholly submitted, and the last.
  struct keel_op *oldest, *waiting, *newest;
  struct keel_lane *link;  // owner: the next in the list that it is on
  uint64_t sent;           // owner: bytes of the first waiting operation that have been submitted
  uint32_t slots;          // owner: the room in the send queue
  uint32_t status;         // Go as owner, with STORE for posts: the class of the error that has ended the lane
  bool listed;             // owner: it is on the ready list, or on its NIC's starved list
  bool paused;             // owner: it is about to fail, and submits nothing
  bool written_off;        // Go as owner: its requests will never complete, and their room has been given back
  bool connected;          // set-up
  uint8_t nic, far_nic;    // set-up: the member NICs at the two ends
  // Set-up.
  struct ibv_qp *qp;
  uint32_t max_piece, max_inline;
  struct keel_target far_sink;
  // Owner, with STORE for reports, which take no owner word.
  uint64_t posted, finished, bytes;
} __attribute__((aligned(64)));

struct keel_lane_list {
  struct keel_lane *first, *last;
};

// A context's share of one NIC.
struct keel_nic {
  uint32_t budget;                // owner: the room in its CQ, which must hold a completion for every request if all fail
  struct keel_lane_list starved;  // owner: the lanes that wait for that room
  struct keel_target sink;        // set-up: takes what is read only to be discarded
  struct keel_target read_back;   // owner: GPU memory that a flush may read, as a remote place
};

// Its address is NCCL's context. There is a lane for each index and rank, and then one for each NIC's flushes.
struct keel_rma {
  struct keel_head head;
  // Set-up.
  struct keel_lane *lanes;
  uint64_t team;
  uint32_t indices, ranks, rank;
  struct keel_lane_list ready;  // owner: lanes with something to submit. STORE of first tells a test to take the owner word
  uint32_t starved;             // owner: a bit for each NIC with starved lanes
  uint32_t unflushed;           // owner: a bit for each NIC that has read into GPU memory
  uint32_t held_ops;            // owner: hinted operations since the last submit
  uint64_t held_bytes;          // owner: theirs
  uint32_t faulted;             // Go as owner, with STORE: a lane has failed
  struct keel_nic nics[KEEL_NICS];
};

// For the caller, beside keel_rma_post below.
int keel_rma_flush(struct keel_rma *c, int index, uint32_t rank, struct keel_op **request);
int keel_rma_test(struct keel_op *op, int *done);
int keel_rma_progress(struct keel_rma *c);
// For any thread.
int keel_rma_faulted(struct keel_rma *c, bool *faulted);
// For the owner.
void keel_rma_poll(struct keel_rma *c);
void keel_lane_retire(struct keel_rma *c, struct keel_lane *lane, uint32_t ops);

// Step 1 of rma.c. It is inline because passing its dozen arguments on costs as much as checking them.

int keel_rma_enqueue(struct keel_rma *c, struct keel_lane *lane, struct keel_op *op);
void keel_rma_note_get(struct keel_rma *c, const struct keel_lane *lane, struct keel_place into);

// Returns KEEL_OK if this index and rank have a lane, at the given position, and there is a request to take.
INLINE int admit_op(struct keel_rma *c, int index, uint32_t rank, struct keel_lane **lane, uint32_t *position) {
  struct keel_head *h = &c->head;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  // A post may not ask for a retry. While an error is withheld, it yields a request that stays pending.
  uint32_t status = LOAD(h->status);
  int result = RARELY(status) ? keel_report(h, status) : KEEL_OK;
  if (RARELY(result)) return result;
  if (RARELY((uint32_t)index >= c->indices)) return failure(keel_reject(h, KEEL_BAD_INDEX, (uint64_t)index, c->indices, 0));
  if (RARELY(rank >= c->ranks)) return failure(keel_reject(h, KEEL_BAD_RANK, rank, c->ranks, 0));
  *position = (uint32_t)index * c->ranks + rank;
  *lane = &c->lanes[*position];
  if (RARELY(!(*lane)->connected)) return failure(keel_reject(h, KEEL_BAD_RANK, rank, c->ranks, 0));
  return RARELY(!h->free) ? enter(h, KEEL_GROW, NULL) : KEEL_OK;
}

INLINE int check_place(struct keel_rma *c, enum keel_reason side, struct keel_place p, uint64_t size, uint32_t rank) {
  if (RARELY(!p.window || p.window->team != c->team)) return failure(keel_reject(&c->head, KEEL_FOREIGN_WINDOW, side, 0, 0));
  uint64_t room = side == KEEL_OUTSIDE_LOCAL ? p.window->size : p.window->remotes[rank].size;
  if (RARELY(!within(p.offset, size, room))) return failure(keel_reject(&c->head, side, p.offset, size, room));
  if (side == KEEL_OUTSIDE_SIGNAL && RARELY((p.window->remotes[rank].addr + p.offset) % sizeof(uint64_t)))
    return failure(keel_reject(&c->head, KEEL_MISALIGNED, p.offset, p.window->remotes[rank].addr, rank));
  return KEEL_OK;
}

INLINE struct keel_target remote_target(struct keel_place p, uint32_t rank, uint32_t nic) {
  const struct keel_remote *part = &p.window->remotes[rank];
  return (struct keel_target){part->addr + p.offset, part->rkeys[nic], p.window->id};
}

INLINE int keel_rma_post(struct keel_rma *c, int index, uint32_t rank, enum keel_kind kind, struct keel_transfer t,
                         uint32_t signal_op, bool hinted, struct keel_op **request) {
  *request = NULL;
  struct keel_lane *lane = NULL;
  uint32_t position = 0;
  int result = admit_op(c, index, rank, &lane, &position);
  if (!result && t.size) result = check_place(c, KEEL_OUTSIDE_LOCAL, t.local, t.size, rank);
  if (!result && t.size) result = check_place(c, KEEL_OUTSIDE_REMOTE, t.remote, t.size, rank);
  if (!result && RARELY(signal_op > KEEL_SIGNAL_ADD)) result = failure(keel_reject(&c->head, KEEL_BAD_SIGNAL_OP, signal_op, 0, 0));
  if (!result && signal_op) result = check_place(c, KEEL_OUTSIDE_SIGNAL, t.signal, sizeof(uint64_t), rank);
  if (RARELY(result)) return result;
  uint32_t status = LOAD(lane->status);
  result = RARELY(status) ? keel_report(&c->head, status) : KEEL_OK;
  if (RARELY(result)) return result;

  struct keel_op *op = (struct keel_op *)take(&c->head, kind);
  *request = op;
  op->r.signals = signal_op != KEEL_NO_SIGNAL;
  op->r.hinted = hinted;
  op->lane = position;
  op->size = t.size;
  op->value = signal_op == KEEL_SIGNAL_INC ? 1 : t.value;
  op->signal = signal_op ? remote_target(t.signal, rank, lane->far_nic) : (struct keel_target){0};
  if (t.size) {
    const struct keel_window *local = t.local.window;
    op->local = (struct keel_target){local->addr + t.local.offset, local->lkeys[lane->nic], local->id};
    op->remote = remote_target(t.remote, rank, lane->far_nic);
    op->gpu = local->gpu;
    op->opaque = local->opaque;
    if (kind == KEEL_GET && local->gpu) keel_rma_note_get(c, lane, t.local);
  } else {
    op->local = op->remote = (struct keel_target){0};
    op->gpu = false;
  }
  return keel_rma_enqueue(c, lane, op);
}

#endif
