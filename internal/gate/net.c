// The two-sided gate.
#include "head.h"
#include "salt.h"

static inline struct keel_group *group_at(struct keel_net *c, uint32_t seq) { return &c->groups[seq % KEEL_WINDOW]; }

static inline struct keel_message *next_of(struct keel_message *m) { return (struct keel_message *)m->r.next; }

static inline uint64_t fold(uint64_t a, uint64_t b) {
  unsigned __int128 product = (unsigned __int128)a * b;
  return (uint64_t)product ^ (uint64_t)(product >> 64);
}

// Whether the credit at a position has arrived whole. Credit.Offer makes the stamp, and explains it.
static inline bool arrived(const struct keel_net *c, uint32_t position) {
  typedef uint64_t __attribute__((may_alias)) word;
  const struct keel_credit *credit = &c->credits[position % KEEL_CREDITS];
  if (LOAD(credit->position) != position) return false;
  const word *words = (const word *)credit;
  uint64_t stamp = LOAD(words[7]);
  uint64_t sum = fold(LOAD(words[0]) ^ KEEL_SALT_0, LOAD(words[1]) ^ KEEL_SALT_1);
  sum += fold(LOAD(words[2]) ^ KEEL_SALT_2, LOAD(words[3]) ^ KEEL_SALT_3);
  sum += fold(LOAD(words[4]) ^ KEEL_SALT_4, LOAD(words[5]) ^ KEEL_SALT_5);
  sum += fold(LOAD(words[6]) ^ KEEL_SALT_6, KEEL_SALT_7);
  return sum == stamp;
}

// Finishes, in order, the groups that have no lane left to hear from.
INLINE void advance(struct keel_net *c) {
  const uint32_t *sizes = c->sizes, submitted = c->submitted, kind = c->kind;
  uint32_t done = c->done, position = c->done_position;
  uint64_t bytes = c->head.bytes;
  for (struct keel_group *g; done != submitted && !(g = group_at(c, done))->lanes;) {
    struct keel_message *first = g->first;
    uint32_t at = position % KEEL_CREDITS, width = g->width;
    for (struct keel_message *m = first, *next; m; m = next, at++) {
      next = next_of(m);
      uint32_t size = m->size;
      if (sizes) {
        uint32_t room = size;
        if (RARELY((size = LOAD(sizes[at])) > room)) {
          g->lanes = UINT64_MAX;
          keel_reject(&c->head, KEEL_FALSE_SIZE, size, room, 0);
          return;
        }
        m->size = size;
      }
      bytes += size;
      // A finished request may be reused at once, so it is not touched again.
      if (kind == KEEL_SEND) STORE(m->r.pending, 0);
    }
    if (kind == KEEL_RECEIVE) STORE(first->r.pending, 0);
    c->done_position = position += width;
    STORE(c->head.bytes, bytes);
    STORE(c->done, ++done);
  }
}

INLINE bool retire(struct keel_head *h, const struct ibv_wc *wc) {
  struct keel_net *c = (struct keel_net *)h;
  uint64_t lane = 1ull << (wc->wr_id >> 2 & 63);
  uint32_t seq = c->done;
  if ((wc->wr_id & KEEL_ID_MASK) == KEEL_ID_SEND) {
    uint32_t end = (uint32_t)(wc->wr_id >> 32) + 1;
    for (; (int32_t)(end - seq) > 0; seq++) group_at(c, seq)->lanes &= ~lane;
  } else {
    while (seq != c->submitted && !(group_at(c, seq)->lanes & lane)) seq++;
    if (RARELY(seq == c->submitted)) return false;
    struct keel_group *g = group_at(c, seq);
    g->lanes &= ~lane;
    if (g->width == 1) c->sizes[g->position % KEEL_CREDITS] = wc->imm_data;
  }
  advance(c);
  return true;
}

static inline void submit(struct keel_net *c) {
  if (c->submitted == LOAD(c->posted) || c->paused || LOAD(c->head.status)) return;
  keel_ring(&c->head, KEEL_SUBMIT);
}

void keel_net_submit(struct keel_net *c) { submit(c); }

__attribute__((noinline)) void keel_net_advance(struct keel_net *c) { advance(c); }

INLINE void progress(struct keel_net *c) {
  if (c->head.software) {
    keelEnter(&c->head, KEEL_POLL);
    keel_net_advance(c);
  } else {
    submit(c);
    if (!poll_cqs(&c->head, retire)) idle(&c->head);
  }
}

void keel_net_flush(struct keel_net *c, struct keel_message *m) {
  c->flush = m;
  keel_ring(&c->head, KEEL_FLUSH);
}

void keel_net_poll(struct keel_net *c) {
  poll_cqs(&c->head, retire);
  keel_net_advance(c);
}

// Whether the caller has seen the end of all that was submitted. If not, a test
// is bound to follow, and what is posted meanwhile can leave together then.
static inline bool caught_up(const struct keel_net *c) { return c->tested == LOAD(c->submitted); }

// What is left waiting because a goroutine has the lock leaves with the next test.
APART int try_submit(struct keel_net *c) {
  if (RARELY(!try_lock(&c->head))) return KEEL_OK;
  submit(c);
  // A send that the socket has taken is finished. Were that left for its test to find,
  // the test would submit the next batch early.
  if (c->head.software) keel_net_advance(c);
  unlock(&c->head);
  return KEEL_OK;
}

// Posting takes no lock, which would cost as much as all the rest of it. Only the
// driving thread posts, and a group belongs to others once posted counts it.

static inline int check_region(struct keel_net *c, const struct keel_region *region, uint64_t addr, uint64_t size) {
  if (size == 0 || (!region && c->head.software)) return KEEL_OK;
  if (RARELY(!region || region->net != c)) return failure(keel_refuse(&c->head, KEEL_FOREIGN_REGION, addr, size, 0));
  if (RARELY(!within(addr - region->addr, size, region->size)))
    return failure(keel_refuse(&c->head, KEEL_OUTSIDE_REGION, addr, size, (uintptr_t)region));
  return KEEL_OK;
}

// What admit returns for a connection whose error is withheld. Its caller is told to retry.
enum { WITHHELD = -1 };

static inline int refusal(int class) { return class == WITHHELD ? KEEL_OK : class; }

static inline int admit(struct keel_net *c, enum keel_kind kind) {
  if (RARELY(keel_forked)) return KEEL_USAGE;
  uint32_t status = LOAD(c->head.status);
  if (RARELY(status)) return failure(keel_fail(&c->head, status) ?: WITHHELD);
  return RARELY(c->kind != kind) ? failure(keel_refuse(&c->head, KEEL_WRONG_END, 0, 0, 0)) : KEEL_OK;
}

static inline bool has_room(struct keel_net *c, uint32_t requests) {
  return c->posted - LOAD(c->done) != KEEL_WINDOW &&
         c->head.taken - c->head.returned - c->flushes + requests <= KEEL_WINDOW * c->max_width;
}

// A caller that is told to retry need not test meanwhile.
APART int make_room(struct keel_net *c) {
  if (!try_lock(&c->head)) return KEEL_OK;
  progress(c);
  unlock(&c->head);
  return KEEL_OK;
}

static inline struct keel_message *new_message(struct keel_net *c, enum keel_kind kind, void *data, uint64_t size, int tag,
                                               struct keel_region *region) {
  struct keel_message *m = take(&c->head, kind);
  m->addr = (uintptr_t)data;
  m->region = size ? region : NULL;
  m->size = (uint32_t)size;
  m->seq = c->posted;
  m->tag = tag;
  return m;
}

static inline void push(struct keel_net *c, struct keel_message **members, uint32_t width) {
  for (uint32_t i = 1; i < width; i++) members[i - 1]->r.next = &members[i]->r;
  *group_at(c, c->posted) = (struct keel_group){.first = members[0], .position = c->position, .width = width};
  c->position += width;
  STORE(c->posted, c->posted + 1);
}

static inline int dispatch(struct keel_net *c, size_t size) {
  return size > KEEL_EAGER_BYTES || caught_up(c) ? try_submit(c) : KEEL_OK;
}

static inline const struct keel_credit *credit_of(const struct keel_net *c, uint32_t member) {
  return &c->credits[(c->position + member) % KEEL_CREDITS];
}

// Returns the width of the oldest group once all its credits are there, or else 0. A
// credit that recovery reissues meanwhile keeps all that is read of it here.
INLINE uint32_t offered(const struct keel_net *c) {
  if (c->filled) return credit_of(c, 0)->width;
  if (!arrived(c, c->position)) return 0;
  uint32_t width = credit_of(c, 0)->width;
  if (RARELY(width > KEEL_GROUP)) return 0;
  for (uint32_t i = 1; i < width; i++)
    if (!arrived(c, c->position + i)) return 0;
  return width;
}

// Gives a send the first unfilled buffer with its tag.
INLINE int fill(struct keel_net *c, uint32_t width, uint32_t filled, void *data, size_t size, int tag,
                struct keel_region *region, bool truncate, struct keel_message **request) {
  uint32_t i = 0;
  while (i < width && (filled >> i & 1 || credit_of(c, i)->tag != tag)) i++;
  if (i == width) {
    idle(&c->head);
    return KEEL_OK;
  }
  uint32_t room = credit_of(c, i)->size;
  if (RARELY(size > room)) {
    if (!truncate && !c->truncates) return keel_refuse(&c->head, KEEL_OVERSIZE, size, room, 0);
    size = room;
  }
  *request = c->filling[i] = new_message(c, KEEL_SEND, data, size, tag, region);
  if ((filled |= 1u << i) + 1 != 1u << width) {
    STORE(c->filled, filled);
    return KEEL_OK;
  }
  for (uint32_t other = 0; other < width; other++)
    if (c->filling[other]->size > size) size = c->filling[other]->size;
  push(c, c->filling, width);
  STORE(c->filled, 0);
  return dispatch(c, size);
}

// These are compiled twice, since a group of one needs none of the loops.

INLINE int post_send(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region, bool truncate,
                     struct keel_message **request) {
  *request = NULL;
  int class = admit(c, KEEL_SEND);
  if (RARELY(class)) return refusal(class);
  if (RARELY(size > c->max_size)) return keel_refuse(&c->head, KEEL_TOO_LARGE, size, c->max_size, 0);
  if (RARELY(class = check_region(c, region, (uintptr_t)data, size))) return class;
  if (RARELY(!has_room(c, 1))) return make_room(c);
  if (c->head.software) {
    *request = new_message(c, KEEL_SEND, data, size, tag, region);
    push(c, request, 1);
    return dispatch(c, size);
  }
  uint32_t width = offered(c);
  return width == 1 ? fill(c, 1, 0, data, size, tag, region, truncate, request)
                    : fill(c, width, c->filled, data, size, tag, region, truncate, request);
}

int keel_isend(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region,
               struct keel_message **request) {
  return post_send(c, data, size, tag, region, false, request);
}

int keel_isend_truncating(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region,
                          struct keel_message **request) {
  return post_send(c, data, size, tag, region, true, request);
}

INLINE int offer(struct keel_net *c, int n, void **data, const size_t *sizes, const int *tags, struct keel_region **regions,
                 struct keel_message **request) {
  int class = admit(c, KEEL_RECEIVE);
  if (RARELY(class)) return refusal(class);
  if (RARELY((uint32_t)n - 1 >= c->max_width)) return keel_refuse(&c->head, KEEL_BAD_COUNT, (uint64_t)n, c->max_width, 0);
  for (int i = 0; i < n; i++)
    if (RARELY(class = check_region(c, regions ? regions[i] : NULL, (uintptr_t)data[i], sizes[i] > 0))) return class;
  if (RARELY(!has_room(c, (uint32_t)n))) return make_room(c);
  struct keel_message *members[KEEL_GROUP];
  for (int i = 0; i < n; i++) {
    // NCCL may offer more room than it has registered, and never fills it.
    struct keel_region *region = regions ? regions[i] : NULL;
    uint64_t size = sizes[i] < INT32_MAX ? sizes[i] : INT32_MAX;
    if (size && region && size > region->addr + region->size - (uintptr_t)data[i])
      size = region->addr + region->size - (uintptr_t)data[i];
    members[i] = new_message(c, KEEL_RECEIVE, data[i], size, tags ? tags[i] : 0, region);
    if (i == 0) *request = members[0];
  }
  push(c, members, (uint32_t)n);
  return dispatch(c, 0);
}

APART int offer_group(struct keel_net *c, int n, void **data, const size_t *sizes, const int *tags,
                      struct keel_region **regions, struct keel_message **request) {
  return offer(c, n, data, sizes, tags, regions, request);
}

int keel_irecv(struct keel_net *c, int n, void **data, const size_t *sizes, const int *tags,
               struct keel_region **regions, struct keel_message **request) {
  *request = NULL;
  return n == 1 ? offer(c, 1, data, sizes, tags, regions, request) : offer_group(c, n, data, sizes, tags, regions, request);
}

// One read behind the last write flushes them all. A NULL request means
// finished, so this call waits for the lock.
int keel_iflush(struct keel_net *c, int n, void **data, const int *sizes, struct keel_region **regions,
                struct keel_message **request) {
  *request = NULL;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  while (--n >= 0 && !(sizes[n] > 0 && regions && regions[n] && regions[n]->needs_flush)) continue;
  if (n < 0) return KEEL_OK;
  if (c->flushes == KEEL_WINDOW) return keel_refuse(&c->head, KEEL_TOO_MANY_FLUSHES, KEEL_WINDOW, 0, 0);
  int class = check_region(c, regions[n], (uintptr_t)data[n], 1);
  if (class) return class;
  lock(&c->head);
  c->flushes++;
  keel_net_flush(c, *request = new_message(c, KEEL_READBACK, data[n], 1, 0, regions[n]));
  unlock(&c->head);
  return KEEL_OK;
}

INLINE int reap(struct keel_net *c, struct keel_message *m, int *done, int *sizes) {
  if ((int32_t)(m->seq + 1 - c->tested) > 0) c->tested = m->seq + 1;
  for (struct keel_message *next; m; m = next) {
    next = m->r.kind == KEEL_RECEIVE ? next_of(m) : NULL;
    if (sizes) *sizes++ = (int)m->size;
    give_back(&c->head, &m->r);
  }
  *done = 1;
  return c->tested != c->posted && caught_up(c) ? try_submit(c) : KEEL_OK;
}

// A flush is local, and so outlives the peer.
APART int test_flush(struct keel_net *c, struct keel_message *m, int *done) {
  if (RARELY(!try_lock(&c->head))) return KEEL_OK;
  if (m->r.pending) progress(c);
  int class = !m->r.pending && m->r.failed ? keel_report(&c->head, m->r.failed) : KEEL_OK;
  if (!m->r.pending && !m->r.failed) {
    c->flushes--;
    give_back(&c->head, &m->r);
    *done = 1;
  }
  unlock(&c->head);
  return class;
}

APART int advance_and_reap(struct keel_net *c, struct keel_message *m, int *done, int *sizes) {
  if (RARELY(!try_lock(&c->head))) return KEEL_OK;
  progress(c);
  bool pending = m->r.pending;
  uint32_t status = LOAD(c->head.status);
  if (RARELY(status) && pending) status = (uint32_t)keel_report(&c->head, status);
  unlock(&c->head);
  return pending ? (int)status : reap(c, m, done, sizes);
}

int keel_test(struct keel_message *m, int *done, int *sizes) {
  *done = 0;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  if (RARELY(!m || m->r.kind == KEEL_FREE)) return KEEL_ARGUMENT;
  struct keel_net *c = (struct keel_net *)m->r.head;
  if (m->r.kind == KEEL_READBACK) return test_flush(c, m, done);
  return LOAD(m->r.pending) ? advance_and_reap(c, m, done, sizes) : reap(c, m, done, sizes);
}
