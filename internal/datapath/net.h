// The two-sided data path: one end of a connection. head.h explains the comments on the fields.
//
// The receiver offers each buffer by writing a credit into the sender's ring (receive.c). The sender writes
// the data where the credit says (send.c). Both then poll for the completions (complete.c).
//
// A receive group, here just "group", is one receive, of up to 8 buffers, or the sends that fill it.
// Groups are numbered, and pass three
// counters in turn: posted by the caller, submitted to the NIC, and done. A lane is one of the connection's queue pairs.
#ifndef KEEL_DATAPATH_NET_H
#define KEEL_DATAPATH_NET_H

#include "head.h"

enum {
  KEEL_BUFFERS = 8,                                // buffers in a receive
  KEEL_RECV_GROUPS = 32,                           // groups that may be unfinished
  KEEL_CREDITS = KEEL_RECV_GROUPS * KEEL_BUFFERS,  // the ring's length
  KEEL_LANES = 64,
  // One write of credits in so many asks for a completion, and at most so many of those are outstanding.
  KEEL_SIGNAL_EVERY = 32,
  KEEL_MAX_SIGNALLED = 3,
  // A smaller send tells more of a link's latency than of its rate, and is not timed.
  KEEL_TIMED_BYTES = 16 << 10,
  // The most groups that are timed until Go takes the result, which bounds what timing costs.
  KEEL_TIMED_GROUPS = 256,
  // The whole of a message, as a fraction.
  KEEL_WHOLE = 1 << 16,
};

// A registration with one connection. Its address is NCCL's mhandle. All of it is set-up's.
struct keel_region {
  uint64_t addr, size;
  struct keel_net *net;
  bool gpu;
  bool opaque;  // the CPU may not be allowed to read it, so it is never sent inline
  bool needs_flush;
  // By the position of the pair of NICs in the connection's path.
  uint32_t lkeys[KEEL_NICS];
  uint32_t rkeys[KEEL_NICS];
};

// One buffer of a send, a receive or a flush.
struct keel_message {
  struct keel_request r;
  uint64_t addr;               // caller
  struct keel_region *region;  // caller: NULL if the size is 0, and perhaps on TCP
  uint32_t size;               // caller; the owner replaces a receive's room with what has arrived
  uint32_t seq;                // caller: the group's number
  int32_t tag;                 // caller
} __attribute__((aligned(64)));

// A receiver's offer of one buffer. The receiver's NIC writes it into the sender's ring, in any order
// of its bytes. Nothing publishes it but its stamp.
struct keel_credit {
  uint64_t addr;
  uint32_t size;
  int32_t tag;
  uint32_t rkeys[KEEL_NICS];
  // The group has so many buffers, and is to be striped over so many lanes from the first on.
  uint8_t width, first_lane, stripes, zero;
  uint32_t position;  // counts the buffers before this one, which tells one lap of the ring from the next
  uint64_t stamp;
};

// The memory that the two ends' NICs use for the protocol itself. Each array is filled in at one end,
// and written to the same place at the other.
struct keel_rings {
  struct keel_credit credits[KEEL_CREDITS];
  // What was sent into each buffer. The completion of a receive publishes it. A group's sizes lie side by
  // side, even where its credits wrap.
  uint32_t sizes[KEEL_CREDITS + KEEL_BUFFERS];
};

struct keel_recv_group {
  uint64_t lanes;               // owner: a bit for each that is yet to complete; a submitted group is finished at 0
  struct keel_message *first;   // caller
  uint32_t position;            // caller: of its first buffer
  uint32_t largest;             // caller: the size of its largest buffer
  uint8_t width;                // caller
  uint8_t first_lane, stripes;  // owner: the sender's checked copy of what the credit says
};

// All of it is set-up's, but for the count of receives.
struct keel_net_lane {
  struct ibv_qp *qp;
  uint64_t peer_rings;
  uint32_t lkey, rkey;      // of the rings at the two ends
  uint32_t pair;            // the position of its keys in regions and credits
  uint32_t max_inline;
  uint32_t adaptive_above;  // a larger write may be routed packet by packet
  uint32_t receives;        // owner: those that are posted and not yet spoken for
};

// A queue pair that is looped to itself, through which one NIC reads back what it has written. Set-up's.
struct keel_loopback {
  struct ibv_qp *qp;  // NULL if the pair has none
  uint64_t sink;
  uint32_t lkey;
};

// How long each pair of NICs has had large sends outstanding: see meter.c.
struct keel_meter {
  uint64_t lanes;    // owner: those that have been busy since the last reading; 0 while nothing is timed
  uint64_t read_ns;  // owner: when that was
  // Owner, with STORE for Go, which reads them without the owner word. They are never reset, and wrap.
  uint64_t busy_ns[KEEL_NICS];
  uint32_t groups;  // how many have been timed
  uint32_t taken;   // Go, with STORE: how many of those its last sample covered
};

// Work requests that are outstanding, outside any group. The owner raises a counter when it posts one
// whose id is the counter's address, and the completion lowers it.
enum keel_counter { KEEL_CREDIT_WRITES, KEEL_PROBES, KEEL_MARKERS, KEEL_PIECES, KEEL_COUNTERS };

// Its address is NCCL's comm.
struct keel_net {
  struct keel_head head;
  struct keel_rings *rings;  // set-up: NULL on TCP
  uint8_t kind;              // set-up: KEEL_SEND or KEEL_RECEIVE
  bool truncates;            // set-up, then caller: on verbs, a send that is larger than its receive is cut to fit
  bool paused;               // owner: nothing is submitted, while Go replaces the path
  bool flushless;            // owner: the path takes no more flushes
  uint32_t max_width, max_size;  // set-up

  // These count groups, and wrap.
  uint32_t posted;     // caller: STORE publishes the group and its messages, which then belong to the owner
  uint32_t submitted;  // owner, with STORE: the caller compares it with tested
  uint32_t done;       // owner: STORE frees the group's place for the caller
  uint32_t tested;     // caller: up to the newest that it has seen finish

  // These count buffers.
  uint32_t position;       // caller: those posted
  uint32_t done_position;  // owner: those done

  uint32_t flushes;  // caller, with STORE: those that it has not yet seen finish
  // Caller: a bit for each send that waits for the rest of its group. STORE publishes its place in filling.
  uint32_t filled;
  uint32_t filling_width;  // caller: of that group

  uint32_t nlanes;         // set-up
  uint32_t stripes;        // set-up: how many lanes the receiver gives each group
  uint32_t max_piece;      // set-up: the most that the path's ports take in one write
  uint32_t large;          // set-up: a larger send is timed, or goes in pieces
  uint32_t pieces_sent;    // owner: of each share of the first group that is not submitted
  uint32_t turn;           // owner: the first of those for the next group
  uint32_t credit_writes;  // owner: since the path was attached
  uint32_t counters[KEEL_COUNTERS];  // owner, with STORE for Go's waits

  struct keel_meter meter;
  // Owner: unless the shares are even, where that of each pair of NICs begins, as a fraction.
  bool uneven;
  uint32_t share_starts[KEEL_NICS];

  struct keel_message *filling[KEEL_BUFFERS];  // caller
  struct keel_recv_group groups[KEEL_RECV_GROUPS];
  struct keel_net_lane lanes[KEEL_LANES];
  struct keel_loopback loopbacks[KEEL_NICS];
  uint32_t lane_probes[KEEL_LANES];  // owner: counters too, of the probes that ask whether each lane still carries
  // Those of the groups, max_width for each, and as many flushes as groups. TCP has none of the rest in memory.
  struct keel_message messages[KEEL_CREDITS + KEEL_RECV_GROUPS];
};

// For the caller.
int keel_isend(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region, struct keel_message **request);
// The same, for the tables of an NCCL that relies on truncation.
int keel_isend_truncating(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region,
                          struct keel_message **request);
int keel_irecv(struct keel_net *c, int n, void **data, const size_t *sizes, const int *tags, struct keel_region **regions,
               struct keel_message **request);
int keel_iflush(struct keel_net *c, int n, void **data, const int *sizes, struct keel_region **regions,
                struct keel_message **request);
int keel_test(struct keel_message *m, int *done, int *sizes);

// For the owner.
void keel_net_submit(struct keel_net *c);
void keel_net_poll(struct keel_net *c);
void keel_net_advance(struct keel_net *c);
void keel_post_sends(struct keel_net *c);
void keel_post_credits(struct keel_net *c);
uint32_t keel_make_credits(struct keel_net *c);
void keel_post_flush(struct keel_net *c, struct keel_message *m);
void keel_meter_start(struct keel_net *c, const struct keel_recv_group *g);
void keel_meter_update(struct keel_net *c);

// For the caller, if the owner word is free. Both return KEEL_OK, so that a call can end by jumping to them.
int keel_net_try_submit(struct keel_net *c);
int keel_net_try_progress(struct keel_net *c);

// What sending and receiving have in common.

static inline struct keel_recv_group *group_at(struct keel_net *c, uint32_t seq) { return &c->groups[seq % KEEL_RECV_GROUPS]; }

static inline struct keel_credit *credit_at(const struct keel_net *c, uint32_t position) {
  return &c->rings->credits[position % KEEL_CREDITS];
}

static inline struct keel_message *next_of(const struct keel_message *m) { return (struct keel_message *)m->r.next; }

typedef uint64_t __attribute__((may_alias)) keel_word;
enum { KEEL_STAMPED_WORDS = 7 };

static inline uint64_t fold(uint64_t a, uint64_t b) {
  unsigned __int128 product = (unsigned __int128)a * b;
  return (uint64_t)product ^ (uint64_t)(product >> 64);
}

// A torn credit mixes the new one with that of the lap before, and the two often differ in few bits. In a
// stamp of rotations and XORs such differences can cancel, so this one multiplies the words in pairs. The salts keep
// a word of zeros from wiping out its partner. They are the fractions of the square roots of the first eight
// primes, and are part of the wire version.
static inline uint64_t keel_stamp(const keel_word *words) {
  return fold(LOAD(words[0]) ^ 0x6a09e667f3bcc908, LOAD(words[1]) ^ 0xbb67ae8584caa73b) +
         fold(LOAD(words[2]) ^ 0x3c6ef372fe94f82b, LOAD(words[3]) ^ 0xa54ff53a5f1d36f1) +
         fold(LOAD(words[4]) ^ 0x510e527fade682d1, LOAD(words[5]) ^ 0x9b05688c2b3e6c1f) +
         fold(LOAD(words[6]) ^ 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179);
}

// Reports whether a post may go on. If not, result is what it returns; with KEEL_OK, NCCL is to retry.
static inline bool admit(struct keel_net *c, enum keel_kind kind, int *result) {
  uint32_t status = LOAD(c->head.status);
  if (RARELY(keel_forked)) {
    *result = KEEL_USAGE;
  } else if (RARELY(status)) {
    *result = keel_report(&c->head, status);
  } else if (RARELY(c->kind != kind)) {
    *result = keel_reject(&c->head, KEEL_WRONG_END, 0, 0, 0);
  } else {
    return true;
  }
  return false;
}

static inline int check_region(struct keel_net *c, const struct keel_region *region, uint64_t addr, uint64_t size) {
  if (size == 0 || (!region && c->head.software)) return KEEL_OK;
  if (RARELY(!region || region->net != c)) return failure(keel_reject(&c->head, KEEL_FOREIGN_REGION, addr, size, 0));
  if (RARELY(!within(addr - region->addr, size, region->size)))
    return failure(keel_reject(&c->head, KEEL_OUTSIDE_REGION, addr, size, (uintptr_t)region));
  return KEEL_OK;
}

static inline bool has_room(struct keel_net *c, uint32_t requests) {
  return c->posted - LOAD(c->done) != KEEL_RECV_GROUPS && c->head.taken - c->head.returned - c->flushes + requests <= KEEL_RECV_GROUPS * c->max_width;
}

static inline struct keel_message *new_message(struct keel_net *c, enum keel_kind kind, void *data, uint64_t size, int tag,
                                               struct keel_region *region) {
  struct keel_message *m = (struct keel_message *)take(&c->head, kind);
  m->addr = (uintptr_t)data;
  m->region = size ? region : NULL;
  m->size = (uint32_t)size;
  m->seq = c->posted;
  m->tag = tag;
  return m;
}

// Whether the caller has seen the end of all that was submitted. If not, a test
// is bound to follow, and what is posted meanwhile can leave in one chain then.
static inline bool caught_up(const struct keel_net *c) { return c->tested == LOAD(c->submitted); }

// Hands a group to the owner, and submits it unless it can wait for a batch. Posting itself takes no owner word.
static inline int post_group(struct keel_net *c, struct keel_message **members, uint32_t width, size_t largest) {
  for (uint32_t i = 1; i < width; i++) members[i - 1]->r.next = &members[i]->r;
  struct keel_recv_group *g = group_at(c, c->posted);
  g->first = members[0];
  g->position = c->position;
  g->largest = (uint32_t)largest;
  g->width = (uint8_t)width;
  c->position += width;
  STORE(c->posted, c->posted + 1);
  return largest > KEEL_EAGER_BYTES || caught_up(c) ? keel_net_try_submit(c) : KEEL_OK;
}

#endif
