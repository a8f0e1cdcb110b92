// What the two-sided and the one-sided data path share: requests, the owner word, work requests,
// polling, and the one way into Go.
//
// Every struct that C and Go share is declared in these headers and nowhere else. Go reaches the
// fields through the accessors of this package. A field's comment begins with who writes it:
//
//   set-up   Go, before the first call, or with the owner word when it attaches a path
//   caller   the one thread that posts and tests; NCCL never makes two data calls on a comm at once
//   owner    whoever holds the owner word: the caller within a call, or a goroutine
//
// Taking and releasing the owner word publishes all that the owner writes. A word that is also read
// without it is written with STORE and read with LOAD, and its comment says what that publishes.
//
// Functions that return int give a keel_class.
#ifndef KEEL_DATAPATH_HEAD_H
#define KEEL_DATAPATH_HEAD_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(&(word), (value), __ATOMIC_RELEASE)
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define COLD __attribute__((cold))

enum keel_class { KEEL_OK, KEEL_SYSTEM = 2, KEEL_INTERNAL, KEEL_ARGUMENT, KEEL_USAGE, KEEL_REMOTE };

enum keel_kind { KEEL_FREE, KEEL_SEND, KEEL_RECEIVE, KEEL_READBACK, KEEL_PUT, KEEL_GET };

enum {
  KEEL_NICS = 8,
  // Above this size, nothing waits for a batch.
  KEEL_EAGER_BYTES = 64 << 10,
};

// The low bits of a work request's id say what its completion retires.
enum keel_id { KEEL_ID_COUNTER, KEEL_ID_SEND, KEEL_ID_RECEIVE, KEEL_ID_LANE, KEEL_ID_MASK = 3, KEEL_ID_BITS = 2 };

// The start of every request. Its address is NCCL's handle.
struct keel_request {
  // Caller until it is posted, then owner. STORE of 0 publishes the outcome and gives the request back to
  // the caller, so nobody else touches it afterwards.
  uint32_t pending;
  uint8_t kind;               // caller
  uint8_t failed;             // owner: a keel_class
  bool signals, hinted;       // caller: for one-sided operations
  struct keel_head *head;     // caller
  struct keel_request *next;  // whoever has the request: the next in its group, its lane or the free list
};

// The start of a connection or a context.
struct keel_head {
  // The two halves of the owner word. Whoever has raised one and then found the other at 0 is the owner.
  uint32_t caller;    // caller
  uint32_t rival;     // any other thread, by exchange
  uint32_t status;    // Go, with STORE: the class of the error that has ended everything
  uint32_t reported;  // Go, with STORE: 1 once the error has been logged and may be returned
  bool software;      // set-up: the transport is TCP, so submitting and polling enter Go
  bool biased;        // set-up: rivals pay for the caller's fence
  uint32_t ncqs;      // set-up
  struct keel_request *free;  // caller
  uint64_t taken, returned;   // caller, with STORE for reports: requests
  uint64_t bytes;             // owner, with STORE for reports: of finished requests
  struct ibv_cq *cqs[KEEL_NICS];  // set-up
  uint64_t entries;               // anyone, atomically: into Go
  void *anchor;                   // set-up: the part that lies in Go
};

// Whether this is the child of a fork, where Go cannot run.
extern bool keel_forked;

// Entering Go. On verbs, only a fault or an empty pool leads here.

enum keel_event {
  // These need the owner word.
  KEEL_SUBMIT,
  KEEL_POLL,
  KEEL_BAD_COMPLETION,
  KEEL_BAD_SEND,
  KEEL_BAD_RECEIVE,
  KEEL_BAD_POLL,
  KEEL_STALLED_FLUSH,
  // These do not.
  KEEL_REPORT,
  KEEL_REJECT,
  KEEL_GROW,
};

// Why a call, or something that the peer wrote, was refused. Those from KEEL_OVERSIZE on fail the connection.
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
  KEEL_BAD_STRIPES,
};

// What an event has to tell. It lies on the stack of whoever enters.
struct keel_detail {
  struct ibv_wc wc;  // a bad completion, or the id of a request that could not be posted
  uint32_t cq;       // the position of the CQ
  struct ibv_qp *qp;
  int error;
  enum keel_reason reason;
  uint64_t numbers[3];  // for the reason's message
};

int keelEnter(struct keel_head *h, int event, struct keel_detail *detail);

static inline int enter(struct keel_head *h, enum keel_event event, struct keel_detail *detail) {
  __atomic_fetch_add(&h->entries, 1, __ATOMIC_RELAXED);
  return keelEnter(h, event, detail);
}

// Has Go put a refusal into words, and returns its class.
COLD int keel_reject(struct keel_head *h, enum keel_reason reason, uint64_t a, uint64_t b, uint64_t c);

// Has Go log the error of a call, if it has not yet. Returns the class, or KEEL_OK while the error is
// withheld from NCCL, and then the call makes no progress. It must not be given the owner word, since it logs.
COLD int keel_report(struct keel_head *h, uint32_t class);

// Tells the compiler that a class is not KEEL_OK. The caller's other paths then end
// here, and keep no registers across the call.
static inline int failure(int class) {
  if (!class) __builtin_unreachable();
  return class;
}

// The owner word. Each side raises its half and then reads the other's, which needs a full fence between the two
// on both sides. That is a fifth of an empty test, and on verbs rivals are rare. So there the word is biased: the
// caller has no fence, and a rival has the kernel run one on every thread of the process, by membarrier(2).

// Whether the kernel offers that.
extern bool keel_may_bias;

// For rivals.
void keel_lock(struct keel_head *h);
void keel_lock_before_use(struct keel_head *h);
void keel_unlock(struct keel_head *h);

// The rest is for the caller.

static inline void unlock(struct keel_head *h) { STORE(h->caller, 0); }

// Gives way to a rival that is still waiting, which a spinning caller would starve.
static inline bool try_lock(struct keel_head *h) {
  if (RARELY(!h->biased)) {
    __atomic_store_n(&h->caller, 1, __ATOMIC_SEQ_CST);
  } else {
    __atomic_store_n(&h->caller, 1, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
  }
  if (!RARELY(__atomic_load_n(&h->rival, __ATOMIC_SEQ_CST))) return true;
  unlock(h);
  return false;
}

void keel_lock_after_rival(struct keel_head *h);

static inline void lock(struct keel_head *h) {
  if (RARELY(!try_lock(h))) keel_lock_after_rival(h);
}

// Requests. Only the caller takes and returns them, so neither needs the owner word.

static inline void *take(struct keel_head *h, enum keel_kind kind) {
  struct keel_request *r = h->free;
  h->free = r->next;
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

static inline bool within(uint64_t offset, uint64_t size, uint64_t room) { return offset <= room && size <= room - offset; }

// Work requests. A chain is built in an array on the stack. That is in the cache whichever of a thousand
// connections posts, where requests kept with each would save two stores and cost several misses.

struct keel_wr {
  struct ibv_send_wr wr;
  struct ibv_sge buffer;
};

// Sets only what a provider reads for such a request, and links it to the next in its array.
INLINE void set_wr(struct keel_wr *w, enum ibv_wr_opcode opcode, uint64_t id, uint64_t local, uint32_t lkey, uint32_t size) {
  w->wr.wr_id = id;
  w->wr.next = &w[1].wr;
  w->wr.sg_list = &w->buffer;
  // An empty buffer would mean 2 GiB to some NICs.
  w->wr.num_sge = size > 0;
  w->wr.opcode = opcode;
  w->wr.send_flags = 0;
  w->buffer = (struct ibv_sge){.addr = local, .length = size, .lkey = lkey};
}

INLINE void set_remote(struct keel_wr *w, uint64_t remote, uint32_t rkey) {
  w->wr.wr.rdma.remote_addr = remote;
  w->wr.wr.rdma.rkey = rkey;
}

COLD void keel_bad_post(struct keel_head *h, enum keel_event event, struct ibv_qp *qp, uint64_t id, int result);

// Posts the requests from first to last, and reports whether all were taken. It needs the owner word.
INLINE bool post_chain(struct keel_head *h, struct ibv_qp *qp, struct keel_wr *first, struct keel_wr *last) {
  struct ibv_send_wr *refused;
  last->wr.next = NULL;
  int result = ibv_post_send(qp, &first->wr, &refused);
  if (RARELY(result)) keel_bad_post(h, KEEL_BAD_SEND, qp, first->wr.wr_id, result);
  return !result;
}

// Polling.

// A completion that failed or was not expected, or with NULL a CQ that cannot be polled.
COLD void keel_bad_completion(struct keel_head *h, uint32_t cq, const struct ibv_wc *wc);

// Empties every CQ. retire reports whether it has dealt with a completion. It needs the owner word.
INLINE void poll_cqs(struct keel_head *h, bool (*retire)(struct keel_head *, const struct ibv_wc *)) {
  enum { BATCH = 16 };
  struct ibv_wc wcs[BATCH];
  for (uint32_t q = 0; q < h->ncqs; q++) {
    int n;
    do {
      n = ibv_poll_cq(h->cqs[q], BATCH, wcs);
      if (RARELY(n < 0)) keel_bad_completion(h, q, NULL);
      for (int i = 0; i < n; i++)
        if (RARELY(!retire(h, &wcs[i]))) keel_bad_completion(h, q, &wcs[i]);
    } while (n == BATCH);
  }
}

#endif
