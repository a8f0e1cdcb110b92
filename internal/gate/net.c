// The two-sided gate.
#include "head.h"

static inline struct keel_group *group_at(struct keel_net *c, uint32_t seq) { return &c->groups[seq % KEEL_WINDOW]; }

static inline struct keel_message *next_of(struct keel_message *m) { return (struct keel_message *)m->r.next; }

// Whether the credit at a position has arrived whole. Credit.Seal is the other half.
static inline bool arrived(const struct keel_net *c, uint32_t position) {
  typedef uint64_t __attribute__((may_alias)) word;
  const word *words = (const word *)&c->credits[position % KEEL_CREDITS];
  uint64_t stamp = LOAD(words[7]), sum = (position | 1ull << 32) * 0x9e3779b97f4a7c15;
#pragma GCC unroll 7
  for (int i = 0; i < 7; i++) sum = (sum << 9 | sum >> 55) ^ LOAD(words[i]);
  return sum == stamp;
}

static inline bool retire(struct keel_head *h, const struct ibv_wc *wc) {
  struct keel_net *c = (struct keel_net *)h;
  uint64_t lane = 1ull << (wc->wr_id >> 2 & 63);
  uint32_t seq = c->done;
  if ((wc->wr_id & KEEL_ID_MASK) == KEEL_ID_SEND) {
    uint32_t end = (uint32_t)(wc->wr_id >> 32) + 1;
    for (; (int32_t)(end - seq) > 0; seq++) group_at(c, seq)->lanes &= ~lane;
    return true;
  }
  for (; seq != c->submitted; seq++) {
    struct keel_group *g = group_at(c, seq);
    if (!(g->lanes & lane)) continue;
    g->lanes &= ~lane;
    if (g->width == 1) c->sizes[g->position % KEEL_CREDITS] = wc->imm_data;
    return true;
  }
  return false;
}

// Finishes, in order, the groups that have no lane left to hear from.
static inline void advance(struct keel_net *c) {
  for (; c->done != c->submitted && !group_at(c, c->done)->lanes; STORE(c->done, c->done + 1)) {
    struct keel_group *g = group_at(c, c->done);
    uint32_t at = g->position % KEEL_CREDITS;
    uint64_t bytes = 0;
    for (struct keel_message *m = g->first, *next; m; m = next, at++) {
      next = next_of(m);
      if (c->sizes) {
        uint32_t size = LOAD(c->sizes[at]);
        if (RARELY(size > m->size)) {
          g->lanes = UINT64_MAX;
          keel_reject(&c->head, KEEL_FALSE_SIZE, size, m->size, 0);
          return;
        }
        m->size = size;
      }
      bytes += m->size;
      // A finished request may be reused at once, so it is not touched again.
      if (c->kind == KEEL_SEND) STORE(m->r.pending, 0);
    }
    if (c->kind == KEEL_RECEIVE) STORE(g->first->r.pending, 0);
    STORE(c->head.bytes, c->head.bytes + bytes);
  }
}

static inline void submit(struct keel_net *c) {
  if (c->submitted == c->posted || c->paused || LOAD(c->head.status)) return;
  keel_ring(&c->head, KEEL_SUBMIT);
}

static inline void progress(struct keel_net *c) {
  if (c->head.software) {
    keelEnter(&c->head, KEEL_POLL);
  } else {
    submit(c);
    poll_cqs(&c->head, retire);
  }
  advance(c);
}

void keel_net_submit(struct keel_net *c) { submit(c); }

void keel_net_advance(struct keel_net *c) { advance(c); }

void keel_net_flush(struct keel_net *c, struct keel_message *m) {
  c->flush = m;
  keel_ring(&c->head, KEEL_FLUSH);
}

void keel_net_poll(struct keel_net *c) {
  poll_cqs(&c->head, retire);
  advance(c);
}

// Whether the caller has seen the end of all that was submitted. If not, a test
// is bound to follow, and what is posted meanwhile can leave together then.
static inline bool caught_up(const struct keel_net *c) { return c->tested == LOAD(c->submitted); }

static inline int check_region(struct keel_net *c, const struct keel_region *region, uint64_t addr, uint64_t size) {
  if (size == 0 || (!region && c->head.software)) return KEEL_OK;
  if (RARELY(!region || region->net != c)) return keel_reject(&c->head, KEEL_FOREIGN_REGION, addr, size, 0);
  if (RARELY(!within(addr - region->addr, size, region->size)))
    return keel_reject(&c->head, KEEL_OUTSIDE_REGION, addr, size, (uintptr_t)region);
  return KEEL_OK;
}

// Returns KEEL_OK and sets *room if a call may post.
static inline int admit(struct keel_net *c, enum keel_kind kind, uint32_t requests, bool *room) {
  uint32_t status = LOAD(c->head.status);
  *room = false;
  if (RARELY(status)) return keel_report(&c->head, status);
  if (RARELY(c->kind != kind)) return keel_reject(&c->head, KEEL_WRONG_END, 0, 0, 0);
  if (RARELY(c->posted - c->done == KEEL_WINDOW)) progress(c);
  *room = c->posted - c->done < KEEL_WINDOW &&
          c->head.taken - c->head.returned - c->flushes + requests <= KEEL_WINDOW * c->max_width;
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

static inline void push(struct keel_net *c, struct keel_message **members, uint32_t width, bool urgent) {
  for (uint32_t i = 1; i < width; i++) members[i - 1]->r.next = &members[i]->r;
  *group_at(c, c->posted) = (struct keel_group){.first = members[0], .position = c->position, .width = width};
  c->position += width;
  STORE(c->posted, c->posted + 1);
  if (urgent || caught_up(c)) submit(c);
}

// Returns the first unfilled buffer with this tag in the oldest group, or -1.
static inline int match(struct keel_net *c, int tag) {
  if (!c->unfilled) {
    if (!arrived(c, c->position)) return -1;
    uint32_t width = c->credits[c->position % KEEL_CREDITS].width;
    if (width - 1 >= KEEL_GROUP) return -1;
    for (uint32_t i = 1; i < width; i++)
      if (!arrived(c, c->position + i)) return -1;
    c->width = width;
    c->unfilled = (1u << width) - 1;
  }
  for (uint32_t left = c->unfilled; left; left &= left - 1) {
    int i = __builtin_ctz(left);
    if (c->credits[(c->position + (uint32_t)i) % KEEL_CREDITS].tag == tag) return i;
  }
  return -1;
}

static inline int isend(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region,
                        struct keel_message **request) {
  bool room;
  int class = admit(c, KEEL_SEND, 1, &room);
  if (RARELY(class || !room)) return class;
  if (RARELY(size > c->max_size)) return keel_reject(&c->head, KEEL_TOO_LARGE, size, c->max_size, 0);
  if (RARELY(class = check_region(c, region, (uintptr_t)data, size))) return class;
  if (c->head.software) {
    *request = new_message(c, KEEL_SEND, data, size, tag, region);
    push(c, request, 1, size > KEEL_EAGER_BYTES);
    return KEEL_OK;
  }
  int i = c->paused ? -1 : match(c, tag);
  if (i < 0) {
    idle(&c->head);
    return KEEL_OK;
  }
  uint32_t limit = c->credits[(c->position + (uint32_t)i) % KEEL_CREDITS].size;
  if (RARELY(size > limit)) return keel_reject(&c->head, KEEL_OVERSIZE, size, limit, (uint64_t)tag);
  *request = c->filling[i] = new_message(c, KEEL_SEND, data, size, tag, region);
  if ((c->unfilled &= ~(1u << i))) return KEEL_OK;
  for (uint32_t other = 0; other < c->width; other++)
    if (c->filling[other]->size > size) size = c->filling[other]->size;
  push(c, c->filling, c->width, size > KEEL_EAGER_BYTES);
  return KEEL_OK;
}

int keel_isend(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region,
               struct keel_message **request) {
  *request = NULL;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  if (RARELY(!try_lock(&c->head))) return KEEL_OK;
  int class = isend(c, data, size, tag, region, request);
  unlock(&c->head);
  return class;
}

static inline int irecv(struct keel_net *c, int n, void **data, const size_t *sizes, const int *tags,
                        struct keel_region **regions, struct keel_message **request) {
  if (RARELY((uint32_t)n - 1 >= c->max_width)) return keel_reject(&c->head, KEEL_BAD_COUNT, (uint64_t)n, c->max_width, 0);
  bool room;
  int class = admit(c, KEEL_RECEIVE, (uint32_t)n, &room);
  if (RARELY(class || !room)) return class;
  for (int i = 0; i < n; i++)
    if (RARELY(class = check_region(c, regions ? regions[i] : NULL, (uintptr_t)data[i], sizes[i] > 0))) return class;
  struct keel_message *members[KEEL_GROUP];
  for (int i = 0; i < n; i++) {
    // NCCL offers more room than it has registered, and never fills it.
    struct keel_region *region = regions ? regions[i] : NULL;
    uint64_t size = sizes[i] < INT32_MAX ? sizes[i] : INT32_MAX;
    if (size && region && size > region->addr + region->size - (uintptr_t)data[i])
      size = region->addr + region->size - (uintptr_t)data[i];
    members[i] = new_message(c, KEEL_RECEIVE, data[i], size, tags ? tags[i] : 0, region);
    if (i == 0) *request = members[0];
  }
  push(c, members, (uint32_t)n, false);
  return KEEL_OK;
}

int keel_irecv(struct keel_net *c, int n, void **data, const size_t *sizes, const int *tags,
               struct keel_region **regions, struct keel_message **request) {
  *request = NULL;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  if (RARELY(!try_lock(&c->head))) return KEEL_OK;
  int class = irecv(c, n, data, sizes, tags, regions, request);
  unlock(&c->head);
  return class;
}

static int iflush(struct keel_net *c, void *data, struct keel_region *region, struct keel_message **request) {
  if (c->kind != KEEL_RECEIVE) return keel_reject(&c->head, KEEL_WRONG_END, 0, 0, 0);
  if (c->flushes == KEEL_WINDOW) return keel_reject(&c->head, KEEL_TOO_MANY_FLUSHES, KEEL_WINDOW, 0, 0);
  int class = check_region(c, region, (uintptr_t)data, 1);
  if (class) return class;
  c->flushes++;
  keel_net_flush(c, *request = new_message(c, KEEL_READBACK, data, 1, 0, region));
  return KEEL_OK;
}

// One read behind the last write flushes them all. A NULL request means
// finished, so this call waits for the lock.
int keel_iflush(struct keel_net *c, int n, void **data, const int *sizes, struct keel_region **regions,
                struct keel_message **request) {
  *request = NULL;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  while (--n >= 0 && !(sizes[n] > 0 && regions && regions[n] && regions[n]->needs_flush)) continue;
  if (n < 0) return KEEL_OK;
  lock(&c->head);
  int class = iflush(c, data[n], regions[n], request);
  unlock(&c->head);
  return class;
}

int keel_test(struct keel_message *m, int *done, int *sizes) {
  *done = 0;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  if (RARELY(!m || m->r.kind == KEEL_FREE)) return KEEL_ARGUMENT;
  struct keel_net *c = (struct keel_net *)m->r.head;
  struct keel_head *h = &c->head;
  if (LOAD(m->r.pending)) {
    if (RARELY(!try_lock(h))) return KEEL_OK;
    progress(c);
    // A flush is local, and so outlives the peer.
    bool pending = m->r.pending;
    uint32_t status = pending && m->r.kind != KEEL_READBACK ? LOAD(h->status) : KEEL_OK;
    if (RARELY(status)) keel_report(h, status);
    unlock(h);
    if (pending) return (int)status;
  }
  if (m->r.kind == KEEL_READBACK) {
    lock(h);
    int class = m->r.failed ? keel_report(h, m->r.failed) : KEEL_OK;
    if (!class) {
      c->flushes--;
      give_back(h, &m->r);
      *done = 1;
    }
    unlock(h);
    return class;
  }
  if ((int32_t)(m->seq + 1 - c->tested) > 0) c->tested = m->seq + 1;
  for (struct keel_message *next; m; m = next) {
    next = m->r.kind == KEEL_RECEIVE ? next_of(m) : NULL;
    if (sizes) *sizes++ = (int)m->size;
    give_back(h, &m->r);
  }
  *done = 1;
  if (c->tested != c->posted && caught_up(c) && try_lock(h)) {
    submit(c);
    unlock(h);
  }
  return KEEL_OK;
}
