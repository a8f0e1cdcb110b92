// The gate: the part of the data path that needs no decision, and so no entry into Go.
//
// Every struct here has a twin in Go, which documents its fields. Functions that
// return int give a keel_class.
#ifndef KEEL_GATE_H
#define KEEL_GATE_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

enum keel_class { KEEL_OK, KEEL_SYSTEM = 2, KEEL_INTERNAL, KEEL_ARGUMENT, KEEL_USAGE, KEEL_REMOTE };

enum keel_event {
  KEEL_SUBMIT,
  KEEL_POLL,
  KEEL_FLUSH,
  KEEL_BAD_COMPLETION,
  KEEL_BAD_POST,
  KEEL_BAD_POLL,
  KEEL_REPORT,
  KEEL_REJECT,
  KEEL_GROW,
  KEEL_WARM,
};

// Why a call was refused. Those from KEEL_OVERSIZE on also fail the connection.
enum keel_reason {
  KEEL_WRONG_END,
  KEEL_BAD_COUNT,
  KEEL_FOREIGN_REGION,
  KEEL_OUTSIDE_REGION,
  KEEL_TOO_LARGE,
  KEEL_TOO_MANY_FLUSHES,
  KEEL_BAD_INDEX,
  KEEL_BAD_RANK,
  KEEL_FOREIGN_WINDOW,
  KEEL_OUTSIDE_LOCAL,
  KEEL_OUTSIDE_REMOTE,
  KEEL_OUTSIDE_SIGNAL,
  KEEL_MISALIGNED,
  KEEL_BAD_SIGNAL_OP,
  KEEL_OVERSIZE,
  KEEL_FALSE_SIZE,
};

// The low bits of a work request's id say what its completion lowers.
enum keel_id { KEEL_ID_COUNTER, KEEL_ID_SEND, KEEL_ID_RECEIVE, KEEL_ID_LANE, KEEL_ID_MASK = 3 };

enum keel_kind { KEEL_FREE, KEEL_SEND, KEEL_RECEIVE, KEEL_READBACK, KEEL_PUT, KEEL_GET };

enum {
  KEEL_NICS = 8,
  KEEL_BELLS = 64,
  KEEL_GROUP = 8,
  KEEL_WINDOW = 32,
  KEEL_CREDITS = KEEL_WINDOW * KEEL_GROUP,
  KEEL_EAGER_BYTES = 64 << 10,
  KEEL_EAGER_OPS = 64,
};

struct keel_request {
  uint32_t pending;
  uint8_t kind, failed, signals, hinted;
  struct keel_head *head;
  struct keel_request *next;
};

struct keel_bell {
  struct ibv_qp *qp;
  struct ibv_send_wr *first;
};

struct keel_head {
  uint32_t owner, wanted, status, reported;
  uint32_t warm, dice, software, again;
  uint32_t ncqs, nbells;
  struct keel_request *free;
  uint64_t taken, returned, bytes;
  void *anchor;
  struct ibv_cq *cqs[KEEL_NICS];
  uint64_t detail[4];
  struct ibv_wc wc;
  struct keel_bell bells[KEEL_BELLS];
};

// Two-sided.

struct keel_region {
  uint64_t addr, size;
  struct keel_net *net;
  uint32_t gpu, needs_flush;
  uint32_t lkeys[KEEL_NICS], rkeys[KEEL_NICS];
};

struct keel_message {
  struct keel_request r;
  uint64_t addr;
  struct keel_region *region;
  uint32_t size, seq;
  int32_t tag;
  uint32_t unused[3];
};

struct keel_credit {
  uint64_t addr;
  uint32_t size;
  int32_t tag;
  uint32_t rkeys[KEEL_NICS];
  uint8_t width, first_lane, lanes, unused;
  uint32_t position;
  uint64_t stamp;
};

struct keel_group {
  uint64_t lanes;
  struct keel_message *first;
  uint32_t position, width;
};

struct keel_net {
  struct keel_head head;
  struct keel_credit *credits;
  uint32_t *sizes;
  uint32_t kind, paused, max_width, max_size;
  uint32_t posted, submitted, done, tested;
  uint32_t position, done_position, filled, flushes;
  struct keel_message *flush, *filling[KEEL_GROUP];
  struct keel_group groups[KEEL_WINDOW];
  bool truncates;
};

// One-sided.

struct keel_remote {
  uint64_t addr, size;
  uint32_t rkeys[KEEL_NICS];
};

struct keel_window {
  uint64_t addr, size;
  uint32_t gpu, opaque;
  uint64_t team;
  uint32_t lkeys[KEEL_NICS];
  struct keel_remote *remotes;
};

struct keel_place {
  struct keel_window *window;
  uint64_t offset;
};

struct keel_transfer {
  struct keel_place local, remote, signal;
  uint64_t size, value;
};

struct keel_op {
  struct keel_request r;
  struct keel_transfer t;
  uint64_t lane;
  struct keel_op *behind;
};

struct keel_lane {
  struct keel_op *oldest, *waiting, *newest;
  struct keel_lane *link;
  uint32_t listed, status, slots, nic;
  uint32_t peer, index, unused[2];
};

struct keel_rma {
  struct keel_head head;
  struct keel_lane *lanes, *listed;
  uint64_t team;
  uint32_t indices, ranks, unflushed, faulted;
  uint32_t budgets[KEEL_NICS];
  uint32_t staged_in, staged_out;
  uint64_t held_bytes;
  struct keel_op *staged[KEEL_EAGER_OPS];
};

// Whether this is the child of a fork, where Go cannot run.
extern bool keel_forked;

// For goroutines. The calls below them need the lock.
void keel_lock(struct keel_head *h);
void keel_unlock(struct keel_head *h);
void keel_net_poll(struct keel_net *c);
void keel_net_advance(struct keel_net *c);
void keel_net_submit(struct keel_net *c);
void keel_net_flush(struct keel_net *c, struct keel_message *m);
void keel_rma_poll(struct keel_rma *c);
void keel_lane_retire(struct keel_rma *c, struct keel_lane *lane, uint32_t ops);

// For the thread that drives a connection or context.
int keel_isend(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region,
               struct keel_message **request);
// The same, but on verbs a send that is larger than its receive is cut to fit.
int keel_isend_truncating(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region,
                          struct keel_message **request);
int keel_irecv(struct keel_net *c, int n, void **data, const size_t *sizes, const int *tags,
               struct keel_region **regions, struct keel_message **request);
int keel_iflush(struct keel_net *c, int n, void **data, const int *sizes, struct keel_region **regions,
                struct keel_message **request);
int keel_test(struct keel_message *m, int *done, int *sizes);
int keel_rma_flush(struct keel_rma *c, int index, uint32_t rank, struct keel_op **request);
int keel_rma_test(struct keel_op *op, int *done);
int keel_rma_progress(struct keel_rma *c);
int keel_rma_faulted(struct keel_rma *c, bool *faulted);

#endif
